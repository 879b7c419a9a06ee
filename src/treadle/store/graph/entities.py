"""Entities, and the relations between them."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import Literal

from treadle.core.errors import Code, TreadleError
from treadle.core.words import STOP_WORDS, UNSPACED
from treadle.store.database import Database
from treadle.store.graph.records import (
    ANY_OF,
    MAX_LISTED,
    MINE,
    THE_USER,
    Entity,
    Link,
    Relation,
    Scope,
    bounded,
    checked_properties,
    folded,
    new_id,
    require_room,
    required,
)
from treadle.store.sql import Connection, Listed, Secret, is_postgres

Direction = Literal["out", "in", "both"]
MAX_RELATIONS = 200  # in one answer
_MOST_WITHIN = 8 * MAX_LISTED  # names in a text, also as parts of words
_ID = re.compile("ent_[0-9a-f]{12}")
_LETTER = f"[^\\W{UNSPACED}]"  # of a script that puts spaces between words
_COLUMNS = ", ".join(Entity.__struct_fields__)
_NAMES = "SELECT number, folded FROM"  # which PostgreSQL cannot look into, or sort
# The properties that an agent gave a relation are its memory's, so that they go with that.
_RELATIONS = """
SELECT id, source, target, relation, coalesce(nullif(properties, ?1), (
    SELECT m.properties FROM claims c JOIN current_memories m ON m.number = c.memory
    WHERE c.relation = r.number ORDER BY c.memory DESC LIMIT 1
), ?1), created_at, updated_at FROM current_relations r
"""


class Entities:
    """Wherever one is named, its id will do too."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, scope: Scope, name: str) -> Entity:
        return await self._database.read(lambda db: _existing(db, scope, name))

    async def named_in(self, scope: Scope, text: str) -> list[Entity]:
        return await self._database.read(lambda db: named_in(db, scope, text))

    async def page(
        self, scope: Scope, kind: str, part: str, offset: int, limit: int
    ) -> tuple[list[Entity], int]:
        """Those with `part` in their name, by name, and how many there are in all."""
        where, part = f"{MINE} AND (? OR kind = ?)", folded(part)
        values = *scope, not kind, Secret(kind.lower())

        def read(db: Connection) -> tuple[list[Entity], int]:
            if is_postgres(db):
                names = db.execute(f"{_NAMES} entities_in_sight WHERE {where}", values)
                found = sorted((name, number) for number, name in names if part in name)
                some = _numbered(db, [number for _, number in found[offset : offset + limit]])
                return sorted(some, key=lambda each: folded(each.name)), len(found)
            matching, given = f"{where} AND instr(folded, ?) > 0", (*values, part)
            count = f"SELECT count(*) FROM entities_in_sight WHERE {matching}"
            page = _select(
                db, f"{matching} ORDER BY folded LIMIT ? OFFSET ?", *given, limit, offset
            )
            return page, db.execute(count, given).fetchall()[0][0]

        return await self._database.read(read)

    async def create(self, scope: Scope, name: str, kind: str, properties: str) -> Entity:
        def write(db: Connection) -> Entity:
            if _find(db, scope, name):
                message = "There is an entity of that name. UpdateEntity changes it."
                raise TreadleError(Code.ALREADY_EXISTS, message)
            return _keep(db, ensure(db, scope, name, ""), kind, properties)

        return await self._database.write(write)

    async def update(self, scope: Scope, name: str, kind: str, properties: str) -> Entity:
        """What is empty stays as it is."""
        return await self._database.write(
            lambda db: _keep(db, _existing(db, scope, name).number, kind, properties)
        )

    async def delete(self, scope: Scope, name: str) -> None:
        """With its relations. The memories that mention it stay."""
        query = "DELETE FROM entities WHERE number = ?"
        await self._database.write(
            lambda db: db.execute(query, (_existing(db, scope, name).number,)).rowcount
        )

    async def relate(self, scope: Scope, link: Link, properties: str) -> Relation:
        """Makes the entities that are missing."""
        link, properties = link.checked(), checked_properties(properties)
        change = "is_kept = TRUE, properties = coalesce(?, properties), updated_at = ?"
        sources = f"SELECT number FROM entities WHERE {MINE}"
        count = f"SELECT count(*) FROM relations WHERE is_kept AND source IN ({sources})"

        def write(db: Connection) -> Relation:
            require_room(db.execute(count, scope).fetchall()[0][0], "relations")
            number, *ends = ensure_relation(db, scope, link)
            db.execute("UPDATE entities SET is_kept = TRUE WHERE number IN (?, ?)", ends)
            values = Secret(properties) or None, time.time(), number
            db.execute(f"UPDATE relations SET {change} WHERE number = ?", values)
            return _relations(db, "number = ?", number)[0]

        return await self._database.write(write)

    async def unrelate(self, scope: Scope, link: Link) -> None:
        link = link.checked()
        found = "SELECT number FROM current_relations WHERE (source, target, relation) = (?, ?, ?)"
        query = f"DELETE FROM relations WHERE number IN ({found})"

        def write(db: Connection) -> None:
            ends = (_existing(db, scope, name).number for name in (link.source, link.target))
            if not db.execute(query, (*ends, Secret(link.relation))).rowcount:
                raise TreadleError(Code.NOT_FOUND, "Those entities have no such relation.")

        await self._database.write(write)

    async def around(
        self,
        entities: Sequence[Entity],
        relation: str = "",
        direction: Direction = "both",
        depth: int = 1,
    ) -> list[Relation]:
        """The nearest first, and the newest among equals."""
        sides = {"out": ["source"], "in": ["target"], "both": ["source", "target"]}[direction]
        touching = " OR ".join(f"{side} {ANY_OF}" for side in sides)
        where = f"({touching}) AND (? OR relation = ?) ORDER BY number DESC LIMIT {MAX_RELATIONS}"
        relation = Secret("_".join(relation.lower().split()))

        def read(db: Connection) -> list[Relation]:
            found: dict[str, Relation] = {}
            seen = rim = {each.number for each in entities}
            for _ in range(depth):
                step = _relations(db, where, *[Listed(rim)] * len(sides), not relation, relation)
                found |= {each.id: each for each in step}
                rim = {end.number for each in step for end in (each.source, each.target)} - seen
                seen = seen | rim
            return list(found.values())[:MAX_RELATIONS]

        return await self._database.read(read)


