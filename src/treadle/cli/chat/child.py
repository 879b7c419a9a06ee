"""The process behind `treadle chat --serve`.

It is `treadle serve`, unless the chat could not get past the project's TLS or tokens. Then it
serves only a socket that no other user can reach, so nothing is opened that the project protects.
"""

import asyncio
import gc
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from treadle.cli.project import chosen_settings, project_options, reporting_refusals
from treadle.cli.serve import serve

if TYPE_CHECKING:
    from treadle.spec.settings import Settings


@click.command()
@project_options
@click.option("--port")
@click.option("--has-token", is_flag=True)
def main(
    root: Path, data: Path | None, config: Path | None, port: str | None, has_token: bool
) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    gc.disable()  # as in `serve`
    with reporting_refusals():
        settings = chosen_settings(root, data, config)
        if settings.spec.server.tls.is_on or (not has_token and _needs_token(settings)):
            gc.enable()
            asyncio.run(_serve_privately(settings))
            return
    serve(["--dir", str(root), *(("--port", port) if port else ())])


def _needs_token(settings: "Settings") -> bool:
    from treadle._proto.treadle.v1.access_pb2 import ListKeysRequest
    from treadle.cli.key_store import on_store
    from treadle.store.finding import has_store, other_scheme
    from treadle.store.opening import lock_folder

    auth = settings.spec.server.auth
    if auth.enabled or auth.trusted or other_scheme(settings):  # whose keys we cannot see
        return True
    if not has_store(settings):
        return False
    with lock_folder(settings.data):  # a running server is the first thing to tell of
        pass
    return bool(asyncio.run(on_store(settings, "ListKeys", ListKeysRequest())).keys)


async def _serve_privately(settings: "Settings") -> None:
    from treadle.app import configure_logging
    from treadle.embedded import embed

    configure_logging(settings.spec.logging)
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with embed(settings.root) as client:
        print(f"Treadle is listening on {client.server}", flush=True)
        await stopping.wait()


if __name__ == "__main__":
    main()
