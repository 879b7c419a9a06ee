"""Where the database is, and how to speak of it without its password."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from treadle.core.errors import Code, StartupError, TreadleError
from treadle.spec.storage import PostgresSpec

_DEFAULTS = {
    "application_name": "treadle",
    "connect_timeout": "3",
    "client_encoding": "UTF8",
    # So that a host which is gone without a word is noticed.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_FORM = (
    "Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME, "
    "with @ : / ? # % in a password as %40 %3A %2F %3F %23 %25."
)


@dataclass(frozen=True)
class Address:
    parameters: dict[str, Any] = field(repr=False)  # libpq's
    schema: str
    lease_seconds: float

    def __str__(self) -> str:
        given = self.parameters
        user, port = given.get("user", ""), given.get("port", "")
        where = f"{user}{user and '@'}{given.get('host', '')}{port and ':'}{port}"
        schema = "" if self.schema == "public" else f" (schema {self.schema})"
        return f"postgresql://{where}/{given.get('dbname', '')}{schema}"

    def setup(self, **more: object) -> tuple[str, list[str]]:
        """The first statement of every connection, and its values."""
        # A replica that is paused in a transaction must not hold its rows for long.
        settings = {
            "search_path": f'"{self.schema}", public',
            "idle_in_transaction_session_timeout": int(self.lease_seconds * 1000),
            "default_transaction_isolation": "read committed",
            "jit": "off",
            **more,
        }
        calls = ", ".join(
            f"set_config('{name}', ${n}, false)" for n, name in enumerate(settings, 1)
        )
        # What is acknowledged must be on disk, whatever the database's own default is.
        at_least_on = "replace(current_setting('synchronous_commit'), 'off', 'on')"
        synced = f"set_config('synchronous_commit', {at_least_on}, false)"
        return f"SELECT {calls}, {synced}", [str(value) for value in settings.values()]

    def said(self, error: Exception) -> str:
        """Its first line: the others may quote a row."""
        text = (str(error) or type(error).__name__).splitlines()[0].rstrip(". ")
        if password := str(self.parameters.get("password", "")):
            text = text.replace(password, "***").replace(quote(password, safe=""), "***")
        return text

    def failure(self, error: Exception) -> TreadleError:
        is_full = isinstance(error, psycopg.errors.DiskFull)
        message = f"Cannot use the database: {self.said(error)}."
        code = Code.RESOURCE_EXHAUSTED if is_full else Code.UNAVAILABLE
        return TreadleError(code, message, "store_failed")


def address_of(spec: PostgresSpec) -> Address:
    """Raises StartupError."""
    try:
        given = conninfo_to_dict(spec.dsn)
    except (psycopg.Error, ValueError):  # whose message would quote it
        raise StartupError(f"The database's address is no PostgreSQL URL. {_FORM}") from None
    # A password with a bare @ or / ends up in these, where libpq's errors would quote it.
    is_garbled = "@" in f"{given.get('host', '')}{given.get('dbname', '')}".lstrip("@")
    if is_garbled or not str(given.get("port", "")).replace(",", "0").zfill(1).isdigit():
        raise StartupError(f"The database's URL is not well formed. {_FORM}")
    keys = {
        "host": spec.host,
        "port": spec.port,
        "dbname": spec.database,
        "user": spec.user,
        "password": spec.password,
        "sslmode": spec.ssl_mode or ("" if spec.dsn else "require"),
    }
    named = {name: str(value) for name, value in keys.items() if value}
    return Address(_DEFAULTS | named | given, spec.schema_, spec.lease_seconds)
