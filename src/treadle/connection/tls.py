"""A client's side of TLS, and finding out why a handshake fails."""

import asyncio
import codecs
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, Self
from urllib.parse import urlsplit

import grpc

StrPath = str | os.PathLike[str]
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_MAX_BYTES = 4 * 1024 * 1024
_PROBE_SECONDS = 2
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a host name and an address that do not match
_OUT_OF_DATE = (9, 10)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How to reach a server that speaks TLS. The files are PEM, and are read once."""

    ca_file: StrPath = ""  # default: the public authorities
    server_name: str = ""  # default: the host of the address
    cert_file: StrPath = ""  # with key_file, for mutual TLS
    key_file: StrPath = ""

    @classmethod
    def from_variables(cls, environ: Mapping[str, str]) -> Self | Literal[False]:
        """From TREADLE_TLS and TREADLE_TLS_<FIELD>. Raises ValueError."""
        given = {f.name: environ.get(f"TREADLE_TLS_{f.name.upper()}", "") for f in fields(cls)}
        switch = environ.get("TREADLE_TLS", "").strip().lower()
        if switch and switch not in _SWITCH:
            raise ValueError("TREADLE_TLS must be true or false.")
        return cls(**given) if _SWITCH.get(switch, any(given.values())) else False


class Trust:
    def __init__(self, tls: Tls) -> None:
        """Raises ValueError for a bad file, which gRPC would take and then never connect."""
        if bool(tls.cert_file) != bool(tls.key_file):
            raise ValueError("A client's certificate and its key go together. Give both files.")
        if not (tls.server_name.isascii() and tls.server_name.isprintable()):
            raise ValueError("The server's name must be printable ASCII.")
        authorities, key, chain = map(_read, (tls.ca_file, tls.key_file, tls.cert_file))
        self.server_name, self.has_certificate = tls.server_name, bool(tls.cert_file)
        self.has_authorities = bool(tls.ca_file)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if authorities is not None:
                self.context.load_verify_locations(cadata=authorities.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise ValueError(f"{tls.ca_file} holds no PEM certificate.") from None
        try:
            if tls.cert_file:
                self.context.load_cert_chain(tls.cert_file, tls.key_file, password="")
        except OSError:
            raise ValueError(
                f"{tls.cert_file} and {tls.key_file} must be a PEM certificate and its own key, "
                "with no passphrase."
            ) from None
        self.credentials = grpc.ssl_channel_credentials(authorities, key, chain)


def _read(path: StrPath) -> bytes | None:
    if not path:
        return None
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_BYTES).replace(codecs.BOM_UTF8, b"")
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None


async def handshake_problem(server: str, trust: Trust | None) -> tuple[str, str] | None:
    """The cause and the fix, if TLS is why gRPC failed. gRPC only says "Socket closed".

    This shakes hands once more, with the same address, and sends nothing.
    """
    try:
        parts = urlsplit(f"//{server.removeprefix('dns:///')}")
        host, port = parts.hostname, parts.port or 443
        if not host or server.startswith("unix:"):
            return None
        async with asyncio.timeout(_PROBE_SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
            try:
                if trust:
                    return await _as_tls_client(server, host, trust, reader, writer)
                return await _as_plain_client(server, writer)
            finally:
                writer.transport.abort()
    except (OSError, ValueError):  # nothing is there, or it does not speak TLS either
        return None


async def _as_plain_client(server: str, writer: asyncio.StreamWriter) -> tuple[str, str]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # only to see if it is TLS
    await writer.start_tls(context)
    fix = "Add --tls, or --tls-ca-file for a private authority, or set TREADLE_TLS=1."
    return f"The server at {server} speaks TLS, and this client does not.", fix


async def _as_tls_client(
    server: str, host: str, trust: Trust, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> tuple[str, str] | None:
    failed = f"The TLS handshake with {server} failed:"
    trust.context.set_alpn_protocols(["h2"])
    if not trust.has_authorities:
        await asyncio.to_thread(trust.context.load_default_certs)
    try:
        await writer.start_tls(trust.context, server_hostname=trust.server_name or host)
    except ssl.SSLCertVerificationError as error:
        fix = "Name its authority with --tls-ca-file."
        if error.verify_code in _WRONG_NAME:
            fix = "Use a name that it is for, in the address or with --tls-server-name."
        elif error.verify_code in _OUT_OF_DATE:
            fix = "Renew it, or correct this machine's clock."
        return f"{failed} its certificate is refused ({error.verify_message.rstrip('.')}).", fix
    except OSError:
        fix = "If it serves plain text, leave out --tls and the TREADLE_TLS variables."
        return f"{failed} the server does not seem to speak TLS.", fix
    if writer.get_extra_info("ssl_object").selected_alpn_protocol() != "h2":
        return f"{failed} that port does not offer HTTP/2.", "Use the server's gRPC port."
    try:
        if await reader.read(1):  # in TLS 1.3, the verdict on a client comes after the handshake
            return None
    except OSError:
        pass
    if trust.has_certificate:
        fix = "Use one that is in date, from an authority in its ca_file."
        return f"{failed} the server refuses this client's certificate.", fix
    fix = "Give one with --tls-cert-file and --tls-key-file."
    return f"{failed} the server wants a client certificate.", fix
