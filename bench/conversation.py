"""One very long session in a small window: what a turn costs as it ages, and what it recalls."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bench.harness import machine, script
from bench.harness.calls import weave
from bench.harness.dialogue import Exchange, Fact, dialogue
from bench.harness.table import Table, verdict
from bench.harness.windowed_model import WindowedModel, windowed_model
from treadle.testing import Server

TURNS, WINDOW, FACTS = 10_000, 8_000, 200
WARM_UP_TURNS, COMPARED_TURNS = 50, 300
STOPS = (WARM_UP_TURNS, 2_500, 5_000, 7_500, TURNS)
TARGET_CPU_RATIO, TARGET_REPEATED, TARGET_RECALLED = 1.2, 0.9, 0.98
TARGET_MEMORY_RATIO, TARGET_GROWTH_RATIO = 1.1, 1.2  # what "flat" and "linear" are taken to mean

_TOP = 5
_AGENT = f"""\
apiVersion: loom/v1
kind: Agent
metadata: {{name: assistant}}
spec:
  system_prompt: {script.SYSTEM_PROMPT}
  llm: {{provider: openai, model: {script.MODEL}, max_context_tokens: {WINDOW}}}
  tools:
    custom: [{{implementation: "tools/records.py:look_up"}}]
"""
_TOOL = '''\
import os
from pathlib import Path

import treadle


@treadle.tool
def look_up() -> str:
    """Fetch the latest records."""
    return Path(os.environ["RECORDS_FILE"]).read_text()
'''


@dataclass(frozen=True)
class Reading:
    cpu_seconds: float
    memory_bytes: int
    store_bytes: int


@dataclass(frozen=True)
class Chat:
    """A server of its own, with one session."""

    server: Server
    model: WindowedModel
    records: Path

    async def take(self, exchanges: Sequence[Exchange]) -> None:
        for exchange in exchanges:
            if exchange.result:
                self.records.write_text(exchange.result)
            self.model.will_say(exchange.answer, "look_up" if exchange.result else "")
            reply = await weave(self.server, exchange.question, session="long")
            if reply != exchange.answer:
                raise RuntimeError(f"{exchange.question!r} was answered with {reply!r}")

    async def recalls(self, fact: Fact) -> bool:
        """The passage that the model reads must hold the fact's value."""
        self.model.will_say("That is all I found.", "recall", query=fact.query)
        await weave(self.server, f"Remind me: {fact.query}?", session="long")
        _, *hits = self.model.last_result.splitlines()
        return any(fact.value in hit for hit in hits[:_TOP])

    async def reading(self) -> Reading:
        """Once folding and indexing have caught up, so that their cost is in it."""
        pid = self.server.process.pid
        await machine.until_quiet(pid)
        return Reading(
            machine.cpu_seconds(pid),
            machine.memory_bytes(pid),
            (self.server.data / "treadle.db").stat().st_size,
        )


@asynccontextmanager
async def new_chat() -> AsyncIterator[Chat]:
    with machine.scratch_folder() as folder:
        async with windowed_model(WINDOW) as model:
            records = folder / "records.json"
            env = {"OPENAI_BASE_URL": model.url, "RECORDS_FILE": str(records)}
            server = Server(folder / "project", env=env)
            server.write("agents/assistant.yaml", _AGENT)
            server.write("tools/records.py", _TOOL)
            async with server:
                machine.pin_server(server.process.pid)
                yield Chat(server, model, records)


