"""${NAME}, ${NAME:-default} and a template's {{name}}, expanded in one pass."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from treadle.core.text import well_formed
from treadle.spec.problems import Report, near_miss, rejected
from treadle.spec.storage import StorageSpec
from treadle.spec.tree import Text

_KEY_VARIABLES = frozenset(
    f"{prefix}_{name}"
    for prefix in ("TREADLE", "LOOM")
    for name in ("DB_KEY", "DB_KEY_FILE", "STORAGE_SQLITE_ENCRYPTION_KEY")
)
_ADDRESS_VARIABLES = frozenset(
    f"{prefix}_{name}"
    for prefix in ("TREADLE", "LOOM")
    for name in ("DATABASE", "STORAGE_POSTGRES_DSN", "STORAGE_POSTGRES_PASSWORD")
)
_PASSWORD = re.compile(r"^[\w+]+://[^:@/]*:([^@]+)@|\bpassword ?= ?'?([^\s&']+)")
_MAX_INSERTED = 4_000_000  # characters in one text
_REFERENCE = re.compile(
    r"(?P<escape>\$\$\{)"
    r"|\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]{0,4096}))?\}"
    r"|\{\{ ?(?P<parameter>[\w-]+) ?\}\}",
    re.ASCII,
)


def has_placeholder(text: str) -> bool:
    return _REFERENCE.search(text) is not None


def secrets_of(storage: StorageSpec, environ: Mapping[str, str]) -> frozenset[str]:
    """The address and the password of a store in PostgreSQL, in each form that they may have."""
    if not storage.is_postgres:
        return frozenset()
    dsn = storage.postgres.dsn
    written = {each for found in _PASSWORD.findall(dsn) for each in found}
    given = {*written, *map(unquote, written), storage.postgres.password} - {""}
    return frozenset({dsn, *(given or [environ.get("PGPASSWORD", "")])} - {""})


@dataclass(frozen=True)
class Variables:
    environ: Mapping[str, str]
    allowed: Collection[str] | None = None  # None allows all but the store's own
    parameters: Mapping[str, Text] = field(default_factory=dict)
    secrets: Collection[str] = field(default=(), repr=False)  # `secrets_of` the store

    def is_readable(self, name: str) -> bool:
        return not self._secret_in(name) and (self.allowed is None or name in self.allowed)

    def _secret_in(self, name: str) -> str:
        if name in _KEY_VARIABLES:
            return "the database key"
        is_address = name in _ADDRESS_VARIABLES or self.environ.get(name) in self.secrets
        return "the address or the password of Treadle's own database" if is_address else ""

    def expand(self, text: Text, report: Report, *, prose: bool, reveal: bool = True) -> str:
        """Without `reveal`, only parameters are filled in: the form that is safe to show."""
        if "${" not in text and "{{" not in text:
            return str(text)
        room = _MAX_INSERTED

        def replacement(found: re.Match[str]) -> str:
            nonlocal room
            value = inserted(found)
            if (room := room - len(value)) < 0:
                raise rejected(text.place, "this text is too large once expanded. Shorten it.")
            return value

        def inserted(found: re.Match[str]) -> str:
            name = found["name"] or found["parameter"]
            if name in self.parameters:
                outer = replace(self, parameters={})
                return outer.expand(self.parameters[name], report, prose=prose, reveal=reveal)
            if found["parameter"] and (guess := near_miss(name, self.parameters)):
                report.warn(text.place, f'{found[0]} stays as written. Did you mean "{guess}"?')
            if found["parameter"] or not reveal:
                return found[0]
            return "${" if found["escape"] else self._variable(found, text, report, prose)

        return _REFERENCE.sub(replacement, text)

    def _variable(self, found: re.Match[str], text: Text, report: Report, prose: bool) -> str:
        name, default = found["name"], found["default"]
        value = self.environ.get(name) if self.is_readable(name) else None
        if value or (value is not None and default is None):
            return well_formed(value)
        if secret := self._secret_in(name):
            report.error(text.place, f"{name} is {secret}, which never expands in a file.")
            return found[0]
        if default is not None:
            return str(default)
        if self.is_readable(name):
            cause = f"the variable {name} is not set"
            fix = f"Set it, or give a default as ${{{name}:-text}}"
        else:
            cause = f"an agent sent by RPC may not read the variable {name}"
            fix = "List it in server.rpc_variables"
        if prose:
            report.warn(
                text.place, f"{cause}, so it stays as written. To mean that, write $${{{name}}}."
            )
        else:
            report.error(text.place, f"{cause}. {fix}.")
        return found[0]
