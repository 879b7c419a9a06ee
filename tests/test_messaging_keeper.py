"""What other parts of the server use, and moments that no caller can choose."""

import asyncio
import time

import pytest
from messaging_support import team
from workflow_support import Cast, members

from treadle.app import running
from treadle.core.entries import Parent, Question
from treadle.core.errors import TreadleError
from treadle.core.tasks import cancel_and_wait
from treadle.spec.settings import load_settings
from treadle.store.messaging.letters import Exchange, Letter
from treadle.store.messaging.topics import Published
from treadle.teams.messaging.bus import Subscription
from treadle.teams.messaging.keeper import MessagingKeeper
from treadle.testing import call, eventually

FILES = members("boss", "ann") | team("crew", "boss", "ann")


@pytest.fixture
async def keeper(tmp_path, model):
    for path, text in (FILES | {"treadle.yaml": "communication: {keep_messages: 2}"}).items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    environ = {"OPENAI_BASE_URL": model.url, "TREADLE_LLM_PROVIDER": "openai"}
    settings = load_settings(tmp_path, environ=environ | {"TREADLE_DB_KEY": "ab" * 32})
    async with running(settings) as engine:
        yield engine.knowledge.keeper(MessagingKeeper)


async def talk(keeper):
    turn = await keeper.engine.runtime.submit("ada", "s", "crew", Question("go"), watched=False)
    await turn.wait()
    return turn, await keeper.engine.sessions.get(turn.session)


async def test_listeners_hear_what_is_stored_and_a_reader_what_it_lost(keeper):
    heard, bus = [], keeper.bus

    async def listen(event):
        seq = await bus.store.seq_of(event.owner, event.text)
        heard.append((event.owner, event.topic, event.text, seq))

    def read_after(seq):
        return anext(bus.follow("ada", Subscription("me", "*", lambda _: True, seq)))

    keeper.listeners.append(listen)
    for name, ttl in (("a", 0), ("b", 1), ("c", 0)):
        message = Published(name, "t", "me", time.time() - 60, name.encode(), ttl_seconds=ttl)
        await bus.publish("ada", message)
    assert heard == [("ada", "t", "a", 1), ("ada", "t", "b", 2), ("ada", "t", "c", 3)]
    assert (await read_after(1)).id == "c"
    with pytest.raises(TreadleError, match="1 messages are no longer kept"):
        await read_after(0)
    await bus.store.forget(time.time())
    assert not await bus.store.topics("ada")
    with pytest.raises(TreadleError, match="no longer kept"):
        await read_after(2)


async def test_a_runs_memory_is_filled_and_cleared(keeper, model):
    cast, (turn, home) = Cast(model), await talk(keeper)
    read = call("shared_memory_read", {"key": "k", "namespace": "workflow"})
    cast.will("boss", read, "Seen.", read, "Seen.")
    await keeper.put_for_run("ada", home.number, turn.number, "k", b"given")
    await keeper.clear_run("bob", home.number, turn.number)
    await talk(keeper)
    await keeper.clear_run("ada", home.number, turn.number)
    await talk(keeper)
    assert "given" in cast.prompts("boss")[2] and '"found":false' in cast.prompts("boss")[4]


async def test_a_message_that_a_crash_left_undelivered_arrives_once(keeper, model):
    cast, (turn, home) = Cast(model), await talk(keeper)
    parent = Parent("s", 0, "message", home.number, turn.number, 1)
    exchange = Exchange("ada", "crew", home.number, turn.number, parent)
    letters = [Letter("key", exchange, "", "message", "crew", "crew:ann", "Hello")]
    await keeper.post.store.post(letters, 1)

    async def is_settled():
        return len(cast.order) > 2 and not await keeper.post.store.unsettled(0)

    serving = asyncio.create_task(keeper.serve())
    for _ in range(2):  # its sender is run again: beside the recovery, and after it
        assert await keeper.post.send(letters, 1) == {}
        await eventually(is_settled)
    await cancel_and_wait([serving])
    assert cast.order == ["boss", "ann", "boss"]
