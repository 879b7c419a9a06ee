"""The certificate, and what callers are checked against."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

from treadle.core.errors import StartupError
from treadle.doctor.findings import Finding, from_message
from treadle.spec.jwt import JwtSpec
from treadle.spec.settings import Settings

_SOON_DAYS = 14


def check_tls(settings: Settings) -> Iterator[Finding]:
    server = settings.spec.server
    for idle in server.tls.idle_keys:
        yield Finding("tls", "warning", f"{idle}.", "Correct or remove it.")
    if server.tls.is_on:
        try:
            yield _certificate(settings)
        except StartupError as error:
            yield from_message("tls", "error", str(error), "Correct it.")
    elif not server.is_loopback:
        message = f"Calls to {server.host} cross the network in the clear."
        yield Finding("tls", "warning", message, "Set server.tls, or use a TLS proxy.")


def _certificate(settings: Settings) -> Finding:
    from treadle.api.tls.bundle import load
    from treadle.api.tls.source import Source

    source, now = Source(settings), time.time()
    path = source.files.cert
    if source.maker and source.maker.why_renew(now):
        return Finding("tls", "ok", f"The next start makes a self-signed certificate, {path}.")
    bundle = load(source.files, source.files.read())
    if problem := bundle.date_problem(now):
        return Finding("tls", "error", f"The certificate {path} {problem}.", "Get another.")
    if not bundle.names:
        message = f"The certificate {path} names no host, so most clients refuse it."
        return Finding("tls", "warning", message, "Get one with a subjectAltName.")
    days = int((bundle.expires_at - now) // 86400)
    message = f"The certificate for {', '.join(bundle.names)} has {days} days left."
    if days < _SOON_DAYS and not source.maker:
        return Finding("tls", "warning", message, "Renew it. The server needs no restart.")
    return Finding("tls", "ok", message + " Clients need one too." * bool(bundle.client_ca))


def check_authentication(settings: Settings) -> Iterator[Finding]:
    server = settings.spec.server
    for idle in server.auth.idle_keys:
        yield Finding("auth", "warning", f"{idle}.", "Correct or remove it.")
    if trusted := server.auth.trusted:
        try:
            yield _issuer(trusted, settings.root)
        except StartupError as error:
            yield from_message("auth", "error", str(error), "Correct it.")
    elif server.auth.enabled:
        yield Finding("auth", "ok", "Callers need an API key, from `treadle keys create`.")
    elif server.insecure and not server.is_loopback:
        message = f"Until there is an API key, anyone who reaches {server.host} is an operator."
        yield Finding("auth", "warning", message, "Make one, and remove server.insecure.")


def _issuer(spec: JwtSpec, root: Path) -> Finding:
    from treadle.api.access.jwt.keys import USABLE, KeysError
    from treadle.api.access.jwt.sources import key_set_for
    from treadle.api.access.jwt.verifier import Jwts

    keys = key_set_for(spec, root)
    algorithms = " or ".join(Jwts(spec, keys).algorithms)
    if keys:
        try:
            if not (asyncio.run(keys.read()) or spec.secret):
                raise KeysError(f"lists no signing key that is {USABLE}")
        except KeysError as error:
            return Finding("auth", "error", f"{keys.label} {error}.", "Check server.auth.")
    return Finding("auth", "ok", f"JWTs from {spec.issuer} are accepted, with {algorithms}.")
