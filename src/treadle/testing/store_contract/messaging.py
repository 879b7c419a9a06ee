"""Letters, topics and shared values."""

import asyncio

from treadle.core.entries import Parent
from treadle.core.errors import Code, TreadleError
from treadle.spec.messaging import SharedMemorySpec
from treadle.store.messaging.letters import Exchange, Letter
from treadle.store.messaging.shared import Space, Write, run_number
from treadle.store.messaging.topics import Published
from treadle.testing.store_contract.stores import AWKWARD, THEN, Cases, Stores, case, refused

_LIMITS = SharedMemorySpec()


class Messaging(Cases):
    @case
    async def test_a_letter_is_posted_once_and_settled_with_its_answer(self, s: Stores) -> None:
        home = await s.talk()
        exchange = Exchange("ann", "a", home.number, 1, Parent("s", 1, "", home.number, 1, 1))
        one, two, more = (Letter(t, exchange, "", "message", "a", "b", t) for t in AWKWARD[:3])
        answer = Letter("answer", exchange, one.key, "answer", "b", "a", "Done")
        for _ in range(2):
            assert await s.letters.post([one, two], 2) == [one, two]
        assert await s.letters.post([more], 2) is None
        assert [await s.letters.settle(one, answer) for _ in range(2)] == [True, False]
        assert await s.letters.post([one, two], 2) == [two] and await s.letters.has_caused_any(one)
        assert [letter for _, letter in await s.letters.unsettled(0)] == [two, answer]
        assert [await s.letters.get(user, two.key) for user in ("ann", "bob")] == [two, None]

        await s.sessions.purge(home)
        assert await s.count("letters") == 0
        with refused(Code.ABORTED):
            await s.letters.post([more], 9)

    @case
    async def test_a_users_topics_have_one_order_without_gaps(self, s: Stores) -> None:
        messages = [Published(text, text, "a", THEN, text.encode()) for text in AWKWARD]
        await asyncio.gather(*(s.topics.add("ann", each, 99) for each in messages * 2))
        lost, found = await s.topics.after("ann", 0)
        assert lost == 0 and [seq for seq, _ in found] == list(range(1, len(messages) + 1))
        assert sorted(each.id for _, each in found) == sorted(AWKWARD)
        assert [topic.name for topic in await s.topics.topics("ann")] == sorted(AWKWARD)
        assert await s.topics.after("bob", 0) == (0, [])

        await s.topics.add("ann", last := Published("last", "t", "a", THEN + 9, b""), 1)
        assert await s.topics.after("ann", 1) == (len(found) - 1, [(len(found) + 1, last)])
        await s.topics.forget(THEN + 1)
        assert [topic.name for topic in await s.topics.topics("ann")] == ["t"]
        await s.topics.erase("ann")
        assert await s.topics.last_seq("ann") == await s.count("topic_messages") == 0

    @case
    async def test_a_shared_value_changes_by_its_version(self, s: Stores) -> None:
        space = Space("ann", 0, "global")
        racing = (s.shared.put(space, Write("k", b"", "a", {}, 0), _LIMITS) for _ in range(6))
        outcomes = await asyncio.gather(*racing, return_exceptions=True)
        codes = [each.code for each in outcomes if isinstance(each, TreadleError)]
        assert outcomes.count(1) == 1 and codes == [Code.ABORTED] * 5
        with refused(Code.ABORTED):
            await s.shared.delete(space, "k", 2)
        assert await s.shared.delete(space, "k", 1) == 1

        for text in AWKWARD:
            await s.shared.put(space, Write(text, text.encode(), text, {text: text}), _LIMITS)
        written = [(v.key, v.value, v.metadata) for v in await s.shared.written_after(space, 0)]
        assert written == [(text, text.encode(), {text: text}) for text in AWKWARD]
        assert await s.shared.keys(space) == sorted(AWKWARD)
        assert await s.shared.of_user("bob", 0) == []
        with refused(Code.RESOURCE_EXHAUSTED):
            await s.shared.put(space, Write("k", b"", "a", {}), SharedMemorySpec(key_count=2))

    @case
    async def test_a_runs_values_are_written_once_and_go_with_it(self, s: Stores) -> None:
        session = await s.talk()
        space = Space("ann", run_number(session.number, 1), "workflow")
        write = Write("k", b"v", "a", {}, receipt=(session.number, "call"))
        assert [await s.shared.put(space, write, _LIMITS) for _ in range(2)] == [1, 1]
        ((place, _),) = await s.shared.of_user("ann", 0)
        assert place == {"namespace": "workflow", "session": "s", "turn": "1"}
        await s.sessions.purge(session)
        assert await s.count("shared_values") == await s.count("shared_receipts") == 0
        with refused(Code.NOT_FOUND):
            await s.shared.put(space, write, _LIMITS)
