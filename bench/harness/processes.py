"""Child processes that serve HTTP on loopback. Imports only the standard library."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

BACKLOG = 4_096

_START_SECONDS = 60


@dataclass(frozen=True)
class Child:
    pid: int
    url: str


def loopback_socket(port: int = 0) -> socket.socket:
    """For the child: listen, by default on a free port, and tell the parent which."""
    listener = socket.create_server(("127.0.0.1", port), backlog=BACKLOG)
    # Accepted sockets inherit this. Without it a streamed reply can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    return listener


@asynccontextmanager
async def listening_child(
    *command: str, pin: Callable[[int], None], env: Mapping[str, str] | None = None
) -> AsyncIterator[Child]:
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env=env,
    )
    try:
        pin(process.pid)
        port = await asyncio.wait_for(process.stdout.readline(), _START_SECONDS)
        if not port:
            raise RuntimeError(f"`{' '.join(command)}` exited before it listened")
        yield Child(process.pid, f"http://127.0.0.1:{int(port)}")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
