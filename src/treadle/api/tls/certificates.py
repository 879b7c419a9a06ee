"""The certificate that both ports serve, kept in step with its files."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import grpc

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait, in_daemon_thread, uninterrupted
from treadle.spec.settings import Settings

if TYPE_CHECKING:
    from treadle.api.tls.bundle import Bundle
    from treadle.api.tls.source import Source


class _FollowingContext(ssl.SSLContext):
    """Hands each connection to the context of the moment.

    Swapping contexts in an SNI callback would keep the first one's session cache and ticket keys,
    and a client whose authority was removed could resume its way back in.
    """

    current: Callable[[], ssl.SSLContext]

    def wrap_bio(self, *arguments: Any, **named: Any) -> ssl.SSLObject:
        return self.current().wrap_bio(*arguments, **named)

    def wrap_socket(self, *arguments: Any, **named: Any) -> ssl.SSLSocket:
        return self.current().wrap_socket(*arguments, **named)


class Certificates:
    def __init__(self, source: "Source", first: "Bundle") -> None:
        self.source, self.current = source, first
        self.error = ""  # why the files as they are now are not served
        self.attempted_at = time.time()  # when they were last found changed, or a renewal asked for
        self._looking, self._told_of_date = asyncio.Lock(), ""
        self._check_date()

    def grpc_credentials(self) -> grpc.ServerCredentials:
        served = self.current

        def changed() -> Any:
            """On a thread of gRPC's, before each handshake. A change also ends resumption."""
            nonlocal served
            if served is self.current:
                return None
            served = self.current
            return _configuration(served)

        is_mutual = served.client_ca is not None
        return grpc.dynamic_ssl_server_credentials(_configuration(served), changed, is_mutual)

    def ssl_context(self) -> ssl.SSLContext:
        """One object for the listener's life, which serves the certificate of the moment."""
        context = _FollowingContext(ssl.PROTOCOL_TLS_SERVER)
        context.current = lambda: self.current.context
        return context

    async def refresh(self, *, renew: bool = False) -> None:
        """Bad files leave the last good certificate serving, and set `error`."""
        async with self._looking:
            try:
                bundle = await uninterrupted(
                    in_daemon_thread(lambda: self.source.look(renew=renew))
                )
            except StartupError as problem:
                if str(problem) != self.error:
                    self.error, self.attempted_at = str(problem), time.time()
                    log.error(
                        "the TLS files are rejected; the last good ones serve", why=self.error
                    )
            else:
                if self.error or bundle is not self.current:
                    self.current, self.error, self.attempted_at = bundle, "", time.time()
                    log.info("reloaded the TLS files", expires=day(bundle.expires_at))
            self._check_date()

    async def follow(self, seconds: float) -> None:
        """Compares contents, so it does not matter how a file or a link was replaced."""
        while True:
            await asyncio.sleep(seconds)
            await self.refresh()

    def _check_date(self) -> None:
        problem = self.current.date_problem(time.time())
        if problem and problem != self._told_of_date:
            path = str(self.source.files.cert)
            log.warning(f"the TLS certificate {problem}, so clients will refuse it", file=path)
        self._told_of_date = problem


def day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(moment))


def _configuration(bundle: "Bundle") -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(bundle.key, bundle.chain)], bundle.client_ca)


@asynccontextmanager
async def certificates_for(settings: Settings) -> AsyncIterator[Certificates | None]:
    """None if TLS is off. Raises StartupError."""
    server = settings.spec.server
    for idle in server.tls.idle_keys:
        log.warning(idle)
    if not server.tls.is_on:
        yield None
        return
    from treadle.api.tls.source import Source

    source = Source(settings)
    certificates = Certificates(source, await in_daemon_thread(source.look))
    log.info(
        "TLS is on; clients trust it with --tls-ca-file" if source.maker else "TLS is on",
        certificate=str(source.files.cert),
        expires=day(certificates.current.expires_at),
        mutual=bool(source.files.client_ca),
    )
    following = asyncio.create_task(certificates.follow(server.poll_seconds))
    try:
        yield certificates
    finally:
        await cancel_and_wait([following])
