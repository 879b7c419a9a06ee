"""The RPCs about the certificate."""

import time

from treadle._proto.loom.v1 import server_pb2
from treadle._proto.loom.v1 import tls_pb2 as pb
from treadle.api.rpcs.calls import Call
from treadle.api.tls.certificates import Certificates
from treadle.core.errors import Code, TreadleError
from treadle.spec.tls import TlsSpec


class TlsRpcs:
    def __init__(self, tls: Certificates | None) -> None:
        self._tls = tls

    async def GetTLSStatus(self, request: pb.GetTLSStatusRequest, call: Call) -> pb.TLSStatus:
        if (tls := self._tls) is None:
            return pb.TLSStatus(enabled=False, mode="none")
        renewal = pb.RenewalStatus(
            enabled=tls.source.maker is not None,
            last_attempt_at=int(tls.attempted_at),
            last_attempt_success=not tls.error,
            next_renewal_at=int(tls.source.next_renewal(tls.current)),
            last_error=tls.error,
        )
        return pb.TLSStatus(
            enabled=True, mode=tls.source.mode, certificate=_info(tls), renewal=renewal
        )

    async def RenewCertificate(
        self, request: pb.RenewCertificateRequest, call: Call
    ) -> pb.RenewCertificateResponse:
        if (tls := self._tls) is None:
            message = "TLS is off, so there is no certificate. Set server.tls, and restart."
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        await tls.refresh(renew=request.force)
        tls.attempted_at = time.time()
        return pb.RenewCertificateResponse(
            success=not tls.error, error=tls.error, certificate=_info(tls)
        )


def tls_config(spec: TlsSpec) -> server_pb2.TLSConfig:
    if not spec.is_on:
        return server_pb2.TLSConfig()
    manual = server_pb2.ManualTLSConfig(**spec.manual.model_dump())
    config = server_pb2.TLSConfig(enabled=True, mode=spec.source, manual=manual)
    if spec.source == "self-signed":
        config.self_signed.CopyFrom(server_pb2.SelfSignedConfig(**spec.self_signed.model_dump()))
    return config


def _info(tls: Certificates) -> pb.CertificateInfo:
    bundle, now = tls.current, time.time()
    return pb.CertificateInfo(
        domains=bundle.names,
        issuer=bundle.issuer,
        expires_at=int(bundle.expires_at),
        days_until_expiry=int((bundle.expires_at - now) // 86400),
        valid=not bundle.date_problem(now),
    )
