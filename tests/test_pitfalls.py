"""Ways in which agent servers are known to go wrong, where no test of a topic has a place for them."""

import asyncio
import gc
import json
import os
import sys
import time
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
from mcp_support import server_file
from sharing_support import module_fixture, shares_server
from shop_support import NAMES, TOOLS, open_shop
from support import agent_file, history, one_agent, refused, stream, weave, with_tools
from turn_support import asked, cancel, events_of, read_until, start, watch
from wire_support import Vendor

from treadle._proto.loom.v1 import agent_pb2, session_pb2, weave_pb2
from treadle._proto.treadle.v1 import deployments_pb2
from treadle.api.listeners import listening
from treadle.app import running
from treadle.core.entries import Question
from treadle.core.model import ToolSchema
from treadle.spec.settings import load_settings
from treadle.store.sqlite import SqliteDatabase
from treadle.testing import Failure, Reply, call, eventually


@module_fixture
async def shop(tmp_path_factory):
    async with open_shop(tmp_path_factory.mktemp("pitfalls")) as server:
        yield server


@shares_server
async def test_a_stream_that_is_closed_during_a_tool_goes_on_from_its_cursor(shop):
    turn = await start(shop, "pay:slow-closed")
    watching = watch(shop, turn.id)
    seen = await read_until(watching, "tool_started")
    watching.cancel()
    shop.finish_slow_jobs()

    rest = await events_of(shop, turn.id, seen[-1].cursor)
    assert rest[0].tool_ended.text == rest[-1].ended.answer == "pay did slow-closed"
    assert shop.effects["pay:slow-closed"] == 1


@shares_server
@pytest.mark.parametrize("arguments", ["", "  ", "null"])
async def test_blank_arguments_are_an_empty_object_which_is_then_checked(shop, arguments):
    before = shop.effects
    shop.model.will(call("pay", arguments), "Sorry.")
    await weave(shop, "Go")

    assert "job: Field required" in shop.model.requests[-1].texts[-1] and shop.effects == before


@shares_server
@pytest.mark.parametrize("reason", ["tool_calls", "length"])
async def test_cut_off_arguments_are_never_completed_and_the_tries_end(shop, reason, monkeypatch):
    cut = Reply(calls=[call("pay", '{"job":"hel')], finish_reason=reason)
    monkeypatch.setattr(shop.model, "otherwise", lambda asked: cut if asked.tools else "I gave up.")

    assert (await weave(shop, f"Cut by {reason}", max_rounds=3)).text == "I gave up."
    _, *retries = shop.requests_about(f"Cut by {reason}")
    assert len(retries) == 3 and "truncated" in retries[0].texts[2]
    assert not shop.effects["pay:hel"]


@shares_server
async def test_a_turn_with_nothing_to_fold_says_that_it_does_not_fit(shop, monkeypatch):
    overflow = Failure(400, "This model's maximum context length is 10 tokens.")
    monkeypatch.setattr(shop.model, "otherwise", overflow)

    with refused("RESOURCE_EXHAUSTED", "context"):
        await weave(shop, "Too long")


@shares_server
async def test_the_time_is_shown_to_the_model_and_is_no_part_of_the_message(shop):
    reply = await weave(shop, "What day is it?")

    sent = shop.model.requests[-1].messages[0]["content"]
    assert time.strftime("%Y", time.gmtime()) in sent and sent.endswith("What day is it?")
    assert (await history(shop, reply.session_id))[0] == ("user", "What day is it?")


@shares_server
async def test_a_request_that_the_provider_refuses_ends_the_stream_with_a_failure(shop):
    shop.model.will(Failure(400, "A property of the tool has no type."))
    progress, events = stream(shop, "Hi"), []
    with refused("FAILED_PRECONDITION", "has no type"):
        async for event in progress:
            events.append(event)

    assert events[-1].stage == weave_pb2.EXECUTION_STAGE_FAILED
    assert "has no type" in events[-1].message


@shares_server
async def test_a_blank_user_is_not_everybody(shop):
    hers = await weave(shop, "My secret", user="ada")

    request = session_pb2.GetConversationHistoryRequest(session_id=hers.session_id)
    with refused("NOT_FOUND"):
        await shop.client.loom.GetConversationHistory(request, metadata=[("x-user-id", "")])


@shares_server
async def test_an_agent_is_the_same_however_it_was_last_built(shop):
    def file(prompt):
        memory = {"graph_memory": {"enable_extraction": False}}
        files = with_tools(TOOLS, *NAMES, name="rebuilt", prompt=prompt, memory=memory)
        return files["agents/support.yaml"].encode()

    async def tools_of_a_turn_that_asks(prompt):
        turn = await start(shop, "refund:rebuilt", agent="rebuilt")
        assert (await asked(shop, turn.id)).tool == "refund"
        await cancel(shop, turn.id)
        request = shop.model.requests[-1]
        assert prompt in request.system
        return request.tools

    await shop.save("agents/rebuilt.yaml", file("First."))
    first = await tools_of_a_turn_that_asks("First.")
    assert {"graph_memory", *NAMES} <= set(first)

    await shop.save("agents/rebuilt.yaml", file("Edited."))
    assert await tools_of_a_turn_that_asks("Edited.") == first

    reload = agent_pb2.ReloadAgentRequest(agent_id="rebuilt", reload_from_file=True)
    await shop.client.loom.ReloadAgent(reload)
    assert await tools_of_a_turn_that_asks("Edited.") == first

    files = [{"path": "agents/rebuilt.yaml", "content": file("Applied.")}]
    await shop.client.deployments.ApplyAgent(deployments_pb2.ApplyAgentRequest(files=files))
    assert await tools_of_a_turn_that_asks("Applied.") == first