async def run() -> Table:
    machine.pin_load(os.getpid())
    exchanges, facts = dialogue(TURNS, FACTS)
    async with new_chat() as chat:
        readings = []
        for first, last in pairwise((0, *STOPS[:-1])):
            await chat.take(exchanges[first:last])
            readings.append(await chat.reading())
        await chat.take(exchanges[STOPS[-2] : -COMPARED_TURNS])
        early_ms, late_ms = await _beside_a_new_chat(chat, exchanges)
        readings.append(await chat.reading())
        prompt_rows, prompt_note = _prompt_rows(chat.model), _prompt_note(chat.model)
        recalled = sum([await chat.recalls(fact) for fact in facts])
    overflows, cpu_ratio = chat.model.overflows, late_ms / early_ms
    rows = [
        ("Requests over the window", f"{overflows}", "0", verdict(not overflows)),
        (
            "Server CPU a turn, late against early",
            f"{late_ms:.2f} ms / {early_ms:.2f} ms = {cpu_ratio:.2f}",
            f"at most {TARGET_CPU_RATIO}",
            verdict(cpu_ratio <= TARGET_CPU_RATIO),
        ),
        *_size_rows(readings),
        *prompt_rows,
        (
            f"Facts in the top {_TOP} of `recall`",
            f"{recalled} of {FACTS}",
            f"at least {TARGET_RECALLED:.0%}",
            verdict(recalled >= TARGET_RECALLED * FACTS),
        ),
    ]
    notes = [
        f"{TURNS:,} turns in a window of {WINDOW:,} tokens. {prompt_note}",
        f"Early is turns {WARM_UP_TURNS + 1} to {WARM_UP_TURNS + COMPARED_TURNS} of a second "
        f"server, and late the last {COMPARED_TURNS}. The two take the same messages in turn.",
        f"Sizes are after the turns {', '.join(f'{stop:,}' for stop in STOPS)}.",
    ]
    return Table("A long conversation", ("Measure", "Result", "Target", "Verdict"), rows, notes)


async def _beside_a_new_chat(old: Chat, exchanges: Sequence[Exchange]) -> list[float]:
    """Each one's CPU ms a turn. They alternate, so that a drifting machine favours neither."""
    async with new_chat() as new:
        await new.take(exchanges[-COMPARED_TURNS - WARM_UP_TURNS : -COMPARED_TURNS])
        before = await asyncio.gather(new.reading(), old.reading())
        for exchange in exchanges[-COMPARED_TURNS:]:
            for chat in (new, old):
                await chat.take([exchange])
        after = await asyncio.gather(new.reading(), old.reading())
    return [
        1000 * (end.cpu_seconds - start.cpu_seconds) / COMPARED_TURNS
        for start, end in zip(before, after, strict=True)
    ]


def _size_rows(readings: Sequence[Reading]) -> list[tuple[str, ...]]:
    memory = [reading.memory_bytes / 2**20 for reading in readings]
    store = [reading.store_bytes / 2**20 for reading in readings]
    *_, second_quarter, _, last_quarter = (end - start for start, end in pairwise(store))
    return [
        (
            "Server memory (RSS), MiB",
            ", ".join(f"{size:.0f}" for size in memory),
            f"last at most {TARGET_MEMORY_RATIO} times the second",
            verdict(memory[-1] <= TARGET_MEMORY_RATIO * memory[1]),
        ),
        (
            "Database file, MiB",
            ", ".join(f"{size:.1f}" for size in store),
            f"last quarter adds at most {TARGET_GROWTH_RATIO} times the second",
            verdict(last_quarter <= TARGET_GROWTH_RATIO * second_quarter),
        ),
    ]


def _prompt_rows(model: WindowedModel) -> list[tuple[str, ...]]:
    kinds = model.conversation, model.summaries
    shares = {
        "conversation alone": model.conversation.share,
        "with summaries, each kind against its own": sum(kind.repeated for kind in kinds)
        / sum(kind.sent for kind in kinds),
        "with summaries, in order of arrival": model.everything.share,
    }
    return [
        (
            f"Repeated prefix, {name}",
            f"{share:.1%}",
            f"at least {TARGET_REPEATED:.0%}",
            verdict(share >= TARGET_REPEATED),
        )
        for name, share in shares.items()
    ]


def _prompt_note(model: WindowedModel) -> str:
    return (
        f"{model.conversation.requests:,} requests for replies and {model.summaries.requests:,} "
        f"for summaries; the largest took {model.largest:,} tokens with its reply."
    )
