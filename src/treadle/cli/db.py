"""treadle db."""

import click

from treadle.cli.groups import LazyGroup
from treadle.cli.options import json_option

_MODULES = {
    **dict.fromkeys(("backup", "verify", "restore", "rekey", "compact", "stats"), "db_files"),
    "copy": "db_copy",
    "prune": "deleting",
    "export-user": "user_export",
    "erase-user": "deleting",
}


@click.group(cls=LazyGroup, modules=_MODULES)
@json_option
def db() -> None:
    """Back up, check, restore, move and prune the store."""
