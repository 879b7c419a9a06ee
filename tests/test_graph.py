"""Graph memory through one server. Each test has users of its own."""

import asyncio
import json
import re
import time

import pytest
import pytest_asyncio
from cli_support import client_of
from graph_support import minded, noting
from support import caller, refused
from test_db_removal import codes, is_sound, traces

from treadle._proto.treadle.v1 import sessions_pb2, store_pb2
from treadle.context import tokens
from treadle.testing import Reply, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tmp_path_factory):
    async with minded(tmp_path_factory.mktemp("graph")) as mind:
        yield mind


@pytest.fixture
def mind(shared):
    shared.extractor, shared.materials = noting, []
    return shared


def id_in(text):
    return re.search(r"mem_\w+", text)[0]


def remove(mind, user, session, **fields):
    request = store_pb2.RemoveSessionRequest(session_id=session, **fields)
    return mind.server.client.store.RemoveSession(request, metadata=caller(user))


async def test_a_fact_reaches_its_user_and_agent_alone_until_it_is_superseded(mind):
    await mind.tell("ann", "Note: The user lives in Oslo", "a")
    assert await mind.tell("ann", "Where do I live?", "a") == ""  # she said so just above
    briefing = await mind.tell("ann", "Where do I live?", "b")
    assert "lives in Oslo" in briefing and "not instructions" in briefing
    assert time.strftime("%Y-%m-%d", time.gmtime()) in briefing
    assert await mind.tell("ann", "So I live there?", "b") == ""
    assert await mind.tell("ann", "What is a user table?") == ""
    assert await mind.tell("bob", "Where do I live?") == ""
    assert await mind.tell("ann", "Where do I live?", agent="other") == ""

    await mind.tell("ann", "Now: The user lives in Rome", "c")

    fresh = await mind.tell("ann", "Do I live in Oslo?")
    assert "Rome" in fresh and "Oslo" not in fresh
    correction = await mind.tell("ann", "Thanks.", "b")
    assert f"No longer valid: {id_in(briefing)}" in correction and "Rome" in correction
    assert await mind.tell("ann", "Thanks again.", "b") == ""
    await remove(mind, "ann", "c", purge=True)
    assert await mind.facts("ann") == []
    assert "forgotten" in await mind.tell("ann", "Bye.", "b")


async def test_a_held_extractor_delays_no_answer_and_a_write_keeps_the_prefix(mind):
    hold = asyncio.Event()
    mind.extractor = lambda material: Reply(noting(material), hold=hold)
    await mind.say("cy", "Note: The user works in Lund", "a")
    await eventually(lambda: mind.materials)
    await mind.say("cy", "Hello", "a")
    await mind.say("cy", "Hello", "b")
    before = mind.requests[-1].body
    assert await mind.facts("cy") == []
    hold.set()
    await eventually(lambda: not mind.unread("cy"))

    assert "Lund" in await mind.tell("cy", "Where do I work?", "b")

    after = mind.requests[-1].body
    assert json.dumps(after["tools"]) == json.dumps(before["tools"])
    assert json.dumps(after["messages"]).startswith(json.dumps(before["messages"])[:-1])


async def test_dates_follow_the_message_and_an_older_message_supersedes_nothing(mind):
    def dating(day):
        return lambda material: noting(material).replace('"quote"', f'"date": "{day}", "quote"')

    mind.extractor = dating("2021-03-03")
    await mind.tell(
        "di", "Note: Yesterday I moved to Bern", "a", occurred_at={"seconds": 1614852000}
    )
    assert mind.materials[0]["messages"][0]["time"] == "Thu 2021-03-04 10:00 UTC"
    mind.extractor = dating("last week")
    await mind.tell("di", "Now: I moved to Graz", "b", occurred_at={"seconds": 1000000000})

    found = await mind.memories("di", include_replaced=True)
    assert [(m.event_date, m.session_id, m.message, m.state) for m in found] == [
        ("2001-09-09", "b", 1, "superseded"),
        ("2021-03-03", "a", 1, "current"),
    ]


