"""Authorities and certificates of the tests' own."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM
LOOPBACK = (x509.DNSName("agents.test"), x509.IPAddress(ipaddress.ip_address("127.0.0.1")))


@dataclass
class Issued:
    certificate: x509.Certificate
    private: object

    @property
    def cert(self):
        return self.certificate.public_bytes(PEM)

    @property
    def key(self):
        return self.key_as(serialization.NoEncryption())

    def key_as(self, encryption):
        return self.private.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption)

    def save(self, folder, name):
        (folder / f"{name}.crt").write_bytes(self.cert)
        (folder / f"{name}.key").write_bytes(self.key)
        return {"cert_file": folder / f"{name}.crt", "key_file": folder / f"{name}.key"}


def issue(name, by=None, *, days=90, key=None):
    """Without `by`, an authority."""
    key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    builder = (
        x509.CertificateBuilder(
            by.certificate.subject if by else subject, subject, key.public_key()
        )
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=30))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(by is None, None), critical=True)
        .add_extension(x509.SubjectAlternativeName(LOOPBACK), critical=False)
    )
    return Issued(builder.sign(by.private if by else key, hashes.SHA256()), key)


class Visitor:
    """A TLS client that offers its last session again. Everything here blocks."""

    def __init__(self, address, ca_file, *, version=None, cert_file=None, key_file=None):
        self.is_http = address.startswith("https://")
        self.port, self.session = int(address.rpartition(":")[2]), None
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.context.load_verify_locations(ca_file)
        self.context.set_alpn_protocols(["http/1.1" if self.is_http else "h2"])
        if version:
            self.context.maximum_version = version
        if cert_file:
            self.context.load_cert_chain(cert_file, key_file)

    def visit(self):
        """The name of the certificate that was served, or None if the server refused us."""
        try:
            with (
                socket.create_connection(("127.0.0.1", self.port), 10) as plain,
                self.context.wrap_socket(
                    plain, server_hostname="127.0.0.1", session=self.session
                ) as link,
            ):
                if self.is_http:
                    link.sendall(b"GET /nothing HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
                if not link.recv(1):  # gRPC speaks first
                    return None
                self.session, self.has_resumed = link.session, link.session_reused
                name = link.getpeercert()["subject"][-1][0][1]
                link.shutdown(socket.SHUT_WR)
                return name
        except (ssl.SSLError, ConnectionError):
            return None
