"""Kills a busy server at random moments, and then checks all that its clients were told.

The seed fixes the work and the pauses between kills. What a kill hits also depends on the machine.
"""

import argparse
import asyncio
import json
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

import grpc
from memory_support import is_summary, words
from support import journal, open_store, stream, weave, with_tools
from turn_support import (
    assert_valid,
    decide,
    events_of,
    of_kind,
    open_approvals,
    start,
    state,
    story,
    watch,
)
from workflow_support import line, workflows

from treadle.testing import Reply, ScriptedModel, Server, ServerExited, call, eventually

TOOLS = """
import asyncio, os
import treadle

async def work(tool, job, seconds):
    with open(os.environ["EFFECTS"], "a") as effects:
        effects.write(f"{tool} {job}\\n")
    await asyncio.sleep(seconds)
    return "fact " * 120

@treadle.tool(read_only=True)
async def look(job: str, seconds: float):
    return await work("look", job, seconds)

@treadle.tool
async def pay(job: str, seconds: float):
    return await work("pay", job, seconds)

@treadle.tool(requires_approval=True)
async def refund(job: str, seconds: float):
    return await work("refund", job, seconds)

@treadle.tool(on_unknown="ask")
async def ship(job: str, seconds: float):
    return await work("ship", job, seconds)
"""
SAFE, UNSAFE = ("look",), ("pay", "refund", "ship")
CLIENTS, RUNNERS = 6, 2
WORKFLOWS = workflows(
    errand=line(
        {"agent_id": "support", "prompt_template": "{{input}}-first"},
        {
            "agent_id": "fan",
            "prompt_template": "{{input}}",
            "hitl_gate": {"request_type": "review"},
        },
        {"agent_id": "support", "prompt_template": "{{input}}-last"},
    ),
    fan={
        "type": "parallel",
        "tasks": [{"agent_id": "support", "prompt": f"{{{{input}}}}-{n}"} for n in range(2)],
    },
)
LONGEST_LIFE_SECONDS = 1.0
SHARE_KILLED_WHILE_STARTING = 0.1
TURNS_OF_A_SESSION = 12


@dataclass
class Job:
    """One message, and what its sender has been told."""

    name: str
    session: str
    is_keyed: bool
    turn: str = ""
    events: list = field(default_factory=list)
    results: set = field(default_factory=set)
    answer: str = ""
    is_over: bool = False


def answer_to(name):
    return f"Answer to {name}: {words(40)}"


