"""Deleting, restoring, purging and forking sessions."""

import pytest

from treadle.core.entries import RunBegun
from treadle.core.errors import Code
from treadle.core.records import TurnRecord
from treadle.store.removal import Choice
from treadle.store.sessions import Moved, SessionFilter
from treadle.testing.store_contract.stores import (
    THEN,
    Cases,
    Stores,
    asked,
    blank,
    case,
    key_of,
    refused,
    reply,
    started,
)

_TABLES = ("sessions", "entries", "turns", "approvals", "runs", "participation")


class Removal(Cases):
    @case
    async def test_a_deleted_session_keeps_its_id_and_can_be_restored(self, s: Stores) -> None:
        session = await s.talk(key="k")
        child = await s.append(blank(name="child", root=session.number), started())
        assert not await s.removal.hide(session.number, Choice("bob"))
        assert await s.removal.hide(session.number, Choice("ann"))
        assert await s.get(session) is None and await s.get(child) is None
        assert await s.sessions.page(SessionFilter(""), 0, 9) == ([], 0)
        assert not await s.turns.with_key("ann", "k") and not await s.sessions.with_open_turns()
        assert await s.sessions.or_successor(key_of(session)) == f"s_{session.number}"
        with refused(Code.FAILED_PRECONDITION):
            await s.append(blank(), started("Anew"))

        assert await s.removal.bring_back(session.number, Choice("ann"))
        assert (restored := await s.get(session)) and await s.get(child)
        assert len(await s.bodies(await s.append(restored, started()))) == 4

    @case
    async def test_a_purge_leaves_only_what_was_spent(self, s: Stores) -> None:
        opening = started(key="k"), asked("q"), RunBegun("w", "t", {})
        session = await s.append(blank(), *opening, *[reply()] * 40)
        await s.append(blank(name="child", root=session.number), started())
        assert await s.removal.doom(session.number, Choice())
        assert not await s.removal.bring_back(session.number, Choice())
        with pytest.raises(Moved):
            await s.append(session, reply())
        again = await s.talk(key="k")  # the id and the key are free at once

        assert await s.removal.finish_purges()
        assert [await s.count(table) for table in _TABLES] == [1, 3, 1, 0, 0, 1]
        assert await s.get(again) == again and await s.count("usage_calls") == 41

    @case
    async def test_retention_finds_idle_sessions_but_no_busy_one(self, s: Stores) -> None:
        await s.talk(name="idle")
        await s.append(blank(name="busy"), started())
        await s.removal.hide((await s.talk(name="deleted")).number, Choice())
        for choice, names in (
            (Choice(idle_since=THEN + 9), ["idle"]),
            (Choice(idle_since=THEN), []),
            (Choice(deleted_before=2 * THEN), ["deleted"]),
            (Choice("ann"), ["deleted", "busy", "idle"]),
        ):
            assert [found.key.id async for found in s.removal.find(choice)] == names

    @case
    async def test_a_fork_is_whole_or_absent_and_outlives_its_source(self, s: Stores) -> None:
        source = await s.append(await s.talk(key="k"), started("Later"))
        with pytest.raises(LookupError):
            async with s.sessions.copying(source, 3, blank(name="fork")):
                raise LookupError
        async with s.sessions.copying(source, 3, blank(name="fork")):
            assert await s.get(blank(name="fork")) is None
        assert (fork := await s.get(blank(name="fork"))) and (fork.last_seq, fork.cost) == (3, 0)
        assert await s.turns.with_key("ann", "k") == TurnRecord(key_of(source), 1)
        with refused(Code.FAILED_PRECONDITION):
            async with s.sessions.copying(source, 3, blank(name="fork")):
                pass
        with refused(Code.ABORTED):
            async with s.sessions.copying(source, 3, blank(name="late")):
                await s.sessions.purge(source)
        assert (await s.bodies(fork))[:2] == [started(), reply()]
        assert await s.count("sessions") == await s.count("usage_calls") == 1