def named_in(db: Connection, scope: Scope, text: str) -> list[Entity]:
    """As whole words, the longest names first."""
    text = folded(text)
    if is_postgres(db):
        every = db.execute(f"{_NAMES} entities WHERE {MINE}", scope)
        within = _numbered(db, [number for number, name in every if name in text])
        within.sort(key=lambda each: (-len(name := folded(each.name)), name))
    else:
        order = f"ORDER BY length(folded) DESC, folded LIMIT {_MOST_WITHIN}"
        within = _select(db, f"{MINE} AND instr(?, folded) > 0 {order}", *scope, text)

    def is_named(name: str) -> bool:
        if name == THE_USER or name in STOP_WORDS:
            return False
        before = f"(?<!{_LETTER})" if re.match(_LETTER, name[0]) else ""
        after = f"(?!{_LETTER})" if re.match(_LETTER, name[-1]) else ""
        return bool(re.search(before + re.escape(name) + after, text))

    return [e for e in within[:_MOST_WITHIN] if is_named(folded(e.name))][:MAX_LISTED]


def ensure(db: Connection, scope: Scope, name: str, kind: str) -> int:
    """Its number. The caller must keep it or mention it, or nothing would ever erase it."""
    name, kind = " ".join(required("An entity's name", name).split()), bounded("entity_type", kind)
    if _ID.fullmatch(name):
        return _existing(db, scope, name).number
    query = f"SELECT number FROM entities WHERE {MINE} AND folded = ?"
    key = *scope, Secret(folded(name))
    if not db.execute(query, key).fetchall():
        count = db.execute(f"SELECT count(*) FROM entities WHERE {MINE}", scope).fetchall()[0][0]
        require_room(count, "entities")
        now = time.time()
        row = new_id("ent"), *key, Secret(name), Secret(kind.lower()), now, now, Secret()
        db.execute("INSERT INTO entities VALUES (NULL, ?, ?, ?, ?, FALSE, ?, ?, ?, ?, ?)", row)
    return int(db.execute(query, key).fetchall()[0][0])


def ensure_relation(db: Connection, scope: Scope, link: Link) -> tuple[int, int, int]:
    """Its number, and those of its ends."""
    source, target = ensure(db, scope, link.source, ""), ensure(db, scope, link.target, "")
    key, now = (source, target, Secret(link.relation)), time.time()
    db.execute(
        "INSERT INTO relations VALUES (NULL, ?, ?, ?, ?, ?, FALSE, ?, ?, ?) ON CONFLICT DO NOTHING",
        (new_id("rel"), scope.owner, *key, now, now, Secret()),
    )
    query = "SELECT number FROM relations WHERE (source, target, relation) = (?, ?, ?)"
    return db.execute(query, key).fetchall()[0][0], source, target


def _keep(db: Connection, number: int, kind: str, properties: str) -> Entity:
    kind, properties = bounded("entity_type", kind).lower(), checked_properties(properties)
    db.execute(
        "UPDATE entities SET is_kept = TRUE, kind = coalesce(?, kind), "
        "properties = coalesce(?, properties), updated_at = ? WHERE number = ?",
        (Secret(kind) or None, Secret(properties) or None, time.time(), number),
    )
    return _select(db, "number = ?", number)[0]


def _select(db: Connection, where: str, *values: object) -> list[Entity]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM entities_in_sight WHERE {where}", values)
    return [Entity(*row) for row in rows]


def _numbered(db: Connection, numbers: Iterable[int]) -> list[Entity]:
    return _select(db, f"number {ANY_OF}", Listed(numbers))


def _find(db: Connection, scope: Scope, name: str) -> list[Entity]:
    name = required("An entity's name", name)
    if _ID.fullmatch(name):
        return _select(db, f"{MINE} AND id = ?", *scope, name)
    return _select(db, f"{MINE} AND folded = ?", *scope, Secret(folded(name)))


def _existing(db: Connection, scope: Scope, name: str) -> Entity:
    if found := _find(db, scope, name):
        return found[0]
    raise TreadleError(Code.NOT_FOUND, "There is no entity of that name or id.")


def _relations(db: Connection, where: str, *values: object) -> list[Relation]:
    rows = db.execute(f"{_RELATIONS} WHERE {where}", (Secret(), *values)).fetchall()
    ends = {each.number: each for each in _numbered(db, (end for row in rows for end in row[1:3]))}
    return [
        Relation(name, ends[source], ends[target], *rest)
        for name, source, target, *rest in rows
        if source in ends and target in ends  # a reader has no transaction
    ]
