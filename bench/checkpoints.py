"""The time to read what a session is restored from: from the database, or with Valkey's help."""

import secrets
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.harness import machine
from bench.harness.table import Table
from treadle.app import running
from treadle.core.entries import Question
from treadle.spec.settings import load_settings
from treadle.testing import ScriptedModel, eventually

sys.path.append(str(machine.CHECKOUT / "tests"))
from postgres_support import ordinary_user, postgres_server
from support import agent_file
from valkey_support import Valkey, own_valkey

TURNS = (12, 100, 400)
READS = 31
_AGENT = agent_file("default", "Be brief.")


async def run() -> Table:
    with TemporaryDirectory() as name, own_valkey(Path(name)) as valkey, postgres_server() as url:
        stores = {"SQLite": "", "PostgreSQL": ordinary_user(url)}
        rows = [
            (store, *row)
            for store, address in stores.items()
            for row in await _measure(Path(name, store), address, valkey)
        ]
    return Table(
        "Restoring a session",
        ("Store", "Entries", "Database ms", "Checkpoint ms"),
        rows,
        [f"Medians of {READS} reads each, in turns. Both servers are on this machine, and warm."],
    )


async def _measure(root: Path, database: str, valkey: Valkey) -> list[tuple[str, ...]]:
    (root / "agents").mkdir(parents=True)
    (root / "agents/default.yaml").write_text(_AGENT)
    rows = []
    async with ScriptedModel() as model:
        model.otherwise = "A reply of some length. " * 20
        environ = {
            "OPENAI_BASE_URL": model.url,
            "TREADLE_LLM_PROVIDER": "openai",
            "TREADLE_LLM_MAX_CONTEXT_TOKENS": "1000000",  # so that nothing is folded
            "TREADLE_DB_KEY": secrets.token_hex(32),
            "TREADLE_DATABASE": database,
            "TREADLE_STORAGE_VALKEY_URL": valkey.url,
        }
        async with running(load_settings(root, environ=environ)) as engine:
            store = engine.sessions.store
            for turns in TURNS:
                valkey.client.flushall()
                for _ in range(turns):
                    asked = "ada", f"s{turns}", "default", Question("And then?")
                    await (turn := await engine.runtime.submit(*asked, watched=False)).wait()
                    model.requests.clear()
                await eventually(lambda: valkey.keys("checkpoint"))
                session = await engine.sessions.get(turn.session)
                times: tuple[list[float], ...] = [], []
                for _ in range(READS):
                    ways = store.entries(session, session.restore_from), store.restoring(session)
                    for way, taken in zip(ways, times, strict=True):
                        began = time.perf_counter()
                        entries = [each async for each in way]
                        taken.append((time.perf_counter() - began) * 1000)
                rows.append((f"{len(entries):,}", *(f"{median(each):.1f}" for each in times)))
    return rows