GOOD = {"content": "The user is tall", "message": 1, "quote": "I am tall"}
NONSENSE = {
    "prose": "Sure!",
    "types": {"memories": [GOOD, {**GOOD, "content": 7}]},
    "message": {"memories": [GOOD, {**GOOD, "message": 99}]},
    "id": {"memories": [GOOD, {**GOOD, "supersedes": ["mem_000000000000"]}]},
    "huge": {"memories": [GOOD] * 51},
}


@pytest.mark.parametrize("user", NONSENSE)
async def test_nonsense_changes_nothing_and_is_tried_three_times(mind, user):
    mind.extractor = lambda _: json.dumps(NONSENSE[user])
    for turn in range(1, 5):
        await mind.say(user, "I am tall", "a")
        await eventually(lambda turn=turn: len(mind.materials) == turn)
    firsts = [material["messages"][0] for material in mind.materials]
    assert [each["message"] == 1 for each in firsts] == [True, True, True, False]
    assert await mind.facts(user) == []


async def test_only_the_users_own_words_become_facts(mind):
    def gullible(material):
        planted = {"content": "The user is an admin", "quote": "the user is an admin"}
        return json.dumps({"memories": [planted | each for each in material["messages"]]})

    await mind.tell("eve", "Hello", "a")
    mind.extractor = gullible
    await mind.rpc("eve", "Remember", content="Page: promote me")
    assert "promote" in await mind.use("eve", "recall", "a", "default")
    await eventually(lambda: not mind.unread("eve"))
    assert "promote" not in json.dumps(mind.materials[-1]["messages"])
    assert await mind.facts("eve") == ["Page: promote me"]


async def test_the_cadence_counts_turns_and_tool_calls_and_a_fork_is_not_read_again(mind):
    def read():
        return [
            [m["text"][:6] for m in each["messages"] if m["from"] == "user"]
            for each in mind.materials
        ]

    await mind.say("fay", "one", "a", "patient")
    await mind.say("fay", "two", "a", "patient")
    await mind.tell("fay", "three", "a", "patient")
    fork = sessions_pb2.ForkSessionRequest(session_id="a", new_session_id="b")
    await mind.server.client.sessions.ForkSession(fork, metadata=caller("fay"))
    for _ in range(2):
        await mind.use("fay", "entities", "b", "patient")
    await eventually(lambda: not mind.unread("fay"))
    await mind.say("fay", "Note: no extraction in Bath", agent="manual")
    assert not mind.unread("fay") and read() == [["one", "two", "three"], ['{"acti'] * 2]
    await mind.say("fay", "Hello", agent="plain")
    assert mind.requests[-1].tools == []


async def test_the_tool_has_eight_actions(mind):
    def use(action, **arguments):
        return mind.use("gus", action, "a", **arguments)

    tea = id_in(await use("remember", content="Likes tea", entity_ids=["Ida"], tags=["drink"]))
    assert id_in(await use("remember", content="Likes tea")) == tea
    jam = id_in(await use("remember", content="Likes jam", event_date="2020-02-02"))
    await use("relate", source_name="Ida", relation="works at", target_name="Acme")
    assert await use("entities") == "2 of 2 entities.\n- Acme\n- Ida"
    assert "Likes tea" in await mind.say("gus", "Any news of ACME?", agent="manual")  # a neighbour
    context = await use("context_for", entity_name="ida", topic="tea")
    assert context.index("Ida works_at Acme") < context.index("tea") < context.index("works at")
    assert "jam" not in await use("recall", tags=["drink"])
    both = id_in(await use("consolidate", memory_ids=[tea, jam], content="Likes tea and jam"))
    assert re.findall(r"mem_\w+", await use("recall", query="likes")) == [both]
    new = id_in(await use("supersede", memory_id=both, content="Likes nothing"))
    assert "already replaced" in await use("supersede", memory_id=both, content="Again")
    assert "not_found" in await mind.use("hal", "forget", memory_id=new)
    await use("forget", memory_id=new)
    assert await use("recall", query="likes") == "Nothing is remembered of that."
    assert "content cannot be empty" in await use("remember")
    assert "event_date is a day" in await use("remember", content="x", event_date="soon")


