"""A connection to a server: the generated stubs, on one channel."""

import asyncio
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import grpc

from treadle.connection.errors import CallError
from treadle.connection.tls import Tls, Trust, handshake_problem

if TYPE_CHECKING:
    from treadle._proto.loom.v1 import (
        admin_pb2_grpc,
        graph_memory_pb2_grpc,
        loom_pb2_grpc,
        task_pb2_grpc,
    )
    from treadle._proto.treadle.v1 import (
        access_pb2_grpc,
        agents_pb2_grpc,
        approvals_pb2_grpc,
        councils_pb2_grpc,
        deployments_pb2_grpc,
        documents_pb2_grpc,
        library_pb2_grpc,
        memories_pb2_grpc,
        runs_pb2_grpc,
        schedules_pb2_grpc,
        sessions_pb2_grpc,
        status_pb2_grpc,
        store_pb2_grpc,
        turns_pb2_grpc,
        usage_pb2_grpc,
    )

DEFAULT_SERVER = "127.0.0.1:60051"
LOST, CLOSED = "connection_lost", "client_closed"
_CONNECT_SECONDS = 4
_RETRY_SECONDS = 1.5  # beyond gRPC's longest pause between tries, as set below
_READY, _FAILED = grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE
_BROKEN = ("UNAVAILABLE", "CANCELLED", "UNKNOWN")  # what gRPC says of a server that went away
_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Pings find a connection that died without a word.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def _stub(file: str) -> Any:
    """Of the one service in a .proto file. Loaded on first use, as a command needs one or two."""

    def make(connection: "Connection") -> Any:
        module = importlib.import_module(f"treadle._proto.{file}_pb2_grpc")
        (stub,) = (value for name, value in vars(module).items() if name.endswith("ServiceStub"))
        return stub(connection.channel)

    return cached_property(make)


