"""How the commands that run on the server's machine find a project and its store."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from treadle.cli.output import CommandError
from treadle.core.errors import StartupError, TreadleError

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
dir_option = click.option(
    "--dir",
    "root",
    type=FOLDER,
    default=".",
    envvar="TREADLE_DIR",
    help="The project folder, which holds agents/.  [default: .]",
)
_data_option = click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="TREADLE_DATA",
    help="Where the store is kept.  [default: DIR/.treadle]",
)
config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    envvar="TREADLE_CONFIG",
    help="The server's file.  [default: DIR/treadle.yaml or DIR/looms.yaml]",
)


def project_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --dir, --data and --config, as the arguments root, data and config."""
    return dir_option(_data_option(config_option(command)))


@contextmanager
def reporting_refusals() -> Iterator[None]:
    """Of the settings and of the store."""
    from treadle.spec.problems import SpecError

    try:
        yield
    except SpecError as error:
        sys.exit(str(error))
    except (StartupError, TreadleError) as error:
        raise CommandError(str(error)) from None