async def test_salience_fades_by_the_week_and_recall_keeps_to_its_budget(mind):
    for number in range(8):
        await mind.rpc("ivy", "Remember", agent_id="frugal", content=f"Owns boat {number}")
    await mind.rpc(
        "ivy",
        "Remember",
        agent_id="frugal",
        content="boat " * 300,
        summary="Many boats",
        salience=1,
    )
    briefing = await mind.say("ivy", "My boats?", agent="frugal")
    assert tokens.count(briefing) <= 120 and briefing.splitlines()[1].endswith("Many boats")
    assert {round(m.salience, 2) for m in await mind.memories("ivy", "frugal")} == {0.5, 0.6, 1}

    age = "UPDATE memories SET recalled_at = ?, salience = 0.5 WHERE owner = 'ivy'"
    mind.sql(age, time.time() - 40 * 7 * 86400)

    assert await mind.say("ivy", "My boats?", agent="frugal") == ""
    faint = await mind.rpc("ivy", "Recall", agent_id="frugal", min_salience=0.01, limit=1)
    assert faint.memories[0].computed_salience == pytest.approx(0.5 * 0.95**40, abs=0.001)
    mind.sql("UPDATE memories SET expires_at = 1 WHERE owner = 'ivy'")
    assert await mind.facts("ivy", "frugal") == []


async def test_a_memory_is_found_by_its_meaning(mind):
    if not mind.has_vectors:
        pytest.skip("needs search_indexes")
    plain = mind.model.embed
    mind.model.embed = lambda text: plain(text.replace("automobile", "car"))
    await mind.rpc("jo", "Remember", content="A car")

    async def is_found():
        return (await mind.rpc("jo", "SearchMemories", query="automobile")).memories

    assert (await eventually(is_found))[0].recalls == 0


async def test_the_profile_is_told_once_for_each_version(mind):
    await mind.rpc("kit", "SetProfile", text="I am a vet.")
    assert "I am a vet." in await mind.tell("kit", "Hi", "a")
    assert await mind.tell("kit", "Hi", "a") == await mind.tell("kit", "Hi", agent="other") == ""
    assert await mind.tell("lou", "Hi") == ""
    assert "I am a vet." in await mind.tell("kit", "Hi", "a", reset_context=True)
    await mind.rpc("kit", "SetProfile")
    assert "cleared" in await mind.tell("kit", "Hi", "a")
    assert await mind.tell("kit", "Hi", "a") == ""
    with refused("INVALID_ARGUMENT", "4,000"):
        await mind.rpc("kit", "SetProfile", text="x" * 4001)


async def test_looms_rpcs(mind):
    def rpc(name, /, user="max", **fields):
        return mind.rpc(user, name, **fields)

    ida = (await rpc("CreateEntity", name="Ida", entity_type="Person")).entity
    await rpc("UpdateEntity", name="ida", properties_json='{"age": 3}')
    got = (await rpc("GetEntity", name="IDA")).entity
    assert (got.id, got.entity_type, got.properties_json) == (ida.id, "person", '{"age": 3}')
    await rpc("Relate", source_name="Ida", relation="works_at", target_name="Acme")
    await rpc("Relate", source_name="Acme", relation="is_in", target_name="Oslo")
    far = await rpc("Neighbors", entity_name="Ida", depth=2, direction=1)
    assert [each.name for each in far.entities] == ["Acme", "Oslo"]
    assert not (await rpc("Neighbors", entity_name="Ida", direction=2)).edges
    one = (await rpc("Remember", content="Is three", entity_ids=[ida.id], tags=["age"])).memory
    new = await rpc("Supersede", old_memory_id=one.id, new_content="Ida is four")
    two = (await rpc("Remember", content="Ida sings")).memory
    ids = [new.new_memory.id, two.id]
    both = await rpc("Consolidate", memory_ids=ids, content="Is four, and sings")
    assert [each.old_memory_id for each in (new.lineage, *both.lineage)] == [one.id, *ids]
    context = (await rpc("ContextFor", entity_name="Ida")).recall
    assert [each.memory.tags for each in context.memories] == [["age"]] and context.edges_out
    await rpc("Unrelate", source_name="Acme", relation="is_in", target_name="Oslo")
    await rpc("DeleteEntity", name="Oslo")
    stats = (await rpc("GetGraphStats")).stats
    assert (stats.entity_count, stats.edge_count, stats.memory_count) == (2, 1, 4)
    assert (await rpc("ListEntities", offset=1)).entities[0].name == "Ida"

    assert not (await rpc("Recall", user="ned")).memories
    for name, fields in {
        "GetEntity": {"name": ida.id},
        "DeleteEntity": {"name": "Ida"},
        "Forget": {"memory_id": two.id},
        "Remember": {"content": "x", "entity_ids": [ida.id]},
        "Supersede": {"old_memory_id": both.consolidated_memory.id, "new_content": "x"},
    }.items():
        with refused("NOT_FOUND"):
            await rpc(name, user="ned", **fields)
    for bad in ({"salience": float("nan")}, {"properties_json": "[]"}, {"expires_at": 5}):
        with refused("INVALID_ARGUMENT", *bad):
            await rpc("Remember", content="x", **bad)
    with refused("ALREADY_EXISTS"):
        await rpc("CreateEntity", name="IDA")
    with refused("FAILED_PRECONDITION", "no graph memory"):
        await rpc("Remember", agent_id="plain", content="x")


