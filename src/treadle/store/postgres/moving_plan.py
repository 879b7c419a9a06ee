"""What of a SQLite store goes where in PostgreSQL, by the catalogues of both. It blocks."""

from graphlib import TopologicalSorter
from typing import NamedTuple

from treadle.core.errors import StartupError
from treadle.store.postgres.catalogue import tables_in
from treadle.store.sql import Connection

# A server makes these again, from the journals, the artifacts and the project's documents.
DERIVED = frozenset(
    {"passages", "passages_signs", "passages_vectors", "vector_spaces", "memory_texts_vectors"}
    | {"artifact_terms", "document_indexes", "documents"}
    | {"chunks", "chunks_signs", "chunks_vectors"}
    | {"session_counts", "agent_counts"}  # which PostgreSQL does without
    | {"migrations"}  # each database has steps of its own
)
# Where the target has other columns than the source, or other values: the source's rows, and what
# each such column is of them.
_MEMORY_TEXTS = "memories m JOIN memory_texts t ON t.rowid = m.number"
_RESHAPED = {
    # These are `hidden`: as bytes, equal ones do not look equal.
    "artifacts": (
        "artifacts",
        {each: f"CAST({each} AS BLOB)" for each in ("purpose", "checksum", "tags")},
    ),
    "memory_texts": (
        _MEMORY_TEXTS,
        {"rowid": "number", "owner": "owner", "size": "0", "text": "CAST(t.text AS BLOB)"},
    ),
    "memory_texts_signs": (_MEMORY_TEXTS, {"id": "number", "owner": "owner", "signs": "NULL"}),
}
_TABLES = (
    "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'virtual') "
    "AND name NOT LIKE 'sqlite_%' ORDER BY name"
)
_REFERENCES = """
    SELECT c.relname::text, p.relname::text, quote_ident(conname), pg_get_constraintdef(k.oid)
    FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid JOIN pg_class p ON p.oid = confrelid
    WHERE contype = 'f' AND connamespace = current_schema()::regnamespace
"""


class Table(NamedTuple):
    name: str
    types: dict[str, str]  # of the columns that are filled
    rows: str  # what the source has after FROM
    expressions: list[str]  # one for each of those columns
    identity: str  # the column that a sequence numbers, if any
    self_references: dict[str, str]  # constraints, which hold only once all rows are there


def plan(source: Connection, target: Connection) -> list[Table]:
    """Each after those that it refers to. Raises StartupError if anything would be left behind."""
    theirs, references = tables_in(target), target.execute(_REFERENCES).fetchall()
    tables = {}
    for name in (name for (name,) in source.execute(_TABLES).fetchall() if name not in DERIVED):
        rows, reshaped = _RESHAPED.get(name, (name, {}))
        own = [each for (each,) in source.execute("SELECT name FROM pragma_table_info(?)", [name])]
        wanted, columns = {each: each for each in own} | reshaped, theirs.get(name, {})
        if lacking := ", ".join(each for each in wanted if each not in columns):
            raise StartupError(
                f"PostgreSQL has no place for {lacking} of the table {name}. If that is not "
                "Treadle's, drop it from the store. Nothing was changed."
            )
        types = {each: columns[each].type for each in wanted if not columns[each].is_generated}
        tables[name] = Table(
            name,
            types,
            rows,
            [wanted[each] for each in types],
            next((each for each in types if columns[each].is_identity), ""),
            {key: text for child, parent, key, text in references if child == parent == name},
        )
    parents = {
        name: [parent for child, parent, *_ in references if child == name != parent]
        for name in tables
    }
    return [tables[name] for name in TopologicalSorter(parents).static_order() if name in tables]
