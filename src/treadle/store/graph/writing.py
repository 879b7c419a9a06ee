"""Adding and erasing memories, inside a transaction."""

import re
import time
from collections.abc import Iterable, Sequence

from treadle.core.errors import Code, TreadleError
from treadle.store.corpus import Corpus, as_json
from treadle.store.graph.entities import ensure, ensure_relation, named_in
from treadle.store.graph.records import ANY_OF, MINE, Draft, Origin, Scope, new_id, require_room
from treadle.store.passages import prepared
from treadle.store.rows import row_id
from treadle.store.sql import Connection, Listed, Secret

# Most memories begin so, and a question about any "user" would find them all.
_SUBJECT = re.compile(r"\b[Tt]he user(['\u2019]s)?\b")
_METADATA = ("expires_at", "salience", "source", "author", "tokens", "summary_tokens")
_CONTENT = ("content", "summary", "properties", "kind", "event_date", "source_id")
_FAMILY = """
WITH RECURSIVE family(number) AS (
    SELECT ? UNION SELECT m.{0} FROM memories m JOIN family f ON m.{1} = f.number
) SELECT number FROM family WHERE number IS NOT NULL
"""
_WITH_PARTS = _FAMILY.format("number", "merged_into")
_WITH_WHOLES = _FAMILY.format("merged_into", "number")


def add(db: Connection, corpus: Corpus, scope: Scope, draft: Draft) -> int:
    """The number of the memory. What a session says twice is stored once."""
    if draft.origin:
        _require_session(db, scope, draft.origin)
    outdated = [_current(db, scope, each) for each in draft.supersedes]
    parts = [_current(db, scope, each) for each in draft.consolidates]
    for each in (*outdated, *parts):  # a hidden consolidation must not bring it back later
        _erase(db, _family(db, _WITH_WHOLES, each) - {each})
    number = _twin(db, scope, draft) or _insert(db, corpus, scope, draft)
    _link(db, scope, number, draft)
    for each in outdated:
        _supersede(db, each, number)
    if parts:
        _consolidate(db, parts, number)
    return number


def forget(db: Connection, scope: Scope, memory_id: str) -> None:
    """With what it consolidates and what consolidates it, as those say the same."""
    query = f"SELECT number FROM memories_in_sight WHERE {MINE} AND id = ?"
    if not (rows := db.execute(query, (*scope, memory_id)).fetchall()):
        raise _missing(memory_id)
    doomed = _family(db, _WITH_PARTS, rows[0][0]) | _family(db, _WITH_WHOLES, rows[0][0])
    told = f"SELECT (session << 32) + seq FROM memories WHERE number {ANY_OF}"
    db.execute(f"DELETE FROM unread_messages WHERE id IN ({told})", (Listed(doomed),))
    _erase(db, doomed)


def _erase(db: Connection, numbers: set[int]) -> None:
    db.execute(f"DELETE FROM memories WHERE number {ANY_OF}", (Listed(numbers),))


def _family(db: Connection, query: str, number: int) -> set[int]:
    return {each for (each,) in db.execute(query, (number,))}


def _missing(memory_id: str) -> TreadleError:
    return TreadleError(Code.NOT_FOUND, f'There is no memory "{memory_id[:40]}".')


def _require_session(db: Connection, scope: Scope, origin: Origin) -> None:
    query = "SELECT 1 FROM sessions WHERE number = ? AND owner = ? AND deleted_at IS NULL"
    if not db.execute(query, (origin.session, scope.owner)).fetchall():
        raise TreadleError(Code.ABORTED, "The session was deleted meanwhile.")


def _current(db: Connection, scope: Scope, memory_id: str) -> int:
    query, key = f"SELECT number FROM {{}} WHERE {MINE} AND id = ?", (*scope, memory_id)
    if rows := db.execute(query.format("current_memories"), key).fetchall():
        return int(rows[0][0])
    if db.execute(query.format("memories_in_sight"), key).fetchall():
        message = f"{memory_id} was already replaced. Name the memory that replaced it."
        raise TreadleError(Code.FAILED_PRECONDITION, message)
    raise _missing(memory_id)


