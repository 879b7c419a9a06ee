import asyncio
import json
import signal
import threading

import pytest
from support import agent_file, history, journal, refused, stream, weave, with_tools

import treadle
from treadle._proto.loom.v1 import session_pb2
from treadle.core.model import ToolCall
from treadle.testing import Reply, call, eventually
from treadle.tools import threads
from treadle.validation import validate

SHOP = '''
from __future__ import annotations
import asyncio, dataclasses, pathlib, sys, threading, time
from typing import Literal
import treadle

ledger = pathlib.Path(__file__).with_name("ledger")
both = threading.Barrier(2)
running = []

@dataclasses.dataclass
class Item:
    sku: str
    count: int = 1

@treadle.tool
def refund(order: int, items: list[Item], json: Literal["a", "b"] = "a", *, note: str | None = None):
    """Refund part of an order.

    Args:
        order: The order's number.
    """
    return {"order": order, "first": items[0], "json": json, "note": note}

@treadle.tool
def meet(who: str) -> str:
    both.wait(10)
    return who

@treadle.tool(name="alone", sequential=True, description="Runs by itself.")
async def solo(n: int) -> str:
    return await crowd(n)

@treadle.tool
async def crowd(n: int) -> str:
    running.append(n)
    await asyncio.sleep(0)
    with ledger.open("a") as file:
        file.write(f"{n}\\n")
    await asyncio.sleep(0)
    seen = sorted(running)
    await asyncio.sleep(0)
    running.remove(n)
    return str(seen)

@treadle.tool
def misbehave(how: str):
    if how == "exit":
        sys.exit(3)
    if how == "refuse":
        raise treadle.ToolError("No such order.")
    loop = []
    loop.append(loop)
    odd = {"bytes": b"a\\0b\\xff", "surrogate": "a\\ud800", "blank": "", "loop": loop, "big": "é" * 900}
    return odd[how]

@treadle.tool
async def cancels_itself():
    raise asyncio.CancelledError

@treadle.tool
async def fan_out():
    async def child():
        raise ValueError("a child failed")
    async with asyncio.TaskGroup() as group:
        group.create_task(child())

@treadle.tool
async def stubborn():
    ledger.write_text("began")
    threading.Thread(target=time.sleep, args=[600], daemon=False).start()
    while True:
        try:
            await asyncio.to_thread(time.sleep, 600)
        except BaseException:
            pass

@treadle.tool
def hang() -> str:
    with ledger.open("a") as file:
        file.write("began\\n")
    time.sleep(60)
'''
NAMES = (
    "refund",
    "meet",
    "solo",
    "crowd",
    "misbehave",
    "cancels_itself",
    "fan_out",
    "stubborn",
    "hang",
)


@pytest.fixture
def shop(serve):
    return lambda env=None, **config: serve(with_tools(SHOP, *NAMES, config=config), env=env)


def ledger(server):
    file = server.root / "tools" / "ledger"
    return file.read_text().split() if file.exists() else []


async def results_of(server, model, *calls, **reply):
    model.will(Reply(calls=calls, **reply), "Done.")
    assert (await weave(server, "Go")).text == "Done."
    return model.requests[-1].texts[2:]


async def test_the_schema_comes_from_the_function_and_arguments_are_checked(shop, model):
    server = await shop()

    results = await results_of(
        server,
        model,
        call("refund", {"order": "7", "items": [{"sku": "x"}]}),
        call("refund", {"order": "seven", "items": [], "extra": 1}),
        *(call("refund", arguments) for arguments in ("", "[]", '{"a":')),
        call("no such tool!"),
    )

    first = {"sku": "x", "count": 1}
    assert json.loads(results[0]) == {"order": 7, "first": first, "json": "a", "note": None}
    assert "order: Input should be a valid integer" in results[1] and "extra" in results[1]
    assert "order: Field required" in results[2]
    assert all("must be one JSON object" in result for result in results[3:5])
    assert "unknown_tool" in results[5] and "refund" in results[5]
    sent = [each["function"] for each in model.requests[1].messages[1]["tool_calls"]]
    assert [each["arguments"] for each in sent[2:]] == ["{}"] * 4
    assert sent[-1]["name"] == "no_such_tool_"
    tools = {tool["function"]["name"]: tool["function"] for tool in model.requests[0].body["tools"]}
    assert list(tools) == sorted(tools)
    assert tools["alone"]["description"] == "Runs by itself."
    assert tools["refund"]["description"] == "Refund part of an order."
    parameters = tools["refund"]["parameters"]
    assert parameters["required"] == ["order", "items"]
    assert parameters["properties"]["order"] == {
        "type": "integer",
        "description": "The order's number.",
    }


