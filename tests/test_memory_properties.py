"""Random conversations on the real runtime and store, in this process so that restarts are cheap."""

import asyncio
import json
import os
import random
import re
from contextlib import suppress

import pytest
from memory_support import Windowed, words
from support import agent_file, with_tools

from treadle.app import running
from treadle.context.conversation import Conversation
from treadle.context.paging import PageSize
from treadle.core.entries import Evicted, Folded, Question, Reply, Reset
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey
from treadle.core.speech import whole_text
from treadle.providers.wires.chat import request_body
from treadle.runtime.endings import CANCELLED
from treadle.runtime.tooling.retrieval import Retrieval
from treadle.spec.settings import load_settings
from treadle.testing import Failure, call, eventually
from treadle.testing import Reply as Scripted

KEY = SessionKey("me", "s")
SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "6")))
TOOL = """
import asyncio, treadle

@treadle.tool
async def work(size: int, kind: str, id: int) -> str:
    await asyncio.sleep(id % 3 / 1000)
    if kind == "fail":
        raise ValueError("x " * size)
    return f"result {id} " + ("日本\\n" if kind == "cjk" else "word ") * size
"""


class Dice(random.Random):
    def size(self, window):
        return self.choice([3, 3, 20, 20, 20, window // 10, window // 4, window // 2, window * 2])

    def answer(self, request, window):
        if self.random() < 0.05:
            return self.choice([Failure(503), ""])
        if not request.tools or self.random() < 0.45:
            return words(self.size(window // 5) + 2, "answer")
        return Scripted(calls=[self.call(window) for _ in range(self.choice([1, 1, 2, 5, 12]))])

    def call(self, window):
        work = {
            "size": self.size(window),
            "kind": self.choice(["ok", "cjk", "fail"]),
            "id": self.getrandbits(20),
        }
        return self.choice(
            [
                *[call("work", work)] * 4,
                call("work", '{"broken' + " x" * self.size(window // 4)),
                call("recall", {"query": "result word"}),
                call("recall", {"range": f"{self.randint(1, 50)}-999"}),
                call("query_tool_result", {"message_id": self.randint(1, 99)}),
            ]
        )

    def summary(self):
        return self.choice(["The gist.", words(60), words(900), "", Failure(500)])


def sent(view):
    return request_body(
        view.frame.request(view.conversation.l2, view.conversation.messages(), watched=False)
    )


def visible(conversation):
    return (
        conversation.l2,
        conversation.pins,
        [(each.role, each.text, each.calls) for each in conversation.messages()],
    )


async def take_turns(engine, dice, window):
    questions = [
        Question(words(dice.size(window), "question"), reset=dice.random() < 0.03)
        for _ in range(dice.choice([1, 1, 1, 3]))
    ]
    turns = [await engine.runtime.submit(*KEY, "", each, watched=False) for each in questions]
    if dice.random() < 0.25:
        for _ in range(dice.randint(0, 30)):
            await asyncio.sleep(dice.choice([0, 0.001]))  # any moment will do
        dice.choice(turns).stop(CANCELLED)
    for turn in turns:
        await turn.wait()
        ended = turn.progress.ended
        assert ended is None or ended.code in (None, Code.CANCELLED, Code.UNAVAILABLE), ended


async def operate(engine, dice):
    if dice.random() > 0.2:
        return
    with suppress(TreadleError):  # no such message, or no room for the pin
        record = await engine.sessions.get(KEY)
        if dice.random() < 0.5:
            await engine.inspection.compact(KEY, dice.randint(0, 2))
        else:
            await engine.inspection.pin(KEY, dice.randint(1, record.last_seq), is_pinned=True)


async def read_back(retrieval, seq):
    text, offset = "", 0
    while offset is not None:
        page = await retrieval.query_tool_result(
            {"message_id": seq, "offset": offset, "limit": 9999}
        )
        header, _, body = page.partition("\n")
        more = re.search(r"More at offset (\d+)", header)
        text, offset = text + body, more and int(more[1])
    return text


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed > 1 else []) for seed in SEEDS]
)
async def test_any_conversation_fits_pairs_up_restores_and_can_be_read_back(tmp_path, model, seed):
    dice, window = Dice(seed), [1000, 2000, 8000][seed % 3]
    llm = Windowed(model, window)
    llm.answer, llm.summarise = (
        lambda request: dice.answer(request, window),
        lambda _: dice.summary(),
    )
    memory = dice.choice(
        [{}, {}, {"max_history": 5, "max_tool_results": 2, "keep_whole": ["work"]}]
    )
    spec = {
        "llm": {"max_context_tokens": window, "max_tokens": window // 10},
        "config": {"max_turns": 8},
    }
    for path, text in with_tools(TOOL, "work", memory=memory, **spec).items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(text)
    environ = {
        "OPENAI_BASE_URL": model.url,
        "TREADLE_DB_KEY": "00" * 32,
        "TREADLE_LLM_RATE_LIMIT_MAX_RETRIES": "0",
    }
    settings, before_restart = load_settings(tmp_path, environ=environ), None

    for _ in range(4):
        async with running(settings) as engine:
            if before_restart:
                async with engine.sessions.using(KEY) as (session, _):
                    assert visible(session.conversation) == visible(before_restart)
            for _ in range(10):
                await asyncio.gather(take_turns(engine, dice, window), operate(engine, dice))
            async with engine.sessions.using(KEY) as (session, _):
                before_restart = session.conversation

    # The scripted model refuses a call without its result, so every request reached `llm`.
    assert llm.overflows == 0
    assert len(model.requests) == len(llm.asked) + len(llm.summaries)
    asked = {json.dumps(request.body) for request in llm.asked}
    async with running(settings) as engine:
        record, store = await engine.sessions.get(KEY), engine.sessions.store
        journal = [entry async for entry in store.entries(record)]
        retrieval = Retrieval(store, None, record, 0, PageSize(4000, 16_000, 2000), None)
        replayed, previous = Conversation(), []
        for entry in journal:
            if isinstance(entry.body, Reply):
                shown = visible(replayed)[2]
                assert shown[: len(previous)] == previous
                previous = shown
            elif isinstance(entry.body, Evicted | Folded | Reset):
                previous = []
            replayed.apply(entry)
            if text := whole_text(entry):
                assert await read_back(retrieval, entry.seq) == text
        assert visible(replayed) == visible(before_restart) and not replayed.open_turns
        for entry in dice.sample([each for each in journal if isinstance(each.body, Reply)], 10):
            assert (
                json.dumps(json.loads(sent(await engine.inspection.view(KEY, entry.seq)))) in asked
            )
    assert any(isinstance(entry.body, Folded) for entry in journal)


async def test_a_pin_that_lands_just_before_a_model_call_is_made_room_for(tmp_path, model):
    llm = Windowed(model, 8000)
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/a.yaml").write_text(
        agent_file(llm={"max_context_tokens": 8000, "max_tokens": 800})
    )
    environ = {"OPENAI_BASE_URL": model.url, "TREADLE_DB_KEY": "00" * 32}

    async with running(load_settings(tmp_path, environ=environ)) as engine:

        def submit(size):
            return engine.runtime.submit(*KEY, "", Question(words(size)), watched=False)

        await (await submit(1200)).wait()
        await engine.inspection.compact(KEY, 0)
        await (await submit(3000)).wait()
        async with engine.sessions.using(KEY) as (session, _), session.viewing:
            turn = await submit(3000)
            await eventually(lambda: len(session.viewing._waiters or ()) == 1)
            pin = asyncio.create_task(engine.inspection.pin(KEY, 1, is_pinned=True))
            await eventually(lambda: len(session.viewing._waiters) == 2)
        await asyncio.gather(turn.wait(), pin)

    assert (turn.error, llm.overflows) == (None, 0)
