"""Finding a turn by any of its names, and reading its trace from the store."""

from treadle.core.entries import Ended
from treadle.core.records import SessionKey, SessionRecord, split_turn_id
from treadle.core.trace_ids import numbers_in, trace_id_of
from treadle.store.sessions import SessionStore
from treadle.telemetry.tree import Tree

_Place = tuple[SessionRecord, int]


async def read_tree(
    store: SessionStore, session: SessionRecord, turn: int, characters: int
) -> Tree | None:
    tree = None
    async for entry in store.entries(session, turn):
        if entry.turn == turn:
            tree = tree or Tree(session, entry, characters)
            tree.add(entry)
        if tree is None or (entry.turn == turn and isinstance(entry.body, Ended)):
            break
    return tree


async def find_tree(store: SessionStore, owner: str, name: str, characters: int) -> Tree | None:
    """A session's id may look like either of the others, so each reading is tried in turn."""
    for find in (_by_trace_id, _by_turn_id, _by_session_id) if name else (_latest,):
        place = await find(store, owner, name)
        if place and (tree := await read_tree(store, *place, characters)):
            return tree
    return None


async def _by_trace_id(store: SessionStore, owner: str, name: str) -> _Place | None:
    if (numbers := numbers_in(name)) is None:
        return None
    named = await store.numbered(numbers[0])
    session = named and await store.get(SessionKey(owner, named.id))  # theirs, and not deleted
    return (session, numbers[1]) if session and trace_id_of(session, numbers[1]) == name else None


async def _by_turn_id(store: SessionStore, owner: str, name: str) -> _Place | None:
    if not (named := split_turn_id(name)) or not named[1]:
        return None
    session = await store.get(SessionKey(owner, named[0]))
    return (session, named[1]) if session else None


async def _by_session_id(store: SessionStore, owner: str, name: str) -> _Place | None:
    key = SessionKey(owner, name)
    if (session := await store.get(key)) is None:
        return None
    last = await store.turns.page(owner, session.number, only_open=False, offset=0, limit=1)
    session = await store.get(key)  # that turn may be newer than the record was
    return (session, last[0].number) if session and last else None


async def _latest(store: SessionStore, owner: str, _: str) -> _Place | None:
    latest = await store.last_used(owner)
    return await _by_session_id(store, owner, latest.id) if latest else None
