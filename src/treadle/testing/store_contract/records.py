"""Agents, keys, the audit log and schedules."""

import asyncio

import pytest
from msgspec.structs import replace

from treadle.core.agents import AgentRecord, AgentsChanged, CheckResult, RevisionEvent
from treadle.core.errors import Code
from treadle.core.identity import ApiKey, AuditEvent, alias_of
from treadle.core.schedules import Firing, Schedule, Terms
from treadle.testing.store_contract.stores import AWKWARD, THEN, Cases, Stores, case, refused

_TERMS = Terms("* * * * *", "UTC", True, (), {}, False, 60, "new", "skip", 0)


def _schedule(name: str, owner: str = "ann", next_at: int | None = None) -> Schedule:
    return Schedule(name, "nonce", owner, "workflow", "a", _TERMS, (), next_at=next_at)


class Records(Cases):
    @case
    async def test_an_agent_changes_only_from_the_state_that_was_seen(self, s: Stores) -> None:
        note, blobs = "".join(AWKWARD), {"r1": bytes(range(256)), "r2": b""}
        first = AgentRecord("id", "a", THEN, THEN + 0.1, revision="r1", note=note)
        second = replace(first, updated_at=THEN + 0.2, revision="r2", stopped=True)
        events = [RevisionEvent("id", each, "live", THEN, "ann", note) for each in blobs]
        await s.agents.save_agents([first], blobs, events[:1], {"id": 0})
        for stale in (0, THEN):
            with pytest.raises(AgentsChanged):
                await s.agents.save_agents([second], {"r3": b"x"}, events, {"id": stale})
        assert await s.agents.agents() == [first]
        await s.agents.save_agents([second], blobs, events[1:], {"id": first.updated_at})
        assert await s.agents.agents() == [second] and await s.agents.events("id") == events
        assert {digest: await s.agents.blob(digest) for digest in blobs} == blobs
        with refused(Code.NOT_FOUND):
            await s.agents.blob("r3")

        verdict = CheckResult("case", True, 1, 1, (), note, 0.5, 1.5)
        for each in (verdict, replace(verdict, passed=False)):
            await s.agents.save_verdict("r1", "grounds", 0, each)
        assert await s.agents.verdicts("r1", "grounds") == {0: verdict}

    @case
    async def test_every_change_of_a_key_can_be_followed(self, s: Stores) -> None:
        keys = [
            ApiKey(f"k{n}", "hash", user, "caller", text, (text,), 0, THEN + n, None, None)
            for n, (user, text) in enumerate(zip(("ann", "bob", "ann"), AWKWARD, strict=False))
        ]
        await asyncio.gather(*map(s.keys.add, keys))
        seen, change = await s.keys.changed_since(0)
        assert set(seen) == set(keys) and await s.keys.page("ann", 0, 9) == [keys[2], keys[0]]
        revoked = replace(keys[0], revoked_at=THEN)
        assert await s.keys.revoke("k0", THEN) == revoked == await s.keys.revoke("k0", THEN + 1)
        assert (await s.keys.changed_since(change))[0] == [revoked]
        assert [await s.schedules.is_key_active(key.id, THEN) for key in keys[:2]] == [False, True]
        assert await s.keys.revoke("missing", THEN) is None

    @case
    async def test_the_audit_log_is_paged_disowned_and_dropped(self, s: Stores) -> None:
        events = []
        for at, user in enumerate(("ann", "bob", "ann")):
            event = AuditEvent(0, at, user, "", "", "EraseUser", "user=ann", "ok", AWKWARD[at])
            events.append(replace(event, number=await s.audit.add(event)))
        await s.audit.settle(denied := replace(events[1], outcome="permission_denied"))
        assert await s.audit.page("", 0, 9, only_refused=True) == [denied]
        assert await s.audit.page("ann", events[2].number, 9, only_refused=False) == events[:1]

        await s.audit.disown("ann")
        await s.audit.drop_events(1)
        left, alias = await s.audit.page("", 0, 9, only_refused=False), alias_of("ann")
        assert [each.user for each in left] == [alias, "bob"]
        assert {each.target for each in left} == {f"user={alias}"}

    @case
    async def test_schedules_are_limited_ordered_and_due(self, s: Stores) -> None:
        for name in AWKWARD:
            assert await s.schedules.add(_schedule(name), len(AWKWARD))
        assert await s.schedules.add(_schedule("more"), len(AWKWARD)) is None
        assert [each.id async for each in s.schedules.each("ann")] == sorted(AWKWARD)
        assert await s.schedules.next_at() is None
        for name, at in (("later", 20), ("sooner", 10), ("far", 2**33)):
            await s.schedules.add(_schedule(name, "bob", at), 9)
        assert await s.schedules.due(20.5) == ["sooner", "later"]
        assert await s.schedules.next_at() == 10

    @case
    async def test_a_cause_fires_once(self, s: Stores) -> None:
        await s.schedules.add(_schedule("daily"), 9)
        slot = Firing("slot", "10", 10)
        racing = (s.schedules.fire("daily", lambda old, _: (old, [slot]), 9) for _ in range(6))
        assert [each for fired in await asyncio.gather(*racing) for each in fired] == [slot]
        assert await s.schedules.open_firings() == [("daily", slot)]
        await s.schedules.record("daily", ended := replace(slot, status="success"))
        await s.schedules.record("daily", replace(slot, status="failed"))
        assert await s.schedules.history("daily", 9) == [ended]
        assert (schedule := await s.schedules.get("daily")) and schedule.counts == {"success": 1}
        await s.schedules.change("daily", lambda _: None)
        assert await s.schedules.firing("daily", slot.cause) is None
