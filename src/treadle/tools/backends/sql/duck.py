"""DuckDB, shut in with the files that the backend names.

Each query gets its own instance: it sees the files as they are now, and holds no lock afterwards.
"""

import glob
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import duckdb

from treadle.core.text import shorten
from treadle.core.tool import ToolError
from treadle.spec.backend import DatabaseSpec, DataFileSpec
from treadle.tools.backends.sql.connection import (
    Connection,
    Result,
    Row,
    failed,
    names_of,
    quoted,
    unavailable,
)
from treadle.tools.backends.sql.csv_layout import SAVE_AS_UTF8, layout_of
from treadle.tools.backends.sql.data_files import format_of, table_name

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,  # which would show Python's variables as tables
    "temp_directory": "",
    "threads": 2,
}


class Duck(Connection):
    errors = (duckdb.Error,)
    tables_sql = """
        SELECT table_schema, table_name, if(table_type = 'VIEW', 'view', 'table'),
            table_schema = 'main'
        FROM information_schema.tables ORDER BY 4 DESC, 1, 2"""
    columns_sql = """
        SELECT column_name, data_type, is_nullable, (
            SELECT any_value('primary') FROM duckdb_constraints() k
            WHERE k.table_oid = c.table_oid AND k.constraint_type = 'PRIMARY KEY'
                AND c.column_name IN k.constraint_column_names)
        FROM duckdb_columns() c WHERE schema_name = ? AND table_name = ? AND NOT internal
        ORDER BY column_index"""

    def __init__(
        self, database: Path | None, files: Mapping[DataFileSpec, list[Path]], spec: DatabaseSpec
    ) -> None:
        self._database, self._files, self._spec = database, files, spec
        self._doubts: dict[str, Sequence[str]] = {}
        self._note = ""
        self._db = duckdb.connect(config=_SETTINGS | {"memory_limit": f"{spec.memory_bytes}B"})

    def begin(self) -> None:
        paths = [str(path) for found in self._files.values() for path in found]
        if self._database:
            source = _text(str(self._database))
            self._set_up("the database", f"ATTACH {source} AS db (TYPE duckdb, READ_ONLY); USE db")
        self._db.execute("SET allowed_paths = ?", [[*paths, *map(glob.escape, paths)]])
        self._db.execute("SET enable_external_access = false; SET lock_configuration = true")
        views = {}
        for file, found in self._files.items():
            name = table_name(file)
            try:
                views[name], self._doubts[name] = _select(file, found)
            except OSError as error:
                self.close()
                why = error.strerror or "it is damaged"
                raise unavailable(f'the table "{name}" cannot be read: {why}.') from None
        for name, select in (views | self._spec.views).items():
            self._set_up(f'the table "{name}"', f"CREATE TEMP VIEW {quoted(name)} AS {select}")
        self._db.execute("BEGIN TRANSACTION READ ONLY")

    def execute(self, pieces: Sequence[str], params: Row) -> Result:
        sql = "?".join(pieces)
        self._note = " ".join(
            f"The table {name} {doubt}."
            for name, doubts in self._doubts.items()
            if re.search(rf"\b{re.escape(name)}\b", sql, re.IGNORECASE)
            for doubt in doubts
        )
        self._db.execute(sql, list(params))
        rows = iter(self._db.fetchone, None)
        return Result(names_of(self._db.description), rows, note=self._note)

    def commit(self) -> None:
        raise ToolError("query_refused: a DuckDB backend only reads.")

    def interrupt(self) -> None:
        self._db.interrupt()

    def close(self) -> None:
        self._db.close()

    def explain(self, error: Exception) -> ToolError:
        if isinstance(error, duckdb.OutOfMemoryException):
            return failed(f"it needs more than {self._spec.memory_bytes:,} bytes (memory_bytes).")
        if isinstance(error, duckdb.PermissionException):
            return failed("only the backend's own tables can be read. Select from one by name.")
        if isinstance(error, duckdb.IOException | duckdb.FatalException):
            return unavailable(self._said(error))
        if "CSV Error on Line" in str(error) and isinstance(error, duckdb.ConversionException):
            return failed(f"{self._said(error)} Correct that cell, or list it in null_values.")
        return failed(f"{self._said(error)} {self._note}")

    def _set_up(self, what: str, sql: str) -> None:
        try:
            self._db.execute(sql)
        except duckdb.Error as error:
            self.close()
            raise unavailable(f"{what} cannot be read. {self._said(error)}") from None

    def _said(self, error: Exception) -> str:
        """Without paths, the SQL again, or advice on options that a backend does not have."""
        said = str(error)
        if "not latin-1 encoded" in said:  # as with a euro sign that Excel saved on Windows
            return f"The cause: {SAVE_AS_UTF8}."
        for end in (
            "\nLINE ",
            "Possible fix",
            "Possible Solution",
            "Possible solution",
            "The search space",
        ):
            said = said.partition(end)[0]
        for file, found in self._files.items():
            for path in found:
                said = said.replace(str(path), table_name(file))
        return shorten(said.replace(str(self._database), "db") if self._database else said, 400)


def _text(value: str) -> str:
    return "'{}'".format(value.replace("'", "''"))


def _list(values: Sequence[str]) -> str:
    return f"[{', '.join(map(_text, values))}]"


def _select(file: DataFileSpec, paths: list[Path]) -> tuple[str, Sequence[str]]:
    """With what is doubtful about the file. Of several files, the first stands for all."""
    kind = format_of(paths[0])
    source = _list([glob.escape(str(path)) for path in paths])
    if len(paths) > 1:
        source += ", union_by_name = true"
    if kind != "csv":
        return f"SELECT * FROM read_{kind}({source})", ()
    layout = layout_of(paths[0], file)
    options = {
        "encoding": _text(layout.encoding),
        "delim": _text(layout.delimiter),
        "quote": _text('"'),
        "comment": _text(""),  # or a row that starts with # could be dropped
        "skip": layout.skip,
        "header": file.header,
        "strict_mode": not layout.has_mixed_line_ends,
        "null_padding": layout.has_short_rows,
        "parallel": not layout.has_short_rows,  # which padding cannot be, with quoted line ends
        "dateformat": _text(file.date_format),
        "decimal_separator": _text(file.decimal_separator),
        "nullstr": _list(["", *layout.blank_lines, *file.null_values]),
    }
    written = ", ".join(f"{name} = {value}" for name, value in options.items())
    where = "WHERE trim(concat(*COLUMNS(*))) <> ''" if layout.has_blank_rows else ""
    return f"SELECT * FROM read_csv({source}, {written}) {where}", layout.doubts
