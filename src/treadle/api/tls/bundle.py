"""Reading a certificate, its key and the clients' authorities. Everything here blocks."""

import codecs
import os
import ssl
import stat
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from msgspec import Struct

from treadle.core.errors import StartupError

PEM = serialization.Encoding.PEM
_MAX_BYTES = 4 * 1024 * 1024
_FEWEST_RSA_BITS = 2048


class Files(Struct, frozen=True):
    cert: Path
    key: Path
    client_ca: Path | None

    def read(self) -> tuple[bytes, bytes, bytes]:
        """Raises StartupError."""
        return _read(self.cert), _read(self.key), _read(self.client_ca) if self.client_ca else b""


@dataclass(frozen=True)
class Bundle:
    """What both ports need. The bytes are clean PEM."""

    chain: bytes
    key: bytes = field(repr=False)
    client_ca: bytes | None
    context: ssl.SSLContext
    names: tuple[str, ...]
    issuer: str
    starts_at: float
    expires_at: float

    def date_problem(self, now: float) -> str:
        if now < self.starts_at:
            return "is not valid yet"
        return "has expired" if self.expires_at <= now else ""


def load(files: Files, content: tuple[bytes, bytes, bytes]) -> Bundle:
    """Raises StartupError."""
    chain, key = certificates(files.cert, content[0]), private_key(files.key, content[1])
    try:
        is_pair, names = chain[0].public_key() == key.public_key(), names_in(chain[0])
    except (ValueError, UnsupportedAlgorithm, x509.DuplicateExtension):
        raise StartupError(f"The certificate in {files.cert} is malformed. Get another.") from None
    if not is_pair:
        raise StartupError(
            f"The key in {files.key} does not match the certificate in {files.cert}. "
            "Use the key that it was issued for, and put it before its chain."
        )
    client_ca = _pem(certificates(files.client_ca, content[2])) if files.client_ca else None
    return Bundle(
        _pem(chain),
        key_pem(key),
        client_ca,
        _context(files, client_ca),
        names,
        chain[0].issuer.rfc4514_string(),
        chain[0].not_valid_before_utc.timestamp(),
        chain[0].not_valid_after_utc.timestamp(),
    )


def certificates(path: Path, data: bytes) -> list[x509.Certificate]:
    if data.count(b"-----BEGIN") != data.count(b"-----END"):
        raise StartupError(f"{path} is cut short. Write the whole file again.")
    try:
        return x509.load_pem_x509_certificates(data)
    except (ValueError, x509.InvalidVersion):
        raise StartupError(
            f"{path} holds no PEM certificate. Convert DER with `openssl x509 -inform der`."
        ) from None


def private_key(path: Path, data: bytes) -> PrivateKeyTypes:
    try:
        key = serialization.load_pem_private_key(data, password=None)
    except TypeError:
        raise StartupError(
            f"The key in {path} is encrypted. Remove its passphrase with `openssl pkey`."
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise StartupError(
            f"{path} holds no PEM private key. Convert DER with `openssl pkey -inform der`."
        ) from None
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= _FEWEST_RSA_BITS:
        return key
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in ("secp256r1", "secp384r1"):
        return key
    raise StartupError(
        f"The key in {path} is weak, or of a kind that gRPC clients refuse. "
        f"Use RSA of {_FEWEST_RSA_BITS} bits or more, P-256 or P-384."
    )


def key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def names_in(certificate: x509.Certificate) -> tuple[str, ...]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return ()
    return tuple(str(n.value) for n in names if isinstance(n, x509.DNSName | x509.IPAddress))


def _pem(chain: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(PEM) for each in chain)


def _context(files: Files, client_ca: bytes | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        # `ssl` takes only paths. If the files have just changed, the next look loads them again.
        context.load_cert_chain(files.cert, files.key, password="")
        if client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as on the gRPC port
            context.load_verify_locations(cadata=client_ca.decode())
    except OSError as error:
        reason = getattr(error, "reason", None) or error.strerror
        raise StartupError(f"OpenSSL refuses {files.cert}: {reason}. Get another.") from None
    return context


def _read(path: Path) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise StartupError(f"{path} is not a PEM file. Correct the path in server.tls.")
        return path.read_bytes().replace(codecs.BOM_UTF8, b"")
    except OSError as error:
        raise StartupError(
            f"Cannot read {path}: {error.strerror}. Check the path in server.tls."
        ) from None
