"""Finding the rows of a DuckDB table whose vectors are nearest to a text's."""

from array import array
from typing import Annotated

from pydantic import Field

from treadle.core.errors import TreadleError
from treadle.core.tool import ToolError
from treadle.spec.backend import VectorSearchSpec
from treadle.spec.fields import Share
from treadle.tools.backends.sql.connection import Connection, Table, quoted, unavailable
from treadle.tools.backends.sql.database import Database
from treadle.tools.backends.sql.row_tools import Condition, Limit, Query
from treadle.tools.function import tool
from treadle.tools.host import EmbedQuery

NO_MODEL = "vector_search needs an embedding model. Set embedding.provider in treadle.yaml."
_PADDING = 8  # a query's vector is filled with zeros up to a multiple of this


class VectorTools:
    def __init__(
        self, database: Database, spec: VectorSearchSpec, embed: EmbedQuery | None
    ) -> None:
        self._database, self._spec, self._embed = database, spec, embed

    @tool(read_only=True)
    async def find_similar(
        self,
        text: Annotated[str, Field(max_length=2000)],
        where: tuple[Condition, ...] = (),
        limit: Limit = 5,
        min_score: Share | None = None,
    ) -> str:
        """Find the rows of {table} that are nearest in meaning to a text, the best first."""
        if not text.strip():
            raise ToolError("invalid_arguments: give a text to search for.")
        if self._embed is None:
            raise unavailable(NO_MODEL)
        try:
            vector = array("f", await self._embed(text)).tolist()
        except TreadleError as error:
            raise unavailable(f"the text cannot be embedded: {error.loggable}") from None

        def work(connection: Connection, table: Table) -> str:
            query = Query(connection, table)
            name = query.name(self._spec.column)
            width = _width(connection, query, name, vector)
            others = [each for each in query.types if each != name]
            shown = [*map(query.column, self._spec.result_columns or others)]
            column, asked = f"{quoted(name)}::FLOAT[]", f"{vector[:width]}::FLOAT[]"
            # One vector of another length, or with a gap, would otherwise fail the whole query.
            filled = f"[coalesce(__x, 0) FOR __x IN {column}]"
            is_usable = f"len({column}) = {width} AND list_count({column}) = {width}"
            cosine = f"CASE WHEN {is_usable} THEN list_cosine_similarity({filled}, {asked}) END"
            rows = (
                f"SELECT {', '.join([*shown, cosine])} AS __score FROM {query.table} "
                f"WHERE {query.where(where)}"
            )
            sql = (
                f"SELECT * EXCLUDE __score, round(__score::DOUBLE, 3) AS similarity FROM ({rows}) "
                f"WHERE isfinite(__score) AND __score >= {-1 if min_score is None else min_score} "
                f"ORDER BY __score DESC LIMIT {limit}"
            )
            return self._database.shown(connection.execute([sql], query.params))

        return await self._database.on_table(self._spec.table, work)


def _width(connection: Connection, query: Query, name: str, vector: list[float]) -> int:
    """Of the column's vectors. Raises ToolFault unless the model's can be compared with them."""
    if not query.types[name].endswith("]"):
        raise unavailable(f'the column "{name}" holds {query.types[name]}, not lists of numbers.')
    sql = f"SELECT len({quoted(name)}) FROM {query.table} WHERE len({quoted(name)}) > 0 LIMIT 1"
    width = next((int(row[0]) for row in connection.execute([sql], ()).rows), len(vector))
    if not 0 <= len(vector) - width < _PADDING or any(vector[width:]):
        raise unavailable(
            f'the vectors in "{name}" have {width} dimensions, and the embedding model\'s have '
            f"{len(vector)}. Set `embedding` in treadle.yaml to the model that made them."
        )
    return width
