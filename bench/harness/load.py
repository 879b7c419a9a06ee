"""The load generator. A turn that fails, or is answered wrongly, ends the benchmark."""

import asyncio
import os
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from bench.harness import machine, script
from bench.harness.contenders import Ask, Contender
from bench.harness.fake_model import FakeModel

COLUMNS = ("CPU ms a turn", "Of it deferred", "Server busy", "Load busy", "Model busy", "Limit")
TIMED_TURNS = 20  # around the one that is asked for
LEGEND = (
    "Busy is the share of one core; load and model share theirs. The limit is what was at least "
    "85% busy, or else waiting: for the disk, for a slow model, or for each other."
)

_SATURATED = 0.85
_IDLE_SECONDS = 2


@dataclass(frozen=True)
class Load:
    plot: script.Plot = "plain"
    is_streamed: bool = False
    sessions: int = 16  # at once
    turns: int = 10  # in each


LOADS = {
    "unary": Load(),
    "streamed": Load(is_streamed=True),
    "tools": Load("tools"),
    "crowd": Load("slow", sessions=256, turns=4),
}


@dataclass(frozen=True)
class Sample:
    turns: int
    answering_seconds: float  # until the last answer; the next three are CPU time within that
    server_seconds: float
    load_seconds: float
    model_seconds: float
    deferred_seconds: float  # the server's CPU time after it, until it was quiet

    @property
    def turns_per_second(self) -> float:
        return self.turns / (self.answering_seconds + self.deferred_seconds)

    @property
    def cpu_ms_per_turn(self) -> float:
        return 1000 * (self.server_seconds + self.deferred_seconds) / self.turns


async def converse(ask: Ask, session: str, turns: range) -> int:
    """Returns how many turns it took."""
    for turn in turns:
        answer = await ask(session, script.question(session, turn))
        if answer != script.answer(session, turn):
            raise RuntimeError(f"Turn {turn} of session {session} was answered with {answer!r}")
    return len(turns)


async def warm_up(servers: Sequence[Contender], load: Load) -> None:
    """Opens their connections and loads their code. Then learns what each uses when idle."""

    async def rest(server: Contender) -> None:
        await machine.until_quiet(server.pid)
        before = machine.cpu_seconds(server.pid)
        await asyncio.sleep(_IDLE_SECONDS)
        server.idle_share = (machine.cpu_seconds(server.pid) - before) / _IDLE_SECONDS

    for server in servers:
        await _users(server, replace(load, turns=1 if load.plot == "slow" else 3), seconds=0)
    await asyncio.gather(*(rest(server) for server in servers if server.pid))


async def measure(server: Contender, model: FakeModel, load: Load, seconds: float) -> Sample:
    """Each user holds one whole session after another, and begins none after `seconds`."""
    return await _timed(server, model, _users(server, load, seconds), load.is_streamed)


async def measure_turn(server: Contender, model: FakeModel, number: int) -> Sample:
    """The TIMED_TURNS around that turn of one session, with nothing else going on."""
    session, first = script.new_session("plain"), number - TIMED_TURNS // 2
    await converse(server.unary, session, range(first))
    if server.pid:
        await machine.until_quiet(server.pid)
    timed = converse(server.unary, session, range(first, first + TIMED_TURNS))
    return await _timed(server, model, timed, is_streamed=False)


def cells(rounds: Sequence[Sample]) -> tuple[str, ...]:
    """For COLUMNS."""
    server, load, model = (
        median(getattr(each, f"{part}_seconds") / each.answering_seconds for each in rounds)
        for part in ("server", "load", "model")
    )
    limit = "server" if server >= _SATURATED else "waiting"
    return (
        f"{median(each.cpu_ms_per_turn for each in rounds):.2f}",
        f"{median(1000 * each.deferred_seconds / each.turns for each in rounds):.2f}",
        *(f"{share:.0%}" for share in (server, load, model)),
        "LOAD AND MODEL" if load + model >= _SATURATED else limit,
    )


async def _users(server: Contender, load: Load, seconds: float) -> int:
    ask, end = server.streamed if load.is_streamed else server.unary, time.perf_counter() + seconds

    async def user() -> int:
        turns = 0
        while not turns or time.perf_counter() < end:
            turns += await converse(ask, script.new_session(load.plot), range(load.turns))
        return turns

    async with asyncio.TaskGroup() as group:
        users = [group.create_task(user()) for _ in range(load.sessions)]
    return sum(each.result() for each in users)


async def _timed(
    server: Contender, model: FakeModel, work: Awaitable[int], is_streamed: bool
) -> Sample:
    def clocks() -> list[float]:
        pids = server.pid, os.getpid(), model.pid
        return [time.perf_counter(), *(machine.cpu_seconds(pid) if pid else 0 for pid in pids)]

    machine.pin_load(os.getpid())
    earlier, began = await model.counts(), clocks()
    turns = await work
    answered = clocks()
    if server.pid:
        await machine.until_quiet(server.pid)
    waited, used, *_ = (end - start for start, end in zip(answered, clocks(), strict=True))
    counts = await model.counts() - earlier
    if counts["refusals"] or counts["answers"] != turns or counts["streamed"] < turns * is_streamed:
        raise RuntimeError(f"For {turns} turns of {server.name}, the model counted {dict(counts)}")
    spent = (end - start for start, end in zip(began, answered, strict=True))
    return Sample(turns, *spent, deferred_seconds=max(0, used - server.idle_share * waited))
