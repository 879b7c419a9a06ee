"""How the commands that run on the server's machine find a project and its store."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from treadle.cli.output import CommandError
from treadle.core.errors import StartupError, TreadleError

if TYPE_CHECKING:
    from treadle.spec.settings import Settings

DATABASE = "treadle.database"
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


def _remember_database(context: click.Context, option: click.Parameter, url: str | None) -> None:
    if url == "":  # a shell variable that is not set must never mean SQLite
        raise click.BadParameter("it is empty.")
    if url:
        context.meta[DATABASE] = url


database_option = click.option(
    "--database",
    metavar="URL",
    help="A postgresql:// URL, in place of the store in --data. The variable keeps a password out "
    "of `ps`.  [default: TREADLE_DATABASE]",
    expose_value=False,
    callback=_remember_database,
)


def database_flags() -> dict[str, str]:
    from treadle.spec import server

    url = click.get_current_context().meta.get(DATABASE)
    return {server.DATABASE: url} if url else {}


def chosen_settings(
    root: Path, data: Path | None, config: Path | None, flags: Mapping[str, str] | None = None
) -> "Settings":
    """For a command that opens the store. Raises SpecError or StartupError."""
    from treadle.spec.settings import load_settings
    from treadle.store.marker import require_named_store

    settings = load_settings(root, data, config, {**(flags or {}), **database_flags()})
    require_named_store(settings)
    return settings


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
