"""Where `treadle keys` does its work: through a server, or on the store itself."""

import asyncio
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from treadle.cli.options import SERVER, TOKEN, json_option, server_option
from treadle.cli.output import CommandError
from treadle.cli.project import (
    DATABASE,
    chosen_settings,
    database_option,
    project_options,
    reporting_refusals,
)
from treadle.cli.remote import CallFailed, Remote, chosen_remote


@dataclass(frozen=True)
class Desk:
    remote: Remote
    root: Path
    data: Path | None
    config: Path | None

    def call(self, rpc: str, request: Any) -> Any:
        """A server that the command line names comes first, then a store that it names, then
        TREADLE_SERVER, then a store that is here."""
        context = click.get_current_context()
        sources = {context.get_parameter_source(name) for name in ("root", "data", "config")}
        has_flag = SERVER in context.meta or TOKEN in context.meta
        names_server = has_flag or bool(os.environ.get("TREADLE_SERVER"))
        names_store = ParameterSource.COMMANDLINE in sources or DATABASE in context.meta
        if has_flag and DATABASE in context.meta:
            raise click.UsageError("--database works on the store, so drop --server and --token.")
        if (names_store and not has_flag) or (not names_server and self._has_store()):
            return self._on_store(rpc, request)
        try:
            return self.remote.run(lambda client: getattr(client.access, rpc)(request))
        except CallFailed as failure:
            cause, is_project = failure.error.cause, self.data or (self.root / "agents").is_dir()
            if cause not in ("no_server", "unauthenticated"):
                raise
            is_first_use = cause == "no_server" and is_project and not names_server
            if not self.remote.token and (
                is_first_use or (cause != "no_server" and self._has_store())
            ):
                return self._on_store(rpc, request)
            other_way = "With the database key, --dir or --data alone works on the store itself."
            raise CommandError(f"{failure.message} {other_way}") from None

    def _has_store(self) -> bool:
        from treadle.spec.problems import SpecError
        from treadle.spec.settings import load_settings
        from treadle.store.finding import is_in_postgres, other_scheme
        from treadle.store.marker import is_marked

        data = self.data or self.root / ".treadle"
        is_there = (data / "treadle.db").exists() or is_marked(data)
        try:
            settings = load_settings(self.root, self.data, self.config)
        except SpecError:  # which the attempt on the store will tell of
            return is_there
        return is_in_postgres(settings) or (is_there and not other_scheme(settings))

    def _on_store(self, rpc: str, request: Any) -> Any:
        from treadle.cli.key_store import on_store

        with reporting_refusals():
            settings = chosen_settings(self.root, self.data, self.config)
            return asyncio.run(on_store(settings, rpc, request))


def with_desk(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of a server and of a store, and passes them as a Desk."""

    @functools.wraps(command)
    def invoke(root: Path, data: Path | None, config: Path | None, **arguments: Any) -> None:
        command(Desk(chosen_remote(), root, data, config), **arguments)

    return project_options(database_option(server_option(json_option(invoke))))