class Torture:
    unkeyed_ends = ("completed", "interrupted")

    def __init__(self, folder, seed):
        self.folder, self.seed, self.effects = folder, seed, folder / "effects"
        self.model = ScriptedModel()
        self.model.otherwise = self.reply
        self.jobs, self.decisions = [], {}
        self.plans = [self.plan(client) for client in range(CLIENTS)]
        self.batches = [[] for _ in range(CLIENTS)]
        self.runs = [[] for _ in range(RUNNERS)]
        self.takes_new_work = True

    def dice(self, subject):
        return random.Random(f"{self.seed} {subject}")

    async def run(self, kills, report=lambda text: None):
        env = {"EFFECTS": str(self.effects), "TREADLE_TOOLS_PERMISSIONS_TIMEOUT_SECONDS": "3600"}
        async with self.model:
            self.server = Server(self.folder / "project", self.model, scratch=self.folder, env=env)
            files = with_tools(TOOLS, *SAFE, *UNSAFE, llm={"max_context_tokens": 4000})
            for path, content in (files | WORKFLOWS).items():
                self.server.write(path, content)
            self.effects.touch()
            async with self.server:
                await self.server.stop()
                for number in range(1, kills + 1):
                    await self.live_and_die(self.dice(f"life {number}"))
                    self.check_effects()
                    if number % 25 == 0:
                        report(f"{number} kills, {len(self.jobs)} turns")
                figures = await self.finish_and_check()
        return {"seed": self.seed, "kills": kills, **figures}

    async def live_and_die(self, dice):
        server = self.server
        self.check_and_clear_log()
        if dice.random() < SHARE_KILLED_WHILE_STARTING:
            starting = asyncio.create_task(server.start())
            await eventually(lambda: "default model" in server.log, 60)  # the store opens next
            await asyncio.sleep(dice.uniform(0, 0.3))
            server.process.kill()
            with suppress(ServerExited):
                await starting
        else:
            await server.start()
            async with asyncio.TaskGroup() as load:
                for work in (self.operate(), *self.clients()):
                    load.create_task(until_the_server_dies(work))
                await asyncio.sleep(dice.uniform(0, LONGEST_LIFE_SECONDS))
                server.process.kill()
        assert await server.process.wait() == -signal.SIGKILL, server.log
        await server.stop()

    async def reply(self, request):
        if is_summary(request):
            return "The gist (msg:1)."
        name, step = position_in(request)
        dice = self.dice(f"{name} {step}")
        await asyncio.sleep(dice.uniform(0, 0.03))
        if step >= self.dice(name).randint(0, 2):
            pause = asyncio.Event()
            asyncio.get_running_loop().call_later(dice.uniform(0, 0.05), pause.set)
            return Reply(answer_to(name), hold=pause)
        tools = dice.choices(SAFE + UNSAFE, (3, 3, 1, 1), k=dice.randint(1, 3))
        calls = [
            call(tool, {"job": f"{name}/{step}/{index}", "seconds": round(dice.random() / 15, 3)})
            for index, tool in enumerate(tools)
        ]
        return Reply("Working on it.", calls)

    def plan(self, client):
        """Batches of messages, each sent at once to one session."""
        dice, numbers = self.dice(f"client {client}"), count()
        while True:
            batch = [next(numbers) for _ in range(dice.randint(1, 3))]
            session = f"s{client}-{batch[0] // TURNS_OF_A_SESSION}"
            yield [Job(f"job{client}-{number}", session, dice.random() < 0.75) for number in batch]

    async def send(self, client):
        while True:
            if all(job.is_over for job in self.batches[client]):
                if not self.takes_new_work:
                    return
                self.batches[client] = next(self.plans[client])
                self.jobs += self.batches[client]
            async with asyncio.TaskGroup() as batch:
                for job in self.batches[client]:
                    if not job.is_over:
                        batch.create_task(self.keyed(job) if job.is_keyed else self.unkeyed(job))

    async def run_workflows(self, runner):
        runs = self.runs[runner]
        while True:
            if not runs or runs[-1].is_over:
                if not self.takes_new_work:
                    return
                runs.append(Job(f"job-run{runner}-{len(runs)}", f"w{runner}-{len(runs)}", True))
            await self.keyed(runs[-1], "errand")

    def clients(self):
        return [*map(self.send, range(CLIENTS)), *map(self.run_workflows, range(RUNNERS))]

    async def keyed(self, job, agent=""):
        fields = {"session_id": job.session, "idempotency_key": job.name, "agent": agent}
        turn = await start(self.server, job.name, **fields)
        assert job.turn in ("", turn.id), f"{job.name} became a second turn"
        job.turn = turn.id
        async for event in watch(self.server, turn.id, job.events[-1].cursor if job.events else ""):
            job.events.append(event)
            job.is_over = event.HasField("ended")

    async def unkeyed(self, job):
        job.is_over = True  # whatever happens, as it is never sent again
        progress = stream(self.server, job.name, session_id=job.session)
        job.turn = dict(await progress.initial_metadata() or ()).get("turn-id", "")
        async for event in progress:
            if event.is_tool_completed:
                job.results.add((event.tool_call_id, event.tool_success))
            if event.HasField("partial_result"):
                job.answer = event.partial_content

    async def operate(self):
        while True:
            for approval in await open_approvals(self.server):
                verdicts = (
                    ("approved", "denied") if approval.tool == "refund" else ("done", "failed")
                )
                verdict = self.dice(approval.arguments_json).choices(verdicts, (3, 1))[0]
                verdict = "approved" if approval.tool == "workflow_gate" else verdict
                await decide(self.server, approval, verdict)
                self.decisions[approval.id] = verdict
            await asyncio.sleep(0.02)

    def check_and_clear_log(self):
        assert "Traceback" not in self.server.log and " at=[" not in self.server.log, (
            self.server.log
        )
        (self.folder / "server.log").write_bytes(b"")
        self.model.requests.clear()

    def check_effects(self):
        runs = Counter(tuple(line.split()) for line in self.effects.read_text().splitlines())
        twice = [run for run, times in runs.items() if run[0] in UNSAFE and times > 1]
        assert not twice, f"unsafe tools ran twice: {twice}"
        return runs

    async def finish_and_check(self):
        await self.server.start()
        entries, runs = await self.finish_work()
        assert await self.server.stop() == 0
        self.check_and_clear_log()
        with open_store(self.server) as database:
            under = database.execute("SELECT count(*) FROM sessions WHERE root > 0").fetchone()[0]
            assert under == len(of_kind(entries, "stepping")), "a step has a second session"
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert database.execute("PRAGMA cipher_integrity_check").fetchall() == []
        return self.figures(entries, runs)

    async def finish_work(self):
        """Returns every entry, and what the tools did."""
        server, self.takes_new_work = self.server, False
        async with asyncio.timeout(120), asyncio.TaskGroup() as last:
            operating = last.create_task(self.operate())
            await asyncio.gather(*self.clients())
            operating.cancel()
        journals = {}
        for session in dict.fromkeys(job.session for job in self.jobs):
            async with asyncio.timeout(30):
                reply = await weave(server, "job-last", session_id=session)
            assert reply.text == answer_to("job-last")
            journals[session] = await journal(server, session)
            assert_valid(journals[session])
        for job in self.jobs:
            await self.check_job(job, journals[job.session])
        entries = [entry for each in journals.values() for entry in each]
        for run in chain(*self.runs):
            entries += await self.check_run(run)
        stored = {entry["id"]: entry["verdict"] for entry in of_kind(entries, "decided")}
        assert self.decisions.items() <= stored.items(), "a decision was lost"
        runs = self.check_effects()
        check_calls(entries, runs)
        return entries, runs

    async def check_job(self, job, entries):
        questions = of_kind(entries, "queued") + of_kind(entries, "started")
        numbers = {entry["turn"] for entry in questions if entry["question"]["text"] == job.name}
        if job.turn:
            assert [f"{job.session}/{number}" for number in numbers] == [job.turn], job.name
        own = [entry for entry in entries if entry["turn"] in numbers]
        if job.is_keyed:
            assert story(job.events) == story(await events_of(self.server, job.turn)), job.name
            turn = job.events[-1].ended
            assert turn.answer == answer_to(job.name) or turn.error.cause == "crash_loop", turn
        elif own:
            results = {(e["call_id"], e["outcome"] == "ok") for e in of_kind(own, "tool_result")}
            assert job.results <= results, job.name
            assert own[-1]["outcome"] in self.unkeyed_ends, own[-1]
            assert not job.answer or job.answer == own[-2]["text"] == answer_to(job.name), job.name

    async def check_run(self, run):
        """Returns the entries of the run, and of all the turns under it."""
        entries, waiting = [], [run.session]
        while waiting:
            own = await journal(self.server, waiting.pop())
            assert len(of_kind(own, "started")) == len(of_kind(own, "ended")) == 1, (
                "a step ran twice"
            )
            begun, ended = ([e["step"] for e in of_kind(own, k)] for k in ("stepping", "stepped"))
            assert sorted(begun) == sorted(ended) == sorted(set(begun)), run.name
            waiting += [entry["session"] for entry in of_kind(own, "stepping")]
            entries += own
        turn = run.events[-1].ended
        assert turn.answer == answer_to(f"{run.name}-last") or turn.error.cause == "crash_loop", (
            turn
        )
        assert turn.model_calls == len(of_kind(entries, "reply")) + len(
            of_kind(entries, "side_call")
        )
        assert sum(entry["tool"] == "workflow_gate" for entry in of_kind(entries, "asked")) <= 1
        return entries

    def figures(self, entries, runs):
        keyed = Counter(state(job.events[-1].ended) for job in self.jobs if job.is_keyed)
        kinds, outcomes = (Counter(e.get(key) for e in entries) for key in ("kind", "outcome"))
        return {
            "entries": len(entries),
            "keyed turns": keyed.total(),
            "keyed turns completed": keyed["completed"],
            "keyed turns set aside": keyed["failed"],
            "unkeyed turns": len(self.jobs) - keyed.total(),
            "unkeyed turns interrupted": outcomes["interrupted"],
            "workflow runs": sum(map(len, self.runs)),
            "workflow runs completed": sum(
                bool(r.events[-1].ended.answer) for r in chain(*self.runs)
            ),
            "workflow steps": kinds["stepped"],
            "queued turns": kinds["queued"],
            "resumptions": kinds["resumed"],
            "unsafe calls run": sum(tool in UNSAFE for tool, _ in runs),
            "safe calls run again": sum(times > 1 for times in runs.values()),
            "outcomes unknown": outcomes["unknown"],
            "questions to people": kinds["asked"],
            "folds": kinds["folded"],
        }


