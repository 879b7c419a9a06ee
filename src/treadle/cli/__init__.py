"""The treadle command."""

import gc
import importlib
import os
import re
from typing import Any

import click

from treadle import __version__
from treadle.cli.groups import LazyGroup
from treadle.cli.options import server_option

_PASSWORD = re.compile(r"(://[^\s:]*:)\S+@")
_MODULES = {
    "init": "init",
    "serve": "serve",
    "chat": "chat.command",
    "agents": "agents",
    "apply": "apply",
    "check": "check",
    "checks": "checks",
    "replay": "replay",
    "sessions": "sessions",
    "turns": "turns",
    "trace": "trace",
    "approvals": "approvals",
    "artifacts": "artifacts",
    "workflows": "workflows",
    "schedules": "schedules",
    "skills": "skills",
    "patterns": "patterns",
    "memory": "memory",
    "tasks": "tasks",
    "documents": "documents",
    "mcp": "mcp",
    "models": "models",
    "usage": "usage",
    "keys": "keys",
    "audit": "audit",
    "whoami": "audit",
    "status": "status",
    "doctor": "doctor",
    "db": "db",
    "import": "importing",
    "validate": "files",
    "schema": "files",
}


class _Treadle(LazyGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its failures in our own words
        if "_TREADLE_COMPLETE" in os.environ:
            importlib.import_module("treadle.cli.bash")  # which registers itself with click
        return super().main(*arguments, **options)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        gc.disable()  # imports make many objects and no garbage
        try:
            return super().get_command(ctx, cmd_name)
        finally:
            gc.freeze()
            gc.enable()

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # which quotes a URL that stands in the wrong place
            hidden, found = _PASSWORD.subn(r"\1***@", error.format_message())
            raise click.UsageError(hidden, error.ctx) if found else error from None


@click.group(
    "treadle",
    cls=_Treadle,
    modules=_MODULES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="treadle")
@server_option
def main() -> None:
    """A server for LLM agents: save a YAML file, and it is live."""
