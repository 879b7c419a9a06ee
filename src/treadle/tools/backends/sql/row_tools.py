"""Tools that answer common questions about a DuckDB table without SQL from the model."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from treadle.core.text import shorten
from treadle.core.tool import ToolError
from treadle.spec.problems import did_you_mean
from treadle.tools.backends.sql.connection import Connection, Table, quoted
from treadle.tools.backends.sql.database import Database
from treadle.tools.backends.sql.tools import Value
from treadle.tools.function import tool

Limit = Annotated[int, Field(ge=1, lt=2**31)]
_NUMBERS = ("INT", "DECIMAL", "DOUBLE", "FLOAT")
_SUMMARY = (
    "column_name AS column, column_type AS type, count AS rows, null_percentage, min, max, "
    "try_cast(avg AS DOUBLE) AS mean, approx_unique"
)


class Condition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    column: str
    op: Literal["=", "!=", "<", "<=", ">", ">=", "contains"] = "="
    value: Value


class Query:
    """Builds SQL in which every name is the catalogue's, and every value a parameter."""

    def __init__(self, connection: Connection, table: Table) -> None:
        columns = connection.columns(table)
        self.types: dict[str, str] = {name: kind for name, kind, _, _ in columns}
        self.keys: list[str] = [name for name, _, _, key in columns if key]
        parts = [table.name] if table.is_default else [table.schema, table.name]
        self.table = ".".join(map(quoted, parts))
        self.params: list[Value] = []

    def name(self, written: str) -> str:
        for name in self.types:
            if name.lower() == written.lower():
                return name
        hint = did_you_mean(written, self.types)
        hint = hint or f" The columns: {shorten(', '.join(self.types), 300)}."
        raise ToolError(f'unknown_column: there is no column "{written[:100]}".{hint}')

    def column(self, written: str) -> str:
        return quoted(self.name(written))

    def contains(self, expression: str, text: Value) -> str:
        self.params.append(str(text))
        return f"contains(lower({expression}::VARCHAR), lower(?))"

    def where(self, conditions: Sequence[Condition]) -> str:
        return " AND ".join(map(self._test, conditions)) or "true"

    def _test(self, condition: Condition) -> str:
        name, value = self.name(condition.column), condition.value
        if value is None:
            if condition.op not in ("=", "!="):
                raise ToolError("invalid_arguments: null goes only with = and !=.")
            return f"{quoted(name)} IS {'NOT ' if condition.op == '!=' else ''}NULL"
        if condition.op == "contains":
            return self.contains(quoted(name), value)
        # Against a number, DuckDB would try to read every text of the column as one.
        self.params.append(str(value) if self.types[name] == "VARCHAR" else value)
        return f"{quoted(name)} {condition.op} ?"


class RowTools:
    def __init__(self, database: Database) -> None:
        self._database = database

    @tool(read_only=True)
    async def filter_rows(
        self,
        table: str,
        where: tuple[Condition, ...] = (),
        order_by: str = "",
        descending: bool = False,
        limit: Limit = 20,
        offset: Annotated[int, Field(ge=0, lt=2**31)] = 0,
    ) -> str:
        """List the rows of a table that meet all the conditions."""

        def sql(query: Query) -> str:
            direction = "DESC" if descending else "ASC"
            order = f"ORDER BY {query.column(order_by)} {direction}" if order_by else ""
            page = f"LIMIT {limit + 1} OFFSET {offset}"
            return f"SELECT * FROM {query.table} WHERE {query.where(where)} {order} {page}"

        return await self._run(table, sql, limit)

    @tool(read_only=True)
    async def search_rows(
        self, table: str, text: Annotated[str, Field(max_length=500)], limit: Limit = 20
    ) -> str:
        """Find the rows of a table that hold all these words, in any column."""
        if not text.split():
            raise ToolError("invalid_arguments: give at least one word to search for.")

        def sql(query: Query) -> str:
            row = f"concat_ws(' ', {', '.join(f'{quoted(name)}::VARCHAR' for name in query.types)})"
            tests = " AND ".join(query.contains(row, word) for word in text.split())
            return f"SELECT * FROM {query.table} WHERE {tests} LIMIT {limit + 1}"

        return await self._run(table, sql, limit)

    @tool(read_only=True)
    async def table_stats(
        self, table: str, column: str = "", group_by: str = "", where: tuple[Condition, ...] = ()
    ) -> str:
        """Summarise a table, or give one column's count, sum, mean, min and max, by group."""

        def sql(query: Query) -> str:
            rows = f"FROM {query.table} WHERE {query.where(where)}"
            if not (column or group_by):
                return f"SELECT {_SUMMARY} FROM (SUMMARIZE SELECT * {rows})"
            shown = [*([query.column(group_by)] if group_by else []), "count(*) AS rows"]
            if column:
                name, kind = query.column(column), query.types[query.name(column)]
                is_number = kind.partition("(")[0].removesuffix("EGER").endswith(_NUMBERS)
                totals = f"sum({name}) AS sum, avg({name}) AS mean"
                shown.append(totals if is_number else f'count(DISTINCT {name}) AS "distinct"')
                shown.append(f"min({name}) AS min, max({name}) AS max")
            groups = "GROUP BY 1 ORDER BY 2 DESC, 1" if group_by else ""
            return f"SELECT {', '.join(shown)} {rows} {groups}"

        return await self._run(table, sql)

    @tool(read_only=True)
    async def get_row(self, table: str, id: str | int, column: str = "") -> str:
        """Get a row by its id.

        Args:
            column: Default: the primary key, else id, else the first column.
        """

        def sql(query: Query) -> str:
            named_id = (name for name in query.types if name.lower() == "id")
            key = column or next(iter((*query.keys, *named_id, *query.types)))
            test = query.where([Condition(column=key, value=id)])
            return f"SELECT * FROM {query.table} WHERE {test}"

        return await self._run(table, sql, 20)

    async def _run(self, name: str, sql: Callable[[Query], str], limit: int | None = None) -> str:
        def work(connection: Connection, table: Table) -> str:
            query = Query(connection, table)
            return self._database.shown(connection.execute([sql(query)], query.params), limit)

        return await self._database.on_table(name, work)
