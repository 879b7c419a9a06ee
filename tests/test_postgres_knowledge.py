"""Task boards and graph memory on two replicas, without search indexes."""

import asyncio
import signal

import psycopg
import pytest
import pytest_asyncio
from graph_support import PROJECT, Mind, noting
from replica_support import database, everything_in, query, replicas
from support import caller
from tasks_support import User, ids, with_board

from treadle._proto.treadle.v1 import store_pb2
from treadle.testing import Reply, eventually

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
FILES = PROJECT | {"agents/worker.yaml": with_board("worker", default_board_id="b")}
TABLES = """
    task_counters task_boards tasks task_links task_changes task_receipts graphs memories
    memory_sources memory_texts memory_texts_signs entities mentions relations claims
    unread_messages profiles memories_in_sight current_memories entities_in_sight current_relations
""".split()


@pytest.fixture(scope="module")
def url():
    with database() as found:
        yield found


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair(tmp_path_factory, url):
    async with replicas(tmp_path_factory.mktemp("knowledge"), url, FILES) as servers:
        yield servers


def on_both(servers):
    """One user, at each of them."""
    here, there = map(User, servers)
    there.name = here.name
    return here, there


async def fill(server, word):
    """A new user, with a row in every table and `word` in all that is content."""
    user, mind, fields = User(server), Mind(server, server.model), f'{{"{word}": "{word}"}}'
    await user.CreateBoard(board={"id": "b", "name": word, "metadata": {word: word}})
    texts = dict.fromkeys(("description", "objective", "approach", "notes"), word)
    await user.add(word, word, tags=[word], metadata={word: word}, **texts)
    ends = {"from_task_id": "t2", "to_task_id": "t1", "metadata": {word: word}}
    await user.AddDependency(dependency=ends)
    await user.CloseTask(task_id="t1", close_reason=word)
    await user.use("create", title=word)
    await mind.tell(user.name, f"Note: The user lives in {word}", "told")
    await mind.say(user.name, f"Note: {word} again", "later", "patient")
    named = dict.fromkeys(("content", "summary", "memory_type", "source_id"), word)
    await mind.rpc(user.name, "Remember", tags=[word], properties_json=fields, **named)
    await mind.rpc(user.name, "UpdateEntity", name=word, entity_type=word, properties_json=fields)
    link = {"source_name": word, "relation": word, "target_name": f"{word}2"}
    await mind.rpc(user.name, "Relate", properties_json=fields, **link)
    await mind.rpc(user.name, "SetProfile", text=word)
    return user


def counts(server, scope="*"):
    every = ", ".join(f"(SELECT count(*) FROM {name})" for name in TABLES)
    return dict(zip(TABLES, query(server, f"SELECT {every}", scope=scope)[0], strict=True))


async def test_of_claims_on_two_replicas_one_wins_and_both_stream_it(pair):
    here, there = on_both(pair)
    updates = there.StreamTaskUpdates()
    await updates.initial_metadata()
    for number in range(1, 11):
        task = await here.add(f"Job {number}")
        claims = (user.ClaimTask(task_id=task.id, agent_id="worker") for user in (here, there) * 3)
        assert sum(reply.success for reply in await asyncio.gather(*claims)) == 1
        seen = [await updates.read() for _ in range(2)]
        assert [(u.task.id, u.action) for u in seen] == [(task.id, "created"), (task.id, "claimed")]
    updates.cancel()
    made = await asyncio.gather(*(user.add("More") for user in (here, there) * 5))
    assert sorted(ids(made)) == [f"t{number}" for number in range(11, 21)]
    assert ids((await there.ListTasks(query="JOB 1")).tasks) == ["t1", "t10"]