def _twin(db: Connection, scope: Scope, draft: Draft) -> int:
    """Only of the same session: a memory of another would go when that one does."""
    if not draft.origin or draft.supersedes or draft.consolidates:
        return 0
    query = (
        "SELECT m.number FROM memory_sources o CROSS JOIN current_memories m "
        f"ON m.number = o.memory WHERE o.session = ? AND {MINE} AND content = ? AND event_date = ?"
    )
    values = draft.origin.session, *scope, Secret(draft.content), Secret(draft.event_date)
    return int(rows[0][0]) if (rows := db.execute(query, values).fetchall()) else 0


def _insert(db: Connection, corpus: Corpus, scope: Scope, draft: Draft) -> int:
    count = db.execute(f"SELECT count(*) FROM memories WHERE {MINE}", scope).fetchall()[0][0]
    require_room(count, "memories")
    if not db.execute(f"UPDATE graphs SET made = made + 1 WHERE {MINE}", scope).rowcount:
        db.execute("INSERT INTO graphs VALUES (NULL, ?, ?, 1)", scope)
    ((graph, made),) = db.execute(f"SELECT number, made FROM graphs WHERE {MINE}", scope).fetchall()
    number, now = row_id(graph, made), time.time()
    session, seq, told_at = draft.origin or (None, 0, now)
    row = {name: getattr(draft, name) for name in _METADATA}
    row |= {name: Secret(getattr(draft, name)) for name in _CONTENT}
    row |= scope._asdict() | {"number": number, "id": new_id("mem")}
    row |= {"session": session, "seq": seq, "told_at": min(told_at, now), "created_at": now}
    row |= {"is_superseded": False, "recalls": 0, "tags": Secret(as_json(draft.tags))}
    db.execute(f"INSERT INTO memories ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)
    text = _SUBJECT.sub("", " ".join([draft.content, draft.summary, *draft.tags])).strip()
    corpus.put(db, number, prepared(text or draft.content), scope.owner)
    if session:
        _attach(db, "memory_sources", number, [session])
    return number


def _link(db: Connection, scope: Scope, number: int, draft: Draft) -> None:
    entities = [each.number for each in named_in(db, scope, draft.content)]
    entities += [ensure(db, scope, name, kind) for name, kind in draft.entities.items()]
    for link in draft.links:
        relation, *ends = ensure_relation(db, scope, link)
        _attach(db, "claims", number, [relation])
        entities += ends
    _attach(db, "mentions", number, entities)


def _attach(db: Connection, table: str, memory: int, others: Iterable[int]) -> None:
    query = f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT DO NOTHING"
    db.executemany(query, [(memory, other) for other in others])


def _supersede(db: Connection, old: int, new: int) -> None:
    """For good, and with its parts: erasing the new one does not make the old one true."""
    query = "SELECT 1 FROM memories a, memories b WHERE a.number = ? AND b.number = ?"
    is_late = f"{query} AND b.source = 'extraction' AND b.told_at < a.told_at"
    if db.execute(is_late, (old, new)).fetchall():  # it was read later, but said earlier
        old, new = new, old
    change = f"UPDATE memories SET is_superseded = TRUE, successor = ? WHERE number {ANY_OF}"
    db.execute(change, (new, Listed(_family(db, _WITH_PARTS, old))))


def _consolidate(db: Connection, parts: Sequence[int], whole: int) -> None:
    values = whole, Listed(parts)
    db.execute(f"UPDATE memories SET merged_into = ? WHERE number {ANY_OF}", values)
    for table, column in (
        ("memory_sources", "session"),
        ("mentions", "entity"),
        ("claims", "relation"),
    ):
        inherited = f"SELECT ?, {column} FROM {table} WHERE memory {ANY_OF}"
        db.execute(f"INSERT INTO {table} {inherited} ON CONFLICT DO NOTHING", values)
    earliest = "SELECT min(expires_at) FROM memories WHERE merged_into = ?1"
    db.execute(f"UPDATE memories SET expires_at = ({earliest}) WHERE number = ?1", (whole,))
