"""Task boards and graph memory."""

import asyncio
from contextlib import aclosing
from operator import methodcaller

from treadle.core.errors import Code, TreadleError
from treadle.store.graph.memories import Filter
from treadle.store.graph.records import Draft, Link, Origin, Scope
from treadle.store.removal import Choice
from treadle.store.tasks import records as tasks
from treadle.store.tasks.records import Details, Step, Wanted
from treadle.testing.store_contract.stores import (
    AWKWARD,
    DONE,
    THEN,
    Cases,
    Stores,
    acting_for,
    blank,
    case,
    refused,
    started,
)

_ANN, _BOB = Scope("ann", "a"), Scope("bob", "a")
_DERIVED = ("memories", "memory_texts", "entities", "relations", "unread_messages")


async def _tasks(s: Stores, owner: str = "ann", **wanted: str) -> list[int]:
    page = methodcaller("page", Wanted()._replace(**wanted), 99)  # type: ignore[arg-type]
    return [task.number for task in await s.tasks.read(owner, page)]


async def _recalled(s: Stores, query: str, wanted: Filter, scope: Scope = _ANN) -> set[str]:
    selection = await s.graph.memories.selection(scope, wanted)
    numbers = await selection.by_words(query, 9) if selection else []
    return {each.content for each in await s.graph.memories.numbered(numbers)}


