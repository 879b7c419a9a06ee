"""The certificate that both ports serve."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from treadle.spec.settings import Settings


class Certificates:
    def grpc_credentials(self) -> grpc.ServerCredentials:
        raise NotImplementedError

    def ssl_context(self) -> ssl.SSLContext:
        """One object for the listener's life, which serves the certificate of the moment."""
        raise NotImplementedError


@asynccontextmanager
async def certificates_for(settings: Settings) -> AsyncIterator[Certificates | None]:
    """None if TLS is off. Raises StartupError."""
    yield None