async def test_requests_that_share_a_client_keep_their_own_names():
    class Overlapping(Vendor):
        both_sent = asyncio.Barrier(2)

        async def handle_async_request(self, request):
            await self.both_sent.wait()
            return await super().handle_async_request(request)

    part = {"functionCall": {"name": "f", "args": {"a_b": 1}}}
    vendor = Overlapping(
        "gemini", {"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]}
    )
    replies = await asyncio.gather(
        *(
            vendor.ask(tools=[ToolSchema("f", "", {"properties": {name: {}}})])
            for name in ("a[b", "a]b")
        )
    )

    assert [json.loads(each.calls[0].arguments) for each in replies] == [{"a[b": 1}, {"a]b": 1}]


async def test_every_connection_to_the_store_has_its_settings(tmp_path):
    def settings(db):
        names = ("foreign_keys", "journal_mode", "synchronous", "secure_delete")
        return [db.execute(f"PRAGMA {name}").fetchone()[0] for name in names]

    database = SqliteDatabase(tmp_path / "treadle.db", None)
    found = await asyncio.gather(
        database.write(settings), *(database.read(settings) for _ in range(16))
    )
    await database.aclose()

    assert found == [[1, "wal", 2, 1]] * 17


@asynccontextmanager
async def in_process(folder, model, files, **environ):
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    environ |= {"OPENAI_BASE_URL": model.url, "TREADLE_DB_KEY": "00" * 32, "PATH": os.defpath}
    flags = {"server.port": "0", "server.http_port": "0", "server.drain_seconds": "0"}
    settings = load_settings(folder, flags=flags, environ=environ)
    async with running(settings) as engine, listening(engine):
        yield engine


def own_tasks():
    """Without those of the scripted model."""
    return {
        task for task in asyncio.all_tasks() if "aiohttp" not in task.get_coro().cr_code.co_filename
    }


async def ask(engine, text="Hi"):
    return await engine.runtime.submit("me", "", "", Question(text), watched=False)


async def test_no_task_outlives_the_server(tmp_path, model):
    before = own_tasks()
    model.will("Noted.")
    model.otherwise = Reply("Some day.", hold=asyncio.Event())
    files = one_agent(memory={"graph_memory": {"conversation_extraction_cadence": 1}})

    async with in_process(tmp_path, model, files) as engine:
        await (await ask(engine, "I live in Oslo.")).wait()
        await ask(engine)
        await eventually(lambda: len(model.requests) == 3)  # so an extraction is at work too

    assert own_tasks() == before


@pytest.mark.slow
async def test_an_mcp_server_that_keeps_dying_is_started_ever_more_slowly(tmp_path, model):
    starts = tmp_path / "starts"
    starts.touch()
    note = f"import time; print(time.monotonic(), file=open({str(starts)!r}, 'a'))"
    servers = {"dying": {"command": sys.executable, "args": ["-ISc", note]}}
    files = {
        "treadle.yaml": server_file(servers),
        **one_agent(tools={"mcp": [{"server": "dying"}]}),
    }

    def pauses():
        return [later - one for one, later in pairwise(map(float, starts.read_text().split()))]

    async with in_process(tmp_path, model, files):
        await eventually(lambda: max(pauses(), default=0) >= 1.6)

    assert len(pauses()) < 20  # each try starts it twice, once for each kind of greeting


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_sessions_and_reloads_leave_nothing_behind(tmp_path, model):
    async def held_after(rounds):
        for number in rounds:
            (tmp_path / "agents/support.yaml").write_text(agent_file(prompt=f"Edit {number}."))
            await engine.registry.reload("support")
            for turn in await asyncio.gather(*(ask(engine) for _ in range(20))):
                await turn.wait()
            assert model.requests[-1].system.endswith(f"Edit {number}.")
            model.requests.clear()
        gc.collect()
        return len(gc.get_objects()), len(own_tasks()), len(os.listdir("/dev/fd"))

    model.otherwise = "OK."
    async with in_process(
        tmp_path, model, one_agent(), TREADLE_LIMITS_CACHED_SESSIONS="20"
    ) as engine:
        objects, tasks, descriptors = await held_after(range(40))
        later = await held_after(range(40, 100))

    assert later[0] < objects + 1_200  # under one for each of the later sessions
    assert later[1] <= tasks + 2 and later[2] <= descriptors + 20
