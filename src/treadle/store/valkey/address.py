"""Where Valkey is, and how to speak of it without its password."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, urlsplit

from valkey.asyncio.connection import parse_url

from treadle.core.errors import StartupError

_TLS_SCHEMES = ("valkeys", "rediss")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_FORM = (
    "Write it as valkey://USER:PASSWORD@HOST:PORT/NUMBER, with @ : / ? # % in a password as "
    "%40 %3A %2F %3F %23 %25. For TLS, begin with valkeys://, which takes the options "
    f"{', '.join(_TLS_OPTIONS)}."
)


@dataclass(frozen=True)
class Address:
    options: dict[str, Any] = field(repr=False)  # of the client's pool

    def __str__(self) -> str:
        return f"{self.options['host']}:{self.options.get('port', 6379)}"

    def said(self, error: Exception) -> str:
        # An error about a command may go on to quote its arguments.
        text = (str(error) or type(error).__name__).splitlines()[0].partition(", with args")[0]
        password = self.options.get("password")
        return (text.replace(password, "***") if password else text).rstrip(". ")


def address_of(url: str) -> Address:
    """Raises StartupError."""
    try:
        parts, options = urlsplit(url), dict(parse_url(url))
        is_tls, number = parts.scheme in _TLS_SCHEMES, parts.path.strip("/") or "0"
        # A password with a bare / ? or # ends up in the other parts, where errors would quote it.
        is_garbled = not number.isdecimal() or parts.fragment or "@" in parts.query
        unknown = parse_qs(parts.query, True).keys() - set(_TLS_OPTIONS if is_tls else ())
        if "host" in options and not (is_garbled or unknown):
            return Address(options | ({"ssl_check_hostname": True} if is_tls else {}))
    except ValueError:  # whose message would quote it
        pass
    raise StartupError(f"storage.valkey.url is not well formed. {_FORM}")
