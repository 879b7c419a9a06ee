"""Writes that fail, writes at the same time, and what outlasts the process."""

import asyncio
from pathlib import Path

import pytest

from treadle.core.records import SessionRecord
from treadle.store.sessions import Moved
from treadle.store.sql import Connection
from treadle.store.usage import UsageFilter
from treadle.testing.store_contract.stores import Cases, Stores, blank, case, opened, reply, started

_WRITERS = 12


class Transactions(Cases):
    @case
    async def test_a_failed_write_leaves_nothing_and_spares_its_neighbours(self, s: Stores) -> None:
        def fail(db: Connection) -> None:
            db.execute("INSERT INTO good_files VALUES (?, ?)", ("lost", b"x"))
            raise LookupError

        outcomes = await asyncio.gather(
            s.agents.save_good_files({"before": b"1"}, ()),
            s.database.write(fail),
            s.agents.save_good_files({"after": b"2"}, ()),
            return_exceptions=True,
        )
        assert [type(each) for each in outcomes] == [type(None), LookupError, type(None)]
        assert await s.agents.good_files() == {"before": b"1", "after": b"2"}
        assert not s.database.problem

    @case
    async def test_each_write_runs_as_if_alone(self, s: Stores) -> None:
        def add_next(db: Connection) -> int:
            ((count,),) = db.execute("SELECT count(*) FROM good_files").fetchall()
            db.execute("INSERT INTO good_files VALUES (?, ?)", (str(count), b""))
            return int(count)

        seen = await asyncio.gather(*(s.database.write(add_next) for _ in range(_WRITERS)))
        assert sorted(seen) == list(range(_WRITERS))

    @case
    async def test_of_racing_appends_to_a_session_one_wins(self, s: Stores) -> None:
        session = blank()
        for length in (1, 2):  # a new session, then a stored one
            racing = (s.append(session, started(str(n))) for n in range(_WRITERS))
            outcomes = await asyncio.gather(*racing, return_exceptions=True)
            (session,) = (each for each in outcomes if isinstance(each, SessionRecord))
            assert sum(isinstance(each, Moved) for each in outcomes) == _WRITERS - 1
            bodies = await s.bodies(session)
            assert len(bodies) == length and bodies[-1] == started(str(outcomes.index(session)))

    @case
    async def test_sessions_are_written_side_by_side(self, s: Stores) -> None:
        async def talk(name: int) -> SessionRecord:
            return await s.append(await s.talk(name=str(name)), started(), reply())

        sessions = await asyncio.gather(*map(talk, range(_WRITERS)))
        assert [await s.get(each) for each in sessions] == sessions
        (total,) = await s.usage.totals(UsageFilter())
        assert (total.calls, total.cost) == (2 * _WRITERS, _WRITERS / 2)

    def test_what_was_written_is_there_after_reopening(self, tmp_path: Path) -> None:
        async def run() -> None:
            async with opened(self.open, tmp_path) as s:
                kept, purged = await s.talk(key="k"), await s.talk(name="purged")
                bodies, version = await s.bodies(kept), await s.database.version()
                await s.sessions.purge(purged)
            async with opened(self.open, tmp_path) as s:
                assert await s.get(kept) == kept and await s.bodies(kept) == bodies
                assert await s.turns.with_key("ann", "k") and await s.database.version() == version
                assert (await s.talk(name="purged")).number > purged.number  # never used again
                with pytest.raises(Moved):
                    await s.append(purged, started())

        asyncio.run(run())
