"""treadle serve."""

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from treadle.cli.project import (
    chosen_settings,
    database_option,
    project_options,
    reporting_refusals,
)

if TYPE_CHECKING:
    from treadle.spec.settings import Settings


@click.command()
@project_options
@click.option(
    "--host", envvar="TREADLE_HOST", help="The address to listen on.  [default: 127.0.0.1]"
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    envvar="TREADLE_PORT",
    help="The gRPC port; 0 picks a free one.  [default: 60051]",
)
@click.option(
    "--http-port",
    type=click.IntRange(0, 65535),
    envvar="TREADLE_HTTP_PORT",
    help="The HTTP port; 0 turns HTTP off.  [default: 5006, or a free one with --port 0]",
)
@database_option
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    envvar="TREADLE_WORKERS",
    help="Run N replicas that share the ports, to use N cores. Needs PostgreSQL and Linux. One "
    "connection stays with one worker, so a busy client should open several.  [default: 1]",
)
@click.option(
    "--insecure",
    is_flag=True,
    default=None,
    envvar="TREADLE_INSECURE",
    help="Listen beyond loopback although callers are not authenticated.",
)
def serve(
    root: Path, data: Path | None, config: Path | None, workers: int, **listener: object
) -> None:
    """Serve the agents of a folder until SIGTERM or Ctrl-C."""
    run = loaded_server()
    flags = {f"server.{key}": str(value) for key, value in listener.items() if value is not None}
    with reporting_refusals():
        settings = chosen_settings(root, data, config, flags)
        if workers == 1:
            run(settings)
        else:
            from treadle.cli.workers.parent import serve_with_workers

            serve_with_workers(settings, workers)


def loaded_server() -> Callable[["Settings"], None]:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its failures in our own words
    gc.disable()  # imports make many objects and no garbage
    import uvloop

    from treadle import app

    gc.freeze()
    gc.set_threshold(20_000, 3, 3)  # so that what a turn makes is mostly gone before a collection
    gc.enable()
    return lambda settings: uvloop.run(app.serve(settings))
