"""From a backend's keys to a way to connect. What can be checked offline is checked here."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from msgspec import Struct

from treadle.spec.backend import DataFileSpec
from treadle.spec.backend_reader import Backend
from treadle.spec.problems import Place, Report, rejected
from treadle.spec.sources import Sources
from treadle.tools.backends.paths import LocalFiles, Missing, Unusable
from treadle.tools.backends.sql.connection import Connection, unavailable
from treadle.tools.backends.sql.data_files import data_files, database_file, find_all, table_name
from treadle.tools.backends.sql.mysql_dsn import parse_dsn

T = TypeVar("T")
Connect = Callable[[bool], Connection]  # blocks; is told whether the connection may write
_EXTRAS = {
    "postgres": ("psycopg", "postgres"),
    "mysql": ("pymysql", "mysql"),
    "duckdb": ("duckdb", "data"),
}


def connector(backend: Backend, local: LocalFiles, sources: Sources, report: Report) -> Connect:
    """Imports no driver and opens nothing. Raises SpecError."""
    plan = _Plan(backend, local, sources, report)
    kinds = {"sqlite": plan.sqlite, "postgres": plan.postgres, "mysql": plan.mysql}
    connect = kinds.get(backend.type, plan.duckdb)()
    if backend.type not in _EXTRAS:
        return connect
    module, extra = _EXTRAS[backend.type]
    fix = (
        f"a {backend.type} backend needs the `{extra}` extra. "
        f"Run `pip install '.[{extra}]'` in Treadle's checkout."
    )
    if find_spec(module) is None:
        report.warn(backend.place(), fix)

    def with_extra(write: bool) -> Connection:
        try:
            return connect(write)
        except ImportError:
            raise unavailable(fix) from None

    return with_extra


class _Plan(Struct, frozen=True):
    backend: Backend
    local: LocalFiles
    sources: Sources
    report: Report

    def sqlite(self) -> Connect:
        config = self.backend.config
        path, place = config.dsn, self.backend.place("dsn")
        if path.startswith(("file:", "sqlite:")):
            path = path.removeprefix("sqlite:///").removeprefix("sqlite:").removeprefix("//")
            path = path.removeprefix("file://").removeprefix("file:")
            path, _, options = map(unquote, path.partition("?"))
        else:
            path, _, options = path.partition("?")
        if path == ":memory:" or "mode=memory" in options:
            raise rejected(place, 'a database in memory would be empty. Name a file as "dsn".')
        if options:
            self.report.warn(place, 'the options after "?" have no effect.')
        find = self._file(path, "dsn")

        def connect(write: bool) -> Connection:
            from treadle.tools.backends.sql.sqlite import Sqlite

            return Sqlite(find(), config, write)

        return connect

    def postgres(self) -> Connect:
        config, certificate = self.backend.config, self._certificate()

        def connect(write: bool) -> Connection:
            from treadle.tools.backends.sql.postgres import Postgres

            return Postgres(config, certificate(), write)

        return connect

    def mysql(self) -> Connect:
        config, certificate = self.backend.config, self._certificate()
        place = self.backend.place("dsn")
        try:
            address = parse_dsn(config.dsn)
        except ValueError:
            raise rejected(
                place,
                'the "dsn" is not valid. Write USER:PASSWORD@tcp(HOST:PORT)/DATABASE or '
                "mysql://USER:PASSWORD@HOST:PORT/DATABASE, and any ?tls= as true, false, "
                "skip-verify or preferred.",
            ) from None
        if address.has_other_options:
            self.report.warn(place, 'of the options after "?", only "tls" has an effect.')

        def connect(write: bool) -> Connection:
            from treadle.tools.backends.sql.mysql import Mysql

            return Mysql(address, config, certificate(), write)

        return connect

    def duckdb(self) -> Connect:
        config, written = self.backend.config, database_file(self.backend.config)
        database = self._file(written, "dsn") if written else lambda: None
        files = {file: self._data(file, index) for index, file in enumerate(data_files(config))}
        names = [name.lower() for name in (*map(table_name, data_files(config)), *config.views)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise rejected(
                self.backend.place("files"), f'two tables are called "{twice}". Set a "name".'
            )
        for name, select in config.views.items():
            check_written(select, "duckdb", self.backend.place("views", name))

        def connect(write: bool) -> Connection:
            from treadle.tools.backends.sql.duck import Duck

            return Duck(database(), {file: find() for file, find in files.items()}, config)

        return connect

    def _certificate(self) -> Callable[[], Path | None]:
        written = self.backend.config.ssl_cert_path
        path = os.path.join(self.backend.folder, os.path.expanduser(written))
        return self._file(path, "ssl_cert_path") if written else lambda: None

    def _file(self, written: str, key: str) -> Callable[[], Path]:
        local, what = self.local, f'the file that "{key}" names'
        return self._watched(lambda: local.find(written), written, what, self.backend.place(key))

    def _data(self, file: DataFileSpec, index: int) -> Callable[[], list[Path]]:
        local, what = self.local, f'the file of the table "{table_name(file)}"'
        key = ("files", index) if index < len(self.backend.config.files) else ("dsn",)
        place = self.backend.place(*key)
        return self._watched(lambda: find_all(file, local), file.path, what, place)

    def _watched(
        self, find: Callable[[], T], written: str, what: str, place: Place
    ) -> Callable[[], T]:
        """Looks for a file now, for the agent's status, and again before each use."""
        try:
            find()
        except Missing as why:
            self.report.warn(place, f"{what} {why}.")
            with suppress(ValueError):
                self.sources.exists(os.path.normpath(written))  # the warning goes when it comes
        except Unusable as why:
            raise rejected(place, f"{what} {why}.") from None

        def again() -> T:
            try:
                return find()
            except Unusable as why:
                raise unavailable(f"{what} {why}.") from None

        return again


def check_written(sql: str, dialect: str, place: Place) -> None:
    """SQL in a file passes the same guardrails as the model's."""
    from treadle.tools.backends.sql.guardrails import Refused, check

    try:
        check(sql, dialect)
    except Refused as refusal:
        raise rejected(place, f"this must be a query that only reads: {refusal.why}") from None
