"""The treadle command."""

import importlib
import os
import re

import click

from treadle import __version__
from treadle.cli.options import server_option

_PASSWORD = re.compile(r"(://[^\s:]*:)\S+@")
_MODULES = {
    "init": "init",
    "serve": "serve",
    "chat": "chat.command",
    "agents": "agents",
    "apply": "apply",
    "check": "check",
    "checks": "cases",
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
    "memory": "memories",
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


class _LazyGroup(click.Group):
    """Imports only the command that runs, so none pays for another's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its failures in our own words
        module = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, "importing" if cmd_name == "import" else cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # which quotes a URL that stands in the wrong place
            hidden, found = _PASSWORD.subn(r"\1***@", error.format_message())
            raise click.UsageError(hidden, error.ctx) if found else error from None


@click.group(
    "treadle",
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="treadle")
@server_option
def main() -> None:
    """A server for LLM agents: save a YAML file, and it is live."""
