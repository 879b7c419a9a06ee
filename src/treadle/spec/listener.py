"""The keys of the `server` block."""

from typing import Annotated

from pydantic import Field

from treadle.core import hosts
from treadle.spec.auth import AuthSpec
from treadle.spec.cors import CorsSpec
from treadle.spec.fields import NoEffect, Spec
from treadle.spec.tls import TlsSpec

Port = Annotated[int, Field(ge=0, le=65535)]
HostName = Annotated[str, Field(pattern=r"^([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])$")]


class ListenerSpec(Spec):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: Port = Field(60051, description="The gRPC port. 0 picks a free one.")
    insecure: bool = Field(False, description="Listen beyond loopback without authentication.")
    enable_reflection: bool = Field(True, description="Serve gRPC reflection, for grpcurl.")
    allow_time_override: bool = Field(False, description="Let a request set `occurred_at`.")
    drain_seconds: float = Field(
        25, ge=0, le=86400, description="How long running turns get at shutdown."
    )
    heartbeat_seconds: float = Field(
        15, ge=0.05, le=3600, description="The longest silence on a turn's stream."
    )
    poll_seconds: float = Field(2, gt=0, description="How often files are checked without events.")
    rpc_variables: tuple[str, ...] = Field(
        (), description="The variables that an agent sent by RPC may expand."
    )
    http_port: Port = Field(5006, description="0 turns HTTP off. With `port: 0`, a free one.")
    allowed_hosts: tuple[HostName, ...] = Field(
        (), description="More names that HTTP's Host header may hold, without a port."
    )
    cors: CorsSpec = CorsSpec()
    insecure_admin: Annotated[bool, NoEffect("AdminService is for operators")] = False
    tls: TlsSpec = TlsSpec()
    auth: AuthSpec = AuthSpec()

    @property
    def is_loopback(self) -> bool:
        return hosts.is_loopback(self.host)
