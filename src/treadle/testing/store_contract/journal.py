"""Appending to sessions, what an append records beside its entries, and reading them back."""

import pytest
from msgspec.structs import replace

from treadle.core.entries import Decided, Ended, FailedCall, Question, Queued, RunBegun, Switched
from treadle.core.errors import Code
from treadle.core.model import Usage
from treadle.core.records import Charge, TurnRecord
from treadle.core.units import DAY
from treadle.store.keyed_turns import keyed_turns
from treadle.store.removal import Choice
from treadle.store.rows import LAST_SEQ, read_page
from treadle.store.sessions import Moved, SessionFilter
from treadle.store.turns import RunFilter
from treadle.store.usage import UsageFilter
from treadle.testing.store_contract.stores import (
    AWKWARD,
    DONE,
    THEN,
    Cases,
    Stores,
    acting_for,
    asked,
    blank,
    case,
    key_of,
    refused,
    reply,
    started,
)


class Journal(Cases):
    @case
    async def test_entries_come_back_in_order_with_their_sums(self, s: Stores) -> None:
        first, switch = await s.talk(), Switched("b", "agent", "p", "large")
        session = await s.append(first, started("Again", agent="b"), switch, reply("Yes"))
        assert await s.get(session) == session == await s.sessions.numbered(session.number)
        assert (session.last_seq, session.messages, session.cost) == (6, 4, 0.5)
        assert (await s.bodies(session))[2:5] == [DONE, started("Again", agent="b"), switch]
        messages = [e async for e in s.sessions.entries(session, 2, messages=True)]
        assert [(e.seq, e.turn, e.at - THEN) for e in messages] == [(2, 1, 2), (4, 4, 4), (6, 4, 6)]
        assert [await s.sessions.seq_of_message(session, n) for n in (0, 2, 4)] == [1, 4, None]
        assert await s.sessions.counts_by_agent() == {"a": (1, 2), "b": (1, 2)}
        assert await s.sessions.totals() == (1, 1, 4, 0, 30, 0.5)
        assert await s.sessions.with_open_turns() == [key_of(session)]
        assert await s.turns.is_open(key_of(session), 4)
        assert not await s.turns.is_open(key_of(session), 1)

    @case
    async def test_an_append_is_fenced_by_the_last_entry_and_the_epoch(self, s: Stores) -> None:
        stale = await s.talk()
        session = await s.append(stale, started("First"))
        for wrong in (stale, blank(), replace(session, last_seq=9), replace(session, epoch=1)):
            with pytest.raises(Moved):
                await s.append(wrong, started("Late"), reply())
        await s.removal.hide(session.number, Choice())
        await s.removal.bring_back(session.number, Choice())
        with pytest.raises(Moved):
            await s.append(session, reply())
        assert await s.count("entries") == 4 and await s.count("usage_calls") == 1

    @case
    async def test_a_repeated_key_fails_the_whole_append(self, s: Stores) -> None:
        first, other = await s.talk(key="k"), await s.talk(name="other")
        for session in (other, blank(name="new")):
            with refused(Code.UNAVAILABLE):
                await s.append(session, reply(), asked("q"), started(key="k"))
        assert await s.get(other) == other and await s.get(blank(name="new")) is None
        counts = [await s.count(table) for table in ("entries", "approvals", "usage_calls")]
        assert counts == [6, 0, 2]
        await s.talk("bob", key="k")
        assert await s.turns.with_key("ann", "k") == TurnRecord(key_of(first), 1)

        await s.removal.hide(first.number, Choice())  # which gives its keys up
        await s.append(other, Queued("a", Question("Hi", key="k")), started(key="k", agent="b"))
        assert await s.turns.with_key("ann", "k") == TurnRecord(key_of(other), 4)
        assert await s.turns.open_of("b") == [TurnRecord(key_of(other), 4)]
        found = await keyed_turns(s.database, "ann", "k", "", [], offset=0, limit=9)
        assert found == ([TurnRecord(key_of(other), 4)], 1)

    @case
    async def test_an_approval_is_open_until_its_own_session_decides(self, s: Stores) -> None:
        session = await s.append(blank(), started(), asked("one"), asked("two"))
        await s.append(blank(name="other"), started(), Decided("two", "denied"))
        await s.append(session, decision := Decided("one", "approved", "bob"), turn=1)
        (waiting,) = await s.turns.approvals("ann", ["a"], "s", only_open=True, offset=0, limit=9)
        assert (waiting.asked, waiting.decided, waiting.turn) == (asked("two"), None, 1)
        decided = await s.turns.approval(None, "one")
        assert decided and (decided.session, decided.decided) == (key_of(session), decision)

    @case
    async def test_runs_are_listed_by_workflow_type_and_outcome(self, s: Stores) -> None:
        session = await s.append(blank(), started(), RunBegun("w", "pipeline", {}), Ended("failed"))
        await s.append(session, started(), RunBegun("v", "pipeline", {}))
        for wanted, turns in (
            (RunFilter(type="pipeline"), [4, 1]),
            (RunFilter("w"), [1]),
            (RunFilter(outcomes=["", "completed"]), [4]),
            (RunFilter(type="swarm"), []),
        ):
            found, total = await s.turns.runs("ann", wanted, 0, 9)
            assert ([each.number for each in found], total) == (turns, len(turns))

    @case
    async def test_calls_are_charged_and_summed(self, s: Stores) -> None:
        failure = FailedCall("reply", "p", "m", "model_passing", "")
        await s.append(blank(), started(), failure, reply(), reply(cost=None, model="free"))
        await s.usage.add(Charge(THEN + DAY, "bob", "a", "summary", "p", "m", False, Usage(1), 2))
        (total,) = await s.usage.totals(UsageFilter(owner="ann"))
        assert total[5:] == (3, 1, 2, Usage(20, 10, 4, 2), 0.25)
        days = await s.usage.totals(UsageFilter(model="p/m"), ("day", "user"))
        assert [(t.at, t.owner, t.calls) for t in days] == [
            (THEN + DAY, "bob", 1),
            (THEN, "ann", 2),
        ]
        calls = await s.usage.calls(UsageFilter(), 1, 2)
        assert [each.at - THEN for each in calls] == [4, 3]

        await s.usage.disown("ann")
        await s.usage.drop_calls(THEN + DAY)
        assert [each.owner for each in await s.usage.calls(UsageFilter(), 0, 9)] == ["bob"]
        assert await s.usage.totals(UsageFilter(owner="")) == [total]

    @case
    async def test_pages_are_bounded_by_count_and_by_bytes(self, s: Stores) -> None:
        many = await s.append(blank(), started(), *[DONE] * 510)
        large = await s.append(blank(name="large"), *[reply("x" * 1_500_000)] * 4)
        for session in (many, large):
            page = await s.database.read(
                lambda db: read_page(db, session.number, 1, LAST_SEQ, messages=False)  # noqa: B023
            )
            assert 0 < len(page) < session.last_seq
            seqs = [entry.seq async for entry in s.sessions.entries(session)]
            assert seqs == list(range(1, session.last_seq + 1))
        assert await s.sessions.page(SessionFilter("ann"), 0, 1) == ([large], 2)
        assert await s.sessions.page(SessionFilter("ann"), 1, 9) == ([many], 2)

    @case
    async def test_awkward_text_is_kept_and_told_apart(self, s: Stores) -> None:
        for text in AWKWARD:
            new = blank(name=text, backend=text, metadata={"project_id": text, text: text})
            bodies = started(text, text, text), asked(text), reply(text, model=text)
            session = await s.append(new, *bodies)
            assert await s.get(session) == session and await s.bodies(session) == list(bodies)
            assert await s.turns.with_key("ann", text) == TurnRecord(key_of(session), 1)
            approval = await s.turns.approval("ann", text)
            assert approval and approval.agent_id == text
            assert len(await s.usage.totals(UsageFilter(model=f"p/{text}"))) == 1
        for text in AWKWARD:
            # Some releases of SQLite end a text from JSON at its first NUL.
            wanted = SessionFilter("ann", text, text, "" if "\0" in text else text)
            assert [each.id for each in (await s.sessions.page(wanted, 0, 9))[0]] == [text]

    @case
    async def test_users_are_kept_apart(self, s: Stores) -> None:
        await s.append(blank("bob"), started(key="k"), asked("q"), RunBegun("w", "t", {}), reply())
        for user in ("ann", "*", "bob' OR '' = '", "Bob"):
            with acting_for(user):
                assert await s.get(blank(user)) is None and not await s.sessions.last_used(user)
                assert not await s.turns.with_key(user, "k")
                assert not await s.turns.approval(user, "q")
                assert not await s.turns.page(user, 0, only_open=False, offset=0, limit=9)
                assert await s.turns.runs(user, RunFilter(), 0, 9) == ([], 0)
                assert not await s.usage.totals(UsageFilter(owner=user))
                own = await s.talk(user, key="k")
                assert await s.sessions.page(SessionFilter(user), 0, 9) == ([own], 1)
        assert set((await s.sessions.counts_by_owner(9)).values()) == {1}