class Knowledge(Cases):
    @case
    async def test_tasks_wait_for_each_other_and_are_found_by_words(self, s: Stores) -> None:
        steps = [Step(Details("Dig a hole")), Step(Details("Plant", notes="in the HOLE"), [0])]
        steps += [Step(Details("Odd", notes=f"<{text}>")) for text in AWKWARD]
        made = await s.tasks.write("ann", lambda editing: editing.add("b", steps))
        assert [task.details for task in made] == [step.details for step in steps]
        assert await _tasks(s, words="hol") == [1, 2] and await _tasks(s, "bob", words="hol") == []
        assert await _tasks(s, words="hole plant") == await _tasks(s, status="blocked") == [2]
        for number, text in enumerate(AWKWARD, 3):
            assert await _tasks(s, words=f"<{text}>", status="open") == [number]
        with refused(Code.FAILED_PRECONDITION):
            await s.tasks.write("ann", lambda editing: editing.link(tasks.Link(1, 2)))
        done = await s.tasks.write("ann", lambda editing: editing.move(1, "done", AWKWARD[0]))
        assert done.reason == AWKWARD[0] and await _tasks(s, status="blocked") == []
        await s.tasks.erase("ann")
        assert await s.count("tasks") == await s.count("task_changes") == 0

    @case
    async def test_one_claim_wins_and_lapses_with_its_session(self, s: Stores) -> None:
        sessions = [await s.talk(name=str(n)) for n in range(4)]
        await s.tasks.write("ann", lambda editing: editing.add("b", [Step(Details("Dig"))]))
        racing = (s.tasks.write("ann", methodcaller("claim", 1, each.number)) for each in sessions)
        outcomes = await asyncio.gather(*racing, return_exceptions=True)
        (claimed,) = (each for each in outcomes if isinstance(each, tasks.Task))
        assert sum(isinstance(each, TreadleError) for each in outcomes) == 3
        async with aclosing(s.tasks.follow("ann", 0)) as changes:
            assert [(await anext(changes))[0].action for _ in range(2)] == ["created", "claimed"]
        await s.removal.hide(claimed.session, Choice())
        assert await _tasks(s, status="open") == [1]

    @case
    async def test_memories_are_found_by_words_type_tags_and_entities(self, s: Stores) -> None:
        memories, boats = s.graph.memories, {"Owns a boat", "Sails boats in Oslo"}
        drafts = (
            Draft("Owns a boat", kind="fact", tags=AWKWARD[4:], entities={"Oslo": "place"}),
            Draft("Sails boats in Oslo", kind="habit", tags=AWKWARD[5:6]),
            Draft("Likes tea", links=(Link("Øystein", "brews", "Tea"),)),
        )
        with acting_for("ann"):
            owns, sails, _ = await memories.add(_ANN, drafts)
            oslo = await s.graph.entities.get(_ANN, "OSLO")
            assert owns.tags == list(AWKWARD[4:]) and sails.entity_ids == [oslo.id]
            assert await _recalled(s, "boat", Filter(tags=AWKWARD[5:6])) == boats
            assert await _recalled(s, "boat", Filter(tags=AWKWARD[4:6])) == {owns.content}
            assert await _recalled(s, "boat", Filter("habit")) == {sails.content}
            assert await _recalled(s, "boat tea", Filter(entities=[oslo.number])) == boats
            page, total = await s.graph.entities.page(_ANN, "", "", 1, 9)
            assert ([each.name for each in page], total) == (["Tea", "Øystein"], 3)
            assert await s.graph.entities.page(_ANN, "place", "SL", 0, 9) == ([oslo], 1)
            assert await s.graph.entities.named_in(_ANN, "Steam in oslo?") == [oslo]
            (brews,) = await s.graph.entities.around(page, "brews", "out")
            assert (brews.source, brews.target, brews.properties) == (page[1], page[0], "")

            await memories.add(_ANN, [Draft("Sold it", supersedes=(owns.id,))])
            assert await _recalled(s, "boat", Filter()) == {sails.content}
        assert await _recalled(s, "boat", Filter(), _BOB) == set()
        with refused(Code.NOT_FOUND):
            await memories.forget(_BOB, sails.id)

    @case
    async def test_what_a_session_told_is_read_once_and_goes_with_it(self, s: Stores) -> None:
        session, unread = await s.append(blank(), started()), s.graph.unread
        await unread.add(_ANN, told := Origin(session.number, 1, THEN), 1)
        assert await unread.waiting(session.number, "a") == []  # until its turn has ended
        session = await s.append(session, DONE, turn=1)
        assert await unread.sessions(2 * THEN, (0, "")) == [(session.number, _ANN)]
        draft = Draft("Lives in Oslo", origin=told, links=(Link("user", "lives_in", "Oslo"),))
        racing = (s.graph.memories.add(_ANN, [draft], [told]) for _ in range(4))
        outcomes = await asyncio.gather(*racing, return_exceptions=True)
        assert sum(isinstance(each, TreadleError) for each in outcomes) == 3
        await s.graph.entities.create(_ANN, "Kept", "", "")
        await unread.add(_ANN, Origin(session.number, 2, THEN), 1)
        assert [await s.count(table) for table in _DERIVED] == [1, 1, 3, 1, 1]

        await s.removal.hide(session.number, Choice())
        assert (await s.graph.memories.stats(_ANN))[:3] == (1, 0, 0)
        await s.removal.bring_back(session.number, Choice())
        assert (await s.graph.memories.stats(_ANN))[:3] == (3, 1, 1)
        await s.sessions.purge(session)
        assert [await s.count(table) for table in _DERIVED] == [0, 0, 1, 0, 0]

    @case
    async def test_a_users_graph_is_exported_and_erased(self, s: Stores) -> None:
        for scope in (_ANN, _BOB):
            await s.graph.profiles.set(scope.owner, AWKWARD[4])
            await s.graph.entities.relate(scope, Link("Ida", "knows", "Ole"), '{"since": 1}')
            await asyncio.gather(*(s.graph.memories.add(scope, [Draft(t)]) for t in ("a", "Ida")))
        await s.graph.memories.add(_BOB, [Draft("Expired", expires_at=1)])
        pages = {table: rows async for table, rows in s.graph.everything("ann")}
        assert [len(rows) for rows in pages.values()] == [2, 2, 1]
        assert pages["relations"][0]["properties"] == '{"since": 1}'
        await s.graph.erase("ann")
        await s.graph.erase_expired()
        assert [await s.count(table) for table in _DERIVED] == [2, 2, 2, 1, 0]
        profiles = [(await s.graph.profiles.get(user)).text for user in ("ann", "bob")]
        assert profiles == ["", AWKWARD[4]]
