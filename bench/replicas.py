"""Turns a second on PostgreSQL with one replica and two, and what a turn costs the database."""

import asyncio
import itertools
import os
import secrets
import sys
import time
from contextlib import AsyncExitStack, suppress
from statistics import median
from typing import NamedTuple

import psutil
import psycopg

from bench.harness import contenders, load, machine, script
from bench.harness.calls import weave
from bench.harness.fake_model import FakeModel, fake_model
from bench.harness.table import Table
from treadle.testing import Server

sys.path.append(str(machine.CHECKOUT / "tests"))
from postgres_support import Postgres, ordinary_user, own_postgres

ROUNDS, WAVES = 3, 4
_LOAD = load.LOADS["unary"]
_TURNS = WAVES * _LOAD.sessions * _LOAD.turns
_SETTINGS = ("shared_preload_libraries=pg_stat_statements", "pg_stat_statements.track=all")
_COUNTS = """
    SELECT sum(calls) FILTER (WHERE toplevel), sum(calls) FILTER (WHERE NOT toplevel),
        pg_current_wal_lsn() - '0/0'
    FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'
"""
_COLUMNS = (
    *("Replicas", "Turns/s", "Range", "Replica CPU ms", "PostgreSQL CPU ms"),
    *("Statements", "Within those", "WAL KB"),
)


class Sample(NamedTuple):
    """All but the first are for one turn."""

    turns_per_second: float
    replica_cpu_seconds: float
    database_cpu_seconds: float
    statements: float
    nested_statements: float
    wal_bytes: float


async def run() -> Table:
    machine.unpin(os.getpid())
    with machine.scratch_folder() as folder:
        folder.chmod(0o755)
        with own_postgres(under=folder, is_durable=True, settings=_SETTINGS) as postgres:
            with psycopg.connect(postgres.url, autocommit=True) as db:
                db.execute("CREATE EXTENSION pg_stat_statements")
                version = db.info.parameter_status("server_version")
            async with fake_model() as model:
                machine.unpin(model.pid)
                rows = [_row(count, await _measure(postgres, model, count)) for count in (1, 2)]
    notes = [
        f"Medians of {ROUNDS} rounds of {_TURNS} unary turns: "
        f"{_LOAD.sessions} sessions at a time, {_LOAD.turns} turns each. "
        "With two replicas, each turn goes to the other one than the session's last.",
        "The figures after the range are for one turn, and count the replicas' own chores.",
        f"PostgreSQL {version} on loopback, with fsync, row-level security and no search index.",
        f"Nothing is pinned: replicas, database, load and model share {os.cpu_count()} cores.",
    ]
    return Table("Replicas", _COLUMNS, rows, notes)


async def _measure(postgres: Postgres, model: FakeModel, count: int) -> list[Sample]:
    env = contenders.model_variables(model) | {
        "TREADLE_DATABASE": ordinary_user(postgres.url),
        "TREADLE_DB_KEY": secrets.token_hex(32),
    }
    async with AsyncExitStack() as stack:
        folder, servers = stack.enter_context(machine.scratch_folder()), []
        for _ in range(count):
            server = Server(folder, env=env, http=True)
            server.write(
                "agents/assistant.yaml", contenders.agent_file("assistant", script.SYSTEM_PROMPT)
            )
            servers.append(await stack.enter_async_context(server))
        return [await _round(postgres, servers) for _ in range(1 + ROUNDS)][1:]


async def _round(postgres: Postgres, servers: list[Server]) -> Sample:
    async def user() -> None:
        order = itertools.cycle(servers)
        for _ in range(WAVES):
            await load.converse(
                lambda session, text: weave(next(order).client, text, session=session),
                script.new_session(_LOAD.plot),
                range(_LOAD.turns),
            )

    def clocks() -> list[float]:
        with psycopg.connect(postgres.url) as db:
            counts = map(float, db.execute(_COUNTS).fetchone())
        own = sum(machine.cpu_seconds(server.process.pid) for server in servers)
        return [time.perf_counter(), own, _cpu_seconds_with_children(postgres.pid), *counts]

    before = clocks()
    await asyncio.gather(*(user() for _ in range(_LOAD.sessions)))
    seconds, *spent = (end - start for start, end in zip(before, clocks(), strict=True))
    return Sample(_TURNS / seconds, *(each / _TURNS for each in spent))


def _cpu_seconds_with_children(pid: int) -> float:
    parent = psutil.Process(pid)
    total = sum(parent.cpu_times()[:4])  # with those that have ended
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            total += machine.cpu_seconds(child.pid)
    return total


def _row(count: int, samples: list[Sample]) -> tuple[str, ...]:
    rates, middle = (
        [each.turns_per_second for each in samples],
        Sample(*map(median, zip(*samples, strict=True))),
    )
    return (
        str(count),
        f"{middle.turns_per_second:.0f}",
        f"{min(rates):.0f}-{max(rates):.0f}",
        f"{middle.replica_cpu_seconds * 1000:.2f}",
        f"{middle.database_cpu_seconds * 1000:.2f}",
        f"{middle.statements:.1f}",
        f"{middle.nested_statements:.1f}",
        f"{middle.wal_bytes / 1000:.1f}",
    )