def position_in(request):
    """The job that the model is asked about, and how many steps that has taken."""
    for message, text in zip(request.messages[::-1], request.texts[::-1], strict=True):
        if message["role"] == "user" and text.startswith("job"):
            return text, 2 if text == "job-last" else 0
        if calls := message.get("tool_calls"):
            name, step, _ = json.loads(calls[0]["function"]["arguments"])["job"].split("/")
            return name, int(step) + 1
    raise AssertionError(f"no question in {request.texts}")


def check_calls(entries, runs):
    """The journal and the world agree on what ran."""
    calls = {
        each["id"]: (each["name"], json.loads(each["arguments"])["job"])
        for reply in of_kind(entries, "reply")
        for each in reply.get("calls", ())
    }
    assert len(set(calls.values())) == len(calls), "a finished model call was made again"
    starts = Counter(calls[entry["call_id"]] for entry in of_kind(entries, "tool_started"))
    assert runs <= starts, f"tools ran before their start was stored: {runs - starts}"
    for result in of_kind(entries, "tool_result"):
        if result["text"].startswith("fact"):
            assert calls[result["call_id"]] in runs, result


async def until_the_server_dies(work):
    try:
        await work
    except* grpc.aio.AioRpcError as errors:
        for error in errors.exceptions:
            assert error.code() == grpc.StatusCode.UNAVAILABLE, error


def main(kind=Torture):
    parser = argparse.ArgumentParser(description=kind.__doc__)
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="treadle-torture-") as folder:
        torture = kind(Path(folder), options.seed)
        figures = asyncio.run(torture.run(options.kills, lambda text: print(text, flush=True)))
    for name, figure in figures.items():
        print(f"{name:28}{figure:>8,}")
    print(f"Every check passed, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
