"""${NAME}, ${NAME:-default} and a template's {{name}}, expanded in one pass."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from treadle.core.text import well_formed
from treadle.spec.problems import Place, Report, near_miss, rejected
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
_MAX_INSERTED = 4_000_000  # characters
_MAX_HINTS = 100
_REFERENCE = re.compile(
    r"(?P<escape>\$\$\{)"
    r"|\$\{(?P<name>[A-Za-z_]\w*)"
    r"(?:\}|:-(?P<default>(?:[^}$]|\$(?!\{)){0,4096})(?:\}|(?P<nested>\$\{)))"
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
        return not self.secret_in(name) and (self.allowed is None or name in self.allowed)

    def secret_in(self, name: str) -> str:
        if name in _KEY_VARIABLES:
            return "the database key"
        is_address = name in _ADDRESS_VARIABLES or self.environ.get(name) in self.secrets
        return "the address or the password of Treadle's own database" if is_address else ""


class Expansion:
    """Of the texts of one spec, which share a limit on how much they may grow."""

    def __init__(self, variables: Variables, report: Report) -> None:
        self._variables, self._report = variables, report
        self._room, self._hints = _MAX_INSERTED, _MAX_HINTS

    def expand(self, text: Text, *, prose: bool, reveal: bool = True) -> str:
        """Without `reveal`, only parameters are filled in, as is safe to show. Raises SpecError."""
        return self._expand(text, self._variables.parameters, prose, reveal)

    def _expand(self, text: Text, parameters: Mapping[str, Text], prose: bool, reveal: bool) -> str:
        if "${" not in text and "{{" not in text:
            return str(text)

        def inserted(found: re.Match[str]) -> str:
            name = found["name"] or found["parameter"]
            if name in parameters and not found["nested"]:
                return self._expand(parameters[name], {}, prose, reveal)
            if found["parameter"] and parameters and self._hints:
                self._hints -= 1
                if guess := near_miss(name, parameters):
                    hint = f'{found[0]} stays as written. Did you mean "{guess}"?'
                    self._report.warn(text.place, hint)
            if found["parameter"] or not reveal:
                return found[0]
            return "${" if found["escape"] else self._variable(found, text.place, prose)

        def counted(found: re.Match[str]) -> str:
            value = inserted(found)
            self._room -= max(len(value), len(found[0]))
            if self._room < 0:
                raise rejected(text.place, "the texts are too large once expanded. Shorten them.")
            return value

        return _REFERENCE.sub(counted, text)

    def _variable(self, found: re.Match[str], place: Place, prose: bool) -> str:
        name, default, variables = found["name"], found["default"], self._variables
        complain = self._report.warn if prose else self._report.error
        if found["nested"]:
            complain(place, f"the default of {name} cannot hold a variable. Write plain text.")
            return found[0]
        value = variables.environ.get(name) if variables.is_readable(name) else None
        if value or (value is not None and default is None):
            return well_formed(value)
        if secret := variables.secret_in(name):
            self._report.error(place, f"{name} is {secret}, which never expands in a file.")
            return found[0]
        if default is not None:
            return str(default)
        if variables.is_readable(name):
            cause = f"the variable {name} is not set"
            fix = f"Set it, or give a default as ${{{name}:-text}}"
        else:
            cause = f"an agent sent by RPC may not read the variable {name}"
            fix = "List it in server.rpc_variables"
        stays = f"{cause}, so it stays as written. To mean that, write $${{{name}}}."
        complain(place, stays if prose else f"{cause}. {fix}.")
        return found[0]
