"""The certificate that a server makes for itself. Everything here blocks."""

import ipaddress
import os
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from treadle.api.tls.bundle import PEM, Files, certificates, key_pem, names_in, private_key
from treadle.core.errors import StartupError
from treadle.spec.tls import SelfSignedSpec

_BACKDATED = timedelta(hours=1)  # for clients whose clocks are behind
_MOST_NOTICE_SECONDS = 30 * 86400


def renewal_time(starts_at: float, expires_at: float) -> float:
    return expires_at - min((expires_at - starts_at) / 3, _MOST_NOTICE_SECONDS)


class SelfSigned:
    def __init__(self, spec: SelfSignedSpec, host: str, files: Files) -> None:
        self._files, self._lifetime = files, timedelta(days=spec.validity_days)
        self._subject = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, spec.organization),
                x509.NameAttribute(NameOID.COMMON_NAME, "Treadle self-signed"),
            ]
        )
        own = [] if host in ("0.0.0.0", "::", "") or not host.isascii() else [host]
        names = (*spec.hostnames, *spec.ip_addresses) or ("localhost", "127.0.0.1", "::1", *own)
        self._names = list(dict.fromkeys(map(_general_name, names)))

    def why_renew(self, now: float) -> str:
        """Empty if the one on disk will do."""
        files = self._files
        try:
            old = certificates(files.cert, files.cert.read_bytes())[0]
            key = private_key(files.key, files.key.read_bytes())
        except FileNotFoundError:
            return "there was none"
        except (OSError, StartupError):
            return "the last one could not be read"
        if old.public_key() != key.public_key():
            return "the last one did not match its key"
        starts, ends = old.not_valid_before_utc, old.not_valid_after_utc
        wanted = self._subject, tuple(str(name.value) for name in self._names), self._lifetime
        if (old.subject, names_in(old), ends - starts - _BACKDATED) != wanted:
            return "its settings changed"
        is_current = starts.timestamp() <= now < renewal_time(starts.timestamp(), ends.timestamp())
        return "" if is_current else "the last one was due"

    def make(self, now: float) -> None:
        """Raises StartupError."""
        key, today = ec.generate_private_key(ec.SECP256R1()), datetime.fromtimestamp(int(now), UTC)
        certificate = (
            x509.CertificateBuilder(self._subject, self._subject, key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(today - _BACKDATED)
            .not_valid_after(today + self._lifetime)
            .add_extension(x509.SubjectAlternativeName(self._names), critical=False)
            # A client that trusts it must not thereby trust whatever else its key might sign.
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False
            )
            .sign(key, hashes.SHA256())
        )
        folder = self._files.key.parent
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            _replace(self._files.key, key_pem(key))
            _replace(self._files.cert, certificate.public_bytes(PEM))
        except OSError as error:
            raise StartupError(
                f"Cannot write a certificate in {folder}: {error.strerror}."
            ) from None


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _replace(path: Path, data: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # mode 0600
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
