"""The RPCs about the certificate."""


class TlsRpcs:
    def __init__(self, tls: object) -> None: ...

    GetTLSStatus = RenewCertificate = None