async def test_calls_run_together_unless_sequential_and_twins_run_once(shop, model):
    server = await shop()
    meetings = call("meet", {"who": "a"}), call("meet", {"who": "b"})
    assert await results_of(server, model, *meetings) == ["a", "b"]

    order = [("crowd", 1), ("crowd", 2), ("crowd", 1), ("alone", 3), ("alone", 3), ("crowd", 4)]
    results = await results_of(server, model, *(call(name, {"n": n}) for name, n in order))

    assert results == ["[1, 2]", "[1, 2]", "[1, 2]", "[3]", "[3]", "[4]"]
    assert ledger(server) == ["1", "2", "3", "3", "4"]


async def test_whatever_a_tool_does_the_model_gets_a_usable_result(shop, model):
    server = await shop({"TREADLE_LIMITS_TOOL_RESULT_BYTES": "101"})
    ways = ["exit", "refuse", "missing", "bytes", "surrogate", "blank", "loop", "big"]

    *results, big, cancelled, grouped = await results_of(
        server,
        model,
        *(call("misbehave", {"how": how}) for how in ways),
        call("cancels_itself"),
        call("fan_out"),
    )

    assert results == [
        "Error: RuntimeError: SystemExit(3)",
        "Error: No such order.",
        "Error: KeyError: 'missing'",
        "a␀b\\xff",
        "a\ufffd",
        "(no output)",
        "[[...]]",
    ]
    assert big.startswith("é" * 50 + "\n") and "limits.tool_result_bytes" in big
    assert cancelled.startswith("Error: CancelledError")
    assert grouped == "Error: ValueError: a child failed"


@pytest.mark.slow
async def test_a_tool_that_will_not_stop_holds_up_nothing(shop, model):
    server = await shop({"TREADLE_LIMITS_TOOL_THREADS": "1"})
    model.will(call("stubborn"), "Hello.")

    with refused("DEADLINE_EXCEEDED"):
        await weave(server, "Go", session_id="s", timeout_seconds=1)

    await server.save("agents/b.yaml", agent_file("b"))
    assert (await weave(server, "Hi", session_id="s")).text == "Hello."
    assert await server.stop() == 0


async def test_an_abandoned_thread_still_counts_against_the_limit(monkeypatch):
    monkeypatch.setattr(threads, "_WAIT_SECONDS", 0.01)
    pool, began, release = threads.ToolThreads(1), threading.Event(), threading.Event()
    abandoned = asyncio.create_task(pool.run(lambda: (began.set(), release.wait())))
    await eventually(began.is_set)
    abandoned.cancel()

    with pytest.raises(treadle.ToolError, match=r"limits\.tool_threads"):
        await pool.run(int)

    monkeypatch.undo()
    release.set()
    assert await pool.run(int) == 0


async def test_odd_replies_run_what_is_whole_and_nothing_else(shop, model):
    server = await shop()
    same_id = [ToolCall("x", "alone", json.dumps({"n": n})) for n in (1, 2)]

    assert await results_of(server, model, *same_id, finish_reason="stop") == ["[1]", "[2]"]
    (cut,) = await results_of(server, model, call("crowd", {"n": 3}), finish_reason="length")
    model.will(Reply("No calls after all.", finish_reason="tool_calls"))

    assert (await weave(server, "Go")).text == "No calls after all."
    assert "truncated" in cut and ledger(server) == ["1", "2"]