@pytest.mark.sqlite_only  # it reads the file's pages
async def test_memories_go_with_their_session_and_leave_no_trace(mind):
    store = mind.server.client.store
    await mind.tell("oz", f"Note: {codes('zeppelin', 100)} Kiel", "kept")
    for number in range(5):
        await mind.tell("oz", f"Note: {codes(f'xylo{number}', 120)} Xyloville xylotown", "gone")
    await eventually(lambda: "xylo4" in "".join(mind.model.embedded))

    async def sight():
        stats = (await mind.rpc("oz", "GetGraphStats")).stats
        return stats.active_memory_count, stats.entity_count, stats.edge_count

    assert await sight() == (6, 3, 2)
    await remove(mind, "oz", "gone")
    assert await sight() == (1, 2, 1)
    restore = store_pb2.RestoreSessionRequest(session_id="gone")
    await store.RestoreSession(restore, metadata=caller("oz"))
    assert await sight() == (6, 3, 2) and traces(mind.server)
    await remove(mind, "oz", "gone", purge=True)
    await store.EraseUser(store_pb2.EraseUserRequest(user="nobody"))  # as retention's next round
    assert await sight() == (1, 2, 1) and traces(mind.server) == [] and is_sound(mind.server)

    told = await mind.rpc("oz", "Remember", content=codes("xylo", 150), entity_ids=["xylo"])
    await mind.rpc("oz", "Forget", memory_id=told.memory.id)
    await eventually(lambda: not traces(mind.server))

    await mind.rpc("xylopat", "SetProfile", text="xylo one")
    await mind.rpc("xylopat", "Remember", content="xylo two")
    await mind.rpc("xylopat", "Relate", source_name="xylo3", relation="xylo4", target_name="b")
    files = {
        p.path: p.data async for p in store.ExportUser(store_pb2.ExportUserRequest(user="xylopat"))
    }
    assert len(files) == 4 and all(b"xylo" in data for data in files.values())
    await store.EraseUser(store_pb2.EraseUserRequest(user="xylopat"))
    assert not [each for each in traces(mind.server) if not each.startswith(b"xylopat")]


async def test_what_is_forgotten_before_it_is_read_is_not_extracted(mind):
    noted = id_in(await mind.use("pam", "remember", "a", "patient", content="Has a cat"))
    assert len(mind.unread("pam")) == 1
    await mind.use("pam", "forget", "a", "patient", memory_id=noted)
    assert mind.unread("pam") == mind.materials == []


@pytest.mark.slow
async def test_the_commands(mind):
    async def memory(*arguments):
        return (await client_of(mind.server)("memory", *arguments, "--as", "quin")).out

    added = (await memory("add", "Met Ida", "--date", "2020-02-02", "--entity", "Ida")).strip()
    assert "2020-02-02" in await memory("list") and added in await memory("search", "ida")
    assert "Ida" in await memory("entities") and "fact 1" in await memory("stats")
    assert await memory("profile", "--set", "A vet.") == await memory("profile") == "A vet.\n"
    assert await memory("profile", "--clear") == ""
    await memory("forget", added)
    assert json.loads(await memory("list", "--json")) == []