class Connection:
    """Make it inside a running event loop. The stubs raise grpc.aio.AioRpcError."""

    loom: "loom_pb2_grpc.LoomServiceAsyncStub" = _stub("loom.v1.loom")
    admin: "admin_pb2_grpc.AdminServiceAsyncStub" = _stub("loom.v1.admin")
    graph: "graph_memory_pb2_grpc.GraphMemoryServiceAsyncStub" = _stub("loom.v1.graph_memory")
    tasks: "task_pb2_grpc.TaskServiceAsyncStub" = _stub("loom.v1.task")
    documents: "documents_pb2_grpc.DocumentServiceAsyncStub" = _stub("treadle.v1.documents")
    library: "library_pb2_grpc.LibraryServiceAsyncStub" = _stub("treadle.v1.library")
    memories: "memories_pb2_grpc.MemoryServiceAsyncStub" = _stub("treadle.v1.memories")
    runs: "runs_pb2_grpc.RunServiceAsyncStub" = _stub("treadle.v1.runs")
    councils: "councils_pb2_grpc.CouncilServiceAsyncStub" = _stub("treadle.v1.councils")
    schedules: "schedules_pb2_grpc.ScheduleServiceAsyncStub" = _stub("treadle.v1.schedules")
    access: "access_pb2_grpc.AccessServiceAsyncStub" = _stub("treadle.v1.access")
    agents: "agents_pb2_grpc.AgentServiceAsyncStub" = _stub("treadle.v1.agents")
    deployments: "deployments_pb2_grpc.DeploymentServiceAsyncStub" = _stub("treadle.v1.deployments")
    sessions: "sessions_pb2_grpc.SessionServiceAsyncStub" = _stub("treadle.v1.sessions")
    turns: "turns_pb2_grpc.TurnServiceAsyncStub" = _stub("treadle.v1.turns")
    approvals: "approvals_pb2_grpc.ApprovalServiceAsyncStub" = _stub("treadle.v1.approvals")
    store: "store_pb2_grpc.StoreServiceAsyncStub" = _stub("treadle.v1.store")
    status: "status_pb2_grpc.StatusServiceAsyncStub" = _stub("treadle.v1.status")
    usage: "usage_pb2_grpc.UsageServiceAsyncStub" = _stub("treadle.v1.usage")

    def __init__(
        self,
        server: str = "",
        *,
        user: str = "",
        token: str | None = None,
        tls: Tls | bool | None = None,
    ) -> None:
        """Where `server`, `token` or `tls` is left out, the TREADLE_ variables decide."""
        server = server or os.environ.get("TREADLE_SERVER") or DEFAULT_SERVER
        token = (os.environ.get("TREADLE_TOKEN", "") if token is None else token).strip()
        tls = Tls.from_variables(os.environ) if tls is None else tls
        if not (token.isascii() and token.isprintable()):
            raise ValueError("The token holds characters that no token has. Copy it again.")
        if not (user.isascii() and user.isprintable()):
            raise ValueError("A user's name must be printable ASCII, as gRPC metadata is.")
        self.server = server
        identity = {"x-user-id": user, "authorization": token and f"Bearer {token}"}
        named = [(key, value) for key, value in identity.items() if value]
        is_local = server.startswith(("127.", "localhost:", "[::1]", "unix:"))  # beyond a proxy
        options: list[tuple[str, Any]] = [*_OPTIONS, ("grpc.enable_http_proxy", int(not is_local))]
        interceptors: Any = [_UnaryAs(named), _StreamAs(named)] if named else None
        self._trust = trust = Trust(Tls() if tls is True else tls) if tls else None
        if trust is None:
            self.channel = grpc.aio.insecure_channel(server, options, interceptors=interceptors)
        else:
            if trust.server_name:
                options.append(("grpc.ssl_target_name_override", trust.server_name))
            self.channel = grpc.aio.secure_channel(
                server, trust.credentials, options, interceptors=interceptors
            )
        self._has_connected = self._has_failed = self._is_closed = False

    async def connect(self) -> None:
        """Raises CallError if no server has answered yet: a wrong address is not waited for."""
        if self._has_connected:
            return
        # A failed channel stays so until its next try works, even if the server is there by now.
        settled = (_READY,) if self._has_failed else (_READY, _FAILED)
        with self._explaining():
            with suppress(TimeoutError):  # left to itself, gRPC gives a silent address 20 seconds
                async with asyncio.timeout(
                    _RETRY_SECONDS if self._has_failed else _CONNECT_SECONDS
                ):
                    while (state := self.channel.get_state(try_to_connect=True)) not in settled:
                        await self.channel.wait_for_state_change(state)
            state = self.channel.get_state()
        if state != _READY:
            self._has_failed = True
            if state == _FAILED and (problem := await handshake_problem(self.server, self._trust)):
                raise CallError("UNAVAILABLE", " ".join(problem), "tls", False, problem[1])
            advice = "Start one with `treadle serve`, or correct the address."
            message = f"No server answers at {self.server}."
            raise CallError("UNAVAILABLE", message, "no_server", True, advice)
        self._has_connected = True

    def explain(self, error: grpc.aio.AioRpcError) -> CallError:
        from google.rpc import error_details_pb2, status_pb2

        code, message = error.code().name, error.details() or error.code().name
        packed = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
        info = error_details_pb2.ErrorInfo()
        if any(each.Unpack(info) for each in status_pb2.Status.FromString(packed).details):
            facts = info.metadata
            is_retryable = facts["retryable"] == "true"
            cause, advice, wait = facts["cause"], facts["advice"], float(facts["retry_after"] or 0)
            return CallError(code, message, cause, is_retryable, advice, retry_after=wait)
        if code in _BROKEN:
            message = f"Lost the connection to the server at {self.server}."
            return CallError("UNAVAILABLE", message, LOST, True, "Try again once it is back.")
        if "larger than max" in message and message.startswith("SERVER"):
            message += ". Send less, or raise the server's limits.request_bytes."
        return CallError(code, f"The call to {self.server} failed: {message}", code.lower())

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Closing a channel raises CancelledError in its callers, whom nobody has cancelled."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self.explain(error) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            task = asyncio.current_task()
            if not self._is_closed or (task and task.cancelling()):
                raise
            advice = "Finish the calls before leaving the client's block."
            raise CallError("CANCELLED", "The client is closed.", CLOSED, False, advice) from None

    async def aclose(self) -> None:
        self._is_closed = True
        await self.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.aclose()


class _As:
    def __init__(self, metadata: list[tuple[str, str]]) -> None:
        self._metadata = metadata

    async def _intercept(self, proceed: Callable[..., Any], details: Any, request: Any) -> Any:
        metadata = grpc.aio.Metadata(*self._metadata, *(details.metadata or ()))
        return await proceed(details._replace(metadata=metadata), request)


class _UnaryAs(_As, grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, *call: Any, **_: Any) -> Any:
        return await self._intercept(*call)


class _StreamAs(_As, grpc.aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, *call: Any, **_: Any) -> Any:
        return await self._intercept(*call)
