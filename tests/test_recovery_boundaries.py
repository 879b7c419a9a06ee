"""A crash leaves a journal that ends with a whole commit. Here is every such end of one turn."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from itertools import pairwise

from memory_support import is_summary, words
from msgspec.structs import replace
from support import journal, weave, with_tools
from turn_support import asked, assert_valid, decide, ended, get, of_kind, start, state, watch

from treadle.context.conversation import Conversation
from treadle.core.entries import Asked, Decided, Entry, Question, Queued, Reply, Started
from treadle.core.records import DEFAULT_OWNER, SessionKey, SessionRecord
from treadle.spec.settings import load_settings
from treadle.store.choosing import open_database
from treadle.store.sessions import SessionStore
from treadle.testing import Reply as Answer
from treadle.testing import call

TOOLS = """
import asyncio, os
import treadle

async def work(tool, caller, seconds):
    with open(os.environ["EFFECTS"], "a") as effects:
        effects.write(f"{caller.session_id} {tool}\\n")
    await asyncio.sleep(seconds)
    return "fact " * 500

@treadle.tool(read_only=True)
async def look(caller: treadle.ToolContext):
    return await work("look", caller, 0.1)

@treadle.tool
async def pay(caller: treadle.ToolContext):
    return await work("pay", caller, 0)

@treadle.tool(requires_approval=True)
async def refund(caller: treadle.ToolContext):
    return await work("refund", caller, 0)
"""
STEPS = {"Go": Answer(calls=[call("look"), call("pay")]), "pay": call("refund"), "refund": "Done."}


def reply(request):
    if is_summary(request):
        return "The gist (msg:1)."
    if request.messages[-1]["role"] == "user":
        return STEPS.get(request.texts[-1], "Noted.")
    calls = next(each for each in request.messages[::-1] if each["role"] == "assistant")
    return STEPS[calls["tool_calls"][-1]["function"]["name"]]


@asynccontextmanager
async def store_of(server):
    database = open_database(load_settings(server.root, server.data, environ=server.env))
    try:
        yield SessionStore(database)
    finally:
        await database.aclose()


async def plant(store, session, entries):
    conversation = Conversation()
    for entry in entries:
        conversation.apply(entry)
    blank = SessionRecord(0, DEFAULT_OWNER, session, "", 0, 0)
    await store.append(blank, entries, conversation.restore_from)


def renamed(entry, session):
    """Keys and approvals are unique in a store."""
    body = entry.body
    if isinstance(body, Started) and body.question.key:
        key = session if session.startswith("keyed") else ""
        body = replace(body, question=replace(body.question, key=key))
    elif isinstance(body, Asked | Decided):
        body = replace(body, id=f"{body.id}-{session}")
    return replace(entry, body=body)


def with_a_later_turn_stored_first(started, first_reply):
    """A message that only has to queue can reach the disk before the one that starts."""
    assert isinstance(first_reply, Reply)
    bodies = (
        (1, Queued(started.agent_id, Question("Later", key="later"))),
        (2, replace(started, question=Question("Go", key="sooner"))),
        (2, replace(first_reply, seen=2)),
    )
    return [Entry(seq, turn, 1.0, body) for seq, (turn, body) in enumerate(bodies, 1)]


async def approved_to_its_end(server, name):
    async for event in watch(server, name):
        if event.HasField("asked") and event.asked.id in await undecided(server, name):
            await decide(server, event.asked, "approved")
    return event.ended


async def undecided(server, name):
    return [approval.id for approval in (await get(server, name)).approvals]


async def test_a_crash_after_any_commit_leaves_a_turn_that_ends_well(serve, model, tmp_path):
    effects = tmp_path / "effects"
    files = with_tools(TOOLS, "look", "pay", "refund", llm={"max_context_tokens": 4000})
    server = await serve(files, env={"EFFECTS": str(effects)})
    model.otherwise = reply
    for _ in range(5):
        await weave(server, words(430), session_id="s")
    turn = await start(server, "Go", session_id="s")
    number = int(turn.id.removeprefix("s/"))
    await decide(server, await asked(server, turn.id), "approved")
    await ended(server, turn.id)
    recorded = await journal(server, "s")
    own = [entry for entry in recorded if entry["turn"] == number]
    assert {"tool_started", "side_call", "folded", "asked"} <= {entry["kind"] for entry in own}
    cuts = [entry["seq"] for entry, after in pairwise(own) if entry["at"] != after["at"]]
    assert len(cuts) >= 12

    await server.stop()
    async with store_of(server) as store:
        entries = [e async for e in store.entries(await store.get(SessionKey(DEFAULT_OWNER, "s")))]
        for cut in cuts:
            for session in (f"keyed{cut}", f"unkeyed{cut}"):
                await plant(store, session, [renamed(entry, session) for entry in entries[:cut]])
        overtaken = with_a_later_turn_stored_first(entries[number - 1].body, entries[number].body)
        await plant(store, "overtaken", overtaken)
    effects.write_text("")
    model.requests.clear()
    await server.start()

    names = [f"keyed{cut}/{number}" for cut in cuts] + ["overtaken/2"]
    turns = await asyncio.gather(*(approved_to_its_end(server, name) for name in names))
    assert {turn.answer for turn in turns} == {"Done."}
    assert (await ended(server, "overtaken/1")).answer == "Noted."
    assert_valid(await journal(server, "overtaken"))
    replies_left = sum(entry["seq"] > cut for cut in cuts for entry in of_kind(own, "reply"))
    assert sum(not is_summary(each) for each in model.requests) == replies_left + 3  # overtaken's

    tools = {each["id"]: each["name"] for entry in own for each in entry.get("calls", ())}
    expected = Counter(f"overtaken {tool}" for tool in tools.values())
    for cut in cuts:
        begun, finished = (
            {tools[entry["call_id"]] for entry in of_kind(recorded[:cut], kind)}
            for kind in ("tool_started", "tool_result")
        )
        to_run = set(tools.values()) - finished - (begun - {"look"})
        expected.update(f"keyed{cut} {tool}" for tool in to_run)
        assert state(await ended(server, f"unkeyed{cut}/{number}")) == "interrupted"
        for session in (f"keyed{cut}", f"unkeyed{cut}"):
            assert (await weave(server, "Next", session_id=session)).text == "Noted."
            assert_valid(await journal(server, session))
        resumed = [e for e in await journal(server, f"keyed{cut}") if e["turn"] == number]
        lost = [e["name"] for e in of_kind(resumed, "tool_result") if e["outcome"] != "ok"]
        assert set(lost) == begun - finished - {"look"}
        assert len(of_kind(resumed, "asked")) == 1 and len(of_kind(resumed, "folded")) <= 1
    assert Counter(effects.read_text().splitlines()) == expected
