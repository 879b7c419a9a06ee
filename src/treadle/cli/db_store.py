"""The store that a `treadle db` command was given."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.cli.json_output import say_json
from treadle.cli.options import json_option, wants_json
from treadle.cli.output import say
from treadle.cli.project import (
    chosen_settings,
    database_option,
    project_options,
    reporting_refusals,
)
from treadle.spec.settings import Settings
from treadle.store.finding import has_store, location_of, no_store, other_scheme
from treadle.store.keys import DatabaseKey, find_key
from treadle.store.opening import FILE_NAME


@dataclass(frozen=True)
class Store:
    settings: Settings
    as_json: bool

    @property
    def path(self) -> Path:
        return self.settings.data / FILE_NAME

    @property
    def is_postgres(self) -> bool:
        if other_scheme(self.settings):
            self.require()  # which refuses it
        return self.settings.spec.storage.is_postgres

    @functools.cached_property
    def key(self) -> DatabaseKey | None:
        sqlite, environ = self.settings.spec.storage.sqlite, self.settings.environ
        return find_key(sqlite, environ, self.path, may_make=False)

    def require(self) -> str:
        """Returns where it is."""
        if not has_store(self.settings):
            raise no_store(self.settings)
        return location_of(self.settings)

    def existing(self) -> tuple[Path, DatabaseKey | None]:
        self.require()
        return self.path, self.key

    def report(self, text: str, **facts: object) -> None:
        if self.as_json:
            say_json(facts)
        else:
            say(text)


def with_store(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that name a store, and --json. Passes them as the first argument."""

    @functools.wraps(command)
    def invoke(root: Path, data: Path | None, config: Path | None, **arguments: Any) -> None:
        with reporting_refusals():
            command(Store(chosen_settings(root, data, config), wants_json()), **arguments)

    return project_options(database_option(json_option(invoke)))
