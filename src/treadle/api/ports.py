"""Taking a port, for this process or for its workers."""

import errno
import socket
from collections.abc import Callable

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.spec.listener import ListenerSpec

_BACKLOG = 2048
Taker = Callable[[str, int], socket.socket]  # raises OSError


def listen(host: str, port: int, *, is_shared: bool = False) -> socket.socket:
    return socket.create_server(
        (host, port),
        family=_family(host),
        backlog=_BACKLOG,
        reuse_port=is_shared,
        dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
    )


def reserve(host: str, port: int) -> socket.socket:
    """Keeps a port that nobody has for those who listen on it `is_shared`. It takes no call."""
    holder = socket.socket(_family(host))
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, port))
        # Listening alone fails beside another's listener or holder, and from here on beside ours.
        with listen(host, holder.getsockname()[1]):
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    except OSError:
        holder.close()
        raise
    return holder


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def grpc_port_refusal(spec: ListenerSpec) -> StartupError:
    return StartupError(
        f"Cannot listen on {with_port(spec.host, spec.port)}: the port is in use, or the address "
        "is not this machine's. Choose another with --port or --host."
    )


def take_http_port(spec: ListenerSpec, take: Taker) -> socket.socket:
    """Raises StartupError."""
    is_asked = "http_port" in spec.model_fields_set
    port = spec.http_port if is_asked or spec.port else 0
    try:
        return take(spec.host, port)
    except OSError as error:
        if is_asked or not port or error.errno != errno.EADDRINUSE:
            why = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise StartupError(
                f"HTTP cannot have port {port} of {spec.host}: {why}. Choose another with "
                "--http-port, or turn HTTP off with --http-port 0."
            ) from None
    log.warning(f"the HTTP port {port} is in use, so a free one is taken; see --http-port")
    return take(spec.host, 0)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
