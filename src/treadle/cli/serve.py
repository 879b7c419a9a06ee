"""treadle serve."""

import gc
import os
from pathlib import Path

import click

from treadle.cli.project import project_options, reporting_refusals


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
@click.option(
    "--database",
    metavar="URL",
    envvar="TREADLE_DATABASE",
    help="A postgresql:// URL, in place of the store in --data.",
)
@click.option(
    "--insecure",
    is_flag=True,
    default=None,
    envvar="TREADLE_INSECURE",
    help="Listen beyond loopback although callers are not authenticated.",
)
def serve(
    root: Path, data: Path | None, config: Path | None, database: str | None, **listener: object
) -> None:
    """Serve the agents of a folder until SIGTERM or Ctrl-C."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its failures in our own words
    gc.disable()  # imports make many objects and no garbage
    import uvloop

    from treadle import app
    from treadle.spec.server import DATABASE
    from treadle.spec.settings import load_settings

    gc.freeze()
    gc.set_threshold(20_000, 3, 3)  # so that what a turn makes is mostly gone before a collection
    gc.enable()
    flags = {f"server.{key}": str(value) for key, value in listener.items() if value is not None}
    flags |= {DATABASE: database} if database else {}
    with reporting_refusals():
        uvloop.run(app.serve(load_settings(root, data, config, flags)))