async def test_limits_refuse_calls_and_end_in_a_wrap_up(shop, model):
    server = await shop(max_iterations=2, max_tool_executions=3, max_turns=4)
    model.otherwise = lambda request: call("nope") if request.tools else "Wrapped up."
    model.will(*(Reply(calls=[call("alone", {"n": n}) for n in ns]) for ns in ([1, 2, 3], [4, 5])))

    reply = await weave(server, "Go")

    assert (reply.text, ledger(server)) == ("Wrapped up.", ["1", "2", "4"])
    assert (reply.metadata.llm_calls, reply.metadata.tool_executions) == (3, 3)
    texts = model.requests[-1].texts
    assert [index for index, text in enumerate(texts) if "turn_limit_exceeded" in text] == [4, 7]
    assert "limit of 3 tool calls" in texts[-1]

    model.otherwise = Reply(calls=[call("crowd", {"n": 9})], finish_reason="length")
    for max_rounds, model_calls in ((0, 5), (1, 2), (99, 5)):
        reply = await weave(server, "Go on for ever", session_id="s", max_rounds=max_rounds)
        assert reply.metadata.llm_calls == model_calls
        assert "reached its limit before the model gave an answer" in reply.text


async def test_a_cancelled_turn_leaves_a_result_for_every_call(shop, model):
    server = await shop()
    model.will(Reply(calls=[call("hang"), call("alone", {"n": 1})]), "Hello.")

    rpc = stream(server, "Go", session_id="s")
    await eventually(lambda: ledger(server))
    rpc.cancel()

    assert (await weave(server, "hi", session_id="s")).text == "Hello."
    _, _, hung, waiting, _ = model.requests[-1].texts
    assert hung.startswith("Error: cancelled") and waiting.startswith("Error: not_run")
    assert await server.stop() == 0  # the abandoned thread does not hold the exit up


async def test_a_crash_keeps_finished_results_and_marks_the_rest_unknown(shop, model):
    server = await shop()
    model.will(Reply(calls=[call("hang"), call("misbehave", {"how": "refuse"})]), "One.", "Two.")

    async for event in (rpc := stream(server, "Go", session_id="s")):
        if event.is_tool_completed:
            break
    queued = stream(server, "Queued", session_id="s")
    await queued.read()
    await eventually(lambda: ledger(server))
    await server.restart(signal.SIGKILL)
    rpc.cancel()

    ends = [entry["outcome"] for entry in await journal(server, "s") if entry["kind"] == "ended"]
    assert ends == ["interrupted", "interrupted"]
    assert [(await weave(server, "hi", session_id="s")).text for _ in "12"] == ["One.", "Two."]
    hung, finished = model.requests[-1].texts[2:4]
    assert hung.startswith("Error: outcome_unknown") and finished == "Error: No such order."
    assert ledger(server) == ["began"]


async def test_deleting_a_session_ends_its_turn(shop, model):
    server = await shop()
    model.will(call("hang"), "Afresh.")
    running = weave(server, "Go", session_id="s")
    await eventually(lambda: ledger(server))

    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id="s"))

    with refused("ABORTED", "deleted"):
        await running
    await weave(server, "Hi", session_id="s")
    assert await history(server, "s") == [("user", "Hi"), ("assistant", "Afresh.")]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import no_such_package", "shop.py:2: cannot load: ModuleNotFoundError"),
        ("raise SystemExit", "shop.py:2: cannot load: SystemExit"),
        ("def tooll(): ...", 'has no function "tool". Did you mean "tooll"?'),
        ("def tool(): ...", 'shop.py:2: "tool" is not a tool. Put @treadle.tool above it.'),
        ("@treadle.tool\ndef tool(*rest): ...", "give each argument a name"),
        ("@treadle.tool\ndef tool(a: 'Gone'): ...", "NameError"),
        ("@treadle.tool\ndef tool(): yield", "cannot yield"),
        ("@treadle.tool(name='a b')\ndef tool(): ...", "a tool's name is 1 to 64"),
    ],
)
def test_a_tool_that_cannot_work_rejects_its_agent(tmp_path, source, expected):
    for path, text in with_tools(f"import treadle\n{source}\n", "tool").items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(text)

    verdict = validate([tmp_path])

    assert verdict.agents == []
    assert expected in "\n".join(map(str, verdict.problems))
