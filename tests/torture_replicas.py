"""The same work and checks as torture.py, on three replicas and a real PostgreSQL."""

import asyncio
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from statistics import median

import grpc
from postgres_support import ordinary_user, own_postgres
from replica_support import query, replicas
from support import agent_file, with_tools
from torture import (
    CLIENTS,
    RUNNERS,
    SAFE,
    TOOLS,
    UNSAFE,
    WORKFLOWS,
    Torture,
    main,
    until_the_server_dies,
)
from turn_support import of_kind
from workflow_support import line, workflow_file

from treadle.testing import eventually

ORPHAN_SECONDS = 10
FAULTS = ("kill", "kill", "long pause", "short pause", "database crash", "database restart")
TICK = {
    "enabled": True,
    "cron": "@every 1s",
    "skip_if_running": False,
    "variables": {"input": "tick"},
}
FILES = {
    **with_tools(TOOLS, *SAFE, *UNSAFE, llm={"max_context_tokens": 4000}),
    **WORKFLOWS,
    "agents/ticker.yaml": agent_file("ticker", "Tick.", rom="none"),
    "workflows/tick.yaml": workflow_file("tick", line("ticker"), schedule=TICK),
    "treadle.yaml": "scheduler: {history: 10000}",
}
FILES["agents/default.yaml"] = FILES["agents/support.yaml"].replace("support", "default")
_ITS_NUMBER = """
    SELECT objid::bigint FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE application_name = %s AND locktype = 'advisory' AND mode = 'ExclusiveLock'
        AND (classid::bigint << 32) + objid::bigint = replica_lock(objid::bigint)
"""
_OPEN = "number IN (SELECT id_session FROM turns WHERE outcome IS NULL)"


class ReplicaTorture(Torture):
    """Every call goes to a replica that is picked at random, while faults follow each other."""

    # A failed write fails a turn without a key, and a failed call takes its batch with it.
    unkeyed_ends = ("completed", "interrupted", "failed", "cancelled")

    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        self.servers, self.picks = [], self.dice("picks")
        self.takeovers, self.faults, self.old_clients = [], Counter(), []

    @property
    def server(self):
        return self.picks.choice(self.servers)

    async def run(self, kills, report=lambda text: None):
        env = {"EFFECTS": str(self.effects), "TREADLE_TOOLS_PERMISSIONS_TIMEOUT_SECONDS": "3600"}
        self.effects.touch()
        with own_postgres(is_durable=True) as self.postgres:
            url = ordinary_user(self.postgres.url)
            async with (
                self.model,
                replicas(self.folder, url, FILES, 3, env=env, model=self.model) as self.servers,
            ):
                async with asyncio.TaskGroup() as load:
                    clients = [partial(self.send, n) for n in range(CLIENTS)]
                    clients += [partial(self.run_workflows, n) for n in range(RUNNERS)]
                    tasks = [load.create_task(persist(work)) for work in (self.operate, *clients)]
                    for number in range(kills):
                        await self.strike(number)
                        if (number + 1) % 10 == 0:
                            report(f"{number + 1} faults, {len(self.jobs)} turns")
                    for task in tasks:
                        task.cancel()
                figures = await self.finish_and_check()
        return {"seed": self.seed, **self.faults, **figures}

    async def reply(self, request):
        return "Tock." if request.system.startswith("Tick.") else await super().reply(request)

    async def strike(self, number):
        dice = self.dice(f"fault {number}")
        order = self.dice(f"round {number // len(FAULTS)}").sample(FAULTS, len(FAULTS))
        fault, victim = order[number % len(FAULTS)], dice.choice(self.servers)
        await asyncio.sleep(dice.uniform(0.3, 1.5))
        self.faults[fault] += 1
        if fault.startswith("database"):
            await asyncio.to_thread(self.postgres.stop, crash=fault == "database crash")
            await asyncio.sleep(dice.uniform(0, 1.5))
            await asyncio.to_thread(self.postgres.start)
        else:
            (replica,) = (await eventually(lambda: query(victim, _ITS_NUMBER, victim.name)))[0]
            victim.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            if fault == "short pause":  # about as long as its lease, so that it may go either way
                await asyncio.sleep(dice.uniform(3, 6))
            else:
                await self.time_takeover(victim, replica)
            if fault == "kill":
                await victim.process.wait()
                self.old_clients.append(victim.client)
                await victim.start()
            else:
                victim.process.send_signal(signal.SIGCONT)
        self.check_effects()
        self.check_and_clear_log()

    async def time_takeover(self, victim, replica):
        """Until each session in which it had an open turn has gone on."""
        began = time.monotonic()
        ask = partial(asyncio.to_thread, query, victim)
        orphans = await ask(f"SELECT number FROM sessions WHERE holder = %s AND {_OPEN}", replica)
        stalled = f"SELECT number, last_seq FROM sessions WHERE number = ANY(%s) AND {_OPEN}"
        last_own = {}
        while time.monotonic() - began < ORPHAN_SECONDS:
            held = await ask(f"{stalled} AND holder = %s", [n for (n,) in orphans], replica)
            last_own |= dict(held)
            if not held and not set(await ask(stalled, list(last_own))) & last_own.items():
                self.takeovers += [time.monotonic() - began] * bool(orphans)
                return
            await asyncio.sleep(0.05)
        raise AssertionError(f"orphaned turns stood still for {ORPHAN_SECONDS} s: {last_own}")

    async def operate(self):
        while True:
            try:
                await super().operate()
            except grpc.aio.AioRpcError as error:  # it was decided, and the answer was lost
                if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                    raise

    def check_and_clear_log(self):
        for server in self.servers:
            signs = re.search(r"(Traceback| at=\[).{0,2000}", server.log, re.DOTALL)
            assert not signs, server.log[max(signs.start() - 1000, 0) : signs.end()]
        self.model.requests.clear()

    async def finish_and_check(self):
        for server in self.servers:
            await eventually(partial(is_healthy, server))
        entries, runs = await self.finish_work()
        for server in self.servers:
            assert await server.stop() == 0
        for client in self.old_clients:
            await client.aclose()
        self.check_and_clear_log()
        ask = partial(query, self.servers[0])
        ticks = "SELECT id_session FROM turns JOIN runs USING (id) WHERE workflow = 'tick'"
        ((under,),) = ask(f"SELECT count(*) FROM sessions WHERE root > 0 AND root NOT IN ({ticks})")
        assert under == len(of_kind(entries, "stepping")), "a step has a second session"
        keys = ask("SELECT idempotency_key FROM turns JOIN runs USING (id) WHERE workflow = 'tick'")
        slots = Counter(key.split(":", 2)[2] for (key,) in keys)
        assert max(slots.values()) == 1, "a slot ran twice"
        assert slots.keys() <= {cause for (cause,) in ask("SELECT cause FROM firings")}
        steps = ask(f"SELECT count(*) FROM sessions WHERE root IN ({ticks}) GROUP BY root")
        assert set(steps) == {(1,)}, "a slot's step ran twice"
        return self.figures(entries, runs) | {
            "schedule slots run": len(slots),
            "takeovers timed": len(self.takeovers),
            "takeover ms, median": int(median(self.takeovers) * 1000),
            "takeover ms, longest": int(max(self.takeovers) * 1000),
        }


async def is_healthy(server):
    with suppress(grpc.aio.AioRpcError):
        return await server.agents()


async def persist(work):
    """As a client does that is told UNAVAILABLE."""
    while True:
        await until_the_server_dies(work())
        await asyncio.sleep(0.05)


if __name__ == "__main__":
    main(ReplicaTorture)