async def test_the_database_holds_no_word_of_the_content(pair):
    user = await fill(pair[0], "xylophone")
    assert all(counts(pair[0], f"={user.name}").values())
    assert "xylo" not in everything_in(pair[0]).lower()

    mind = Mind(pair[1], pair[1].model)
    assert "lives in xylophone" in await mind.say(user.name, "Where do I live?")
    found = await mind.rpc(user.name, "Recall", query="xylophones", tags=["xylophone"])
    assert [each.memory.content for each in found.memories] == ["xylophone"]
    assert ids((await user.ListTasks(query="xylo")).tasks) == ["t1", "t2", "t3"]


async def test_each_table_and_view_shows_a_user_only_their_own_rows(pair):
    server = pair[0]
    ann, bob = await fill(server, "oboe"), await fill(server, "tuba")
    own = counts(server, f"={ann.name}")
    assert all(own.values()) and counts(server, f"={bob.name}") == own
    assert all(count >= 2 * own[name] for name, count in counts(server).items())
    assert not any(counts(server, "=eve").values()) and not any(counts(server, "").values())
    assert query(server, "DELETE FROM mentions RETURNING 1", scope="=eve") == []
    for theft in (
        f"UPDATE tasks SET owner = '{bob.name}', number = number + 9",
        "INSERT INTO mentions SELECT memory + (1::bigint << 32) * 2, entity FROM mentions",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            query(server, theft, scope=f"={ann.name}")

    await pair[1].client.store.EraseUser(store_pb2.EraseUserRequest(user=ann.name))
    assert not any(counts(server, f"={ann.name}").values())
    assert counts(server, f"={bob.name}") == own


async def test_what_one_replica_purges_the_other_recalls_no_more(pair):
    mind, store = Mind(pair[0], pair[0].model), pair[1].client.store
    await mind.tell("oz", "Note: The user lives in Kiel", "gone")
    assert "Kiel" in await mind.tell("oz", "Where do I live?", "one")
    request = store_pb2.RemoveSessionRequest(session_id="gone", purge=True)
    await store.RemoveSession(request, metadata=caller("oz"))
    assert await mind.tell("oz", "Where do I live?", "two") == ""
    assert [name for name, rows in counts(pair[0], "=oz").items() if rows] == ["graphs"]


async def test_a_message_is_extracted_once_whichever_replica_answers_the_next(pair):
    mind, hold = Mind(pair[0], pair[0].model), asyncio.Event()
    mind.extractor = lambda material: Reply(noting(material), hold=hold)
    await mind.say("ida", "Note: The user lives in Oslo", "s")
    await eventually(lambda: mind.materials)
    mind.server = pair[1]
    await mind.say("ida", "Note: The user works in Lund", "s")
    mind.extractor = noting
    await mind.tell("ole", "Note: The user lives in Bern")  # by now it would have begun on Ida's
    hold.set()

    await eventually(lambda: not mind.unread("ida"))
    read = [[m["text"][-4:] for m in e["messages"] if m["from"] == "user"] for e in mind.materials]
    assert read == [["Oslo"], ["Bern"], ["Lund"]] and len(await mind.facts("ida")) == 2


@pytest.mark.timeout(240)
async def test_what_a_dead_replica_left_unread_is_taken_up_but_not_a_live_ones(tmp_path, url):
    async with replicas(tmp_path, url, FILES) as (dying, living):
        mind = Mind(living, living.model)
        await mind.say("bob", "Note: The user lives in Lund", "b", "patient")
        mind.server = dying
        mind.extractor = lambda material: Reply(noting(material), hold=asyncio.Event())
        await mind.say("ann", "Note: The user lives in Oslo", "a")
        await eventually(lambda: mind.materials)
        mind.server, mind.extractor = living, noting

        await dying.stop(signal.SIGKILL)

        while mind.unread("ann"):  # until the next sweep, which is too long to poll quickly
            await asyncio.sleep(0.5)
        assert await mind.facts("ann") == ["The user lives in Oslo"]
        assert mind.unread("bob") == [(0,)] and len(mind.materials) == 2
