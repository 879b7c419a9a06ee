"""The contract suite on both of our stores, and a store from another package."""

import os
import secrets
import subprocess
import sys
from hashlib import sha256

import pytest
from support import ROOT, agent_file, ask
from test_docs import examples

from treadle._proto.loom.v1 import graph_memory_pb2
from treadle._proto.treadle.v1 import status_pb2
from treadle.spec.storage import PostgresSpec
from treadle.store.keys import DatabaseKey
from treadle.store.sqlite import SqliteDatabase
from treadle.testing import ServerExited, StoreContract

KEY = DatabaseKey(secrets.token_hex(32), "the test")


class TestSqlite(StoreContract):
    seeds, steps = [0], 50  # against itself, which shows that a history rests on its seed alone

    def open(self, folder):
        return SqliteDatabase(folder / "treadle.db", KEY)


@pytest.fixture(scope="module")
def url():
    from replica_support import database

    with database() as found:
        yield found


@pytest.mark.slow
class TestPostgres(StoreContract):
    seeds, steps, search_indexes = range(6), 300, False

    @pytest.fixture(autouse=True)
    def address(self, url):
        self.url, self.salt = url, secrets.token_bytes()

    def open(self, folder):
        from treadle.store.postgres.database import PostgresDatabase

        schema = f"test_{sha256(self.salt + bytes(folder)).hexdigest()[:16]}"
        spec = PostgresSpec(dsn=self.url, schema=schema, search_indexes=self.search_indexes)
        return PostgresDatabase(spec, lambda _: KEY)


class TestPostgresWithIndexes(TestPostgres):
    seeds, search_indexes = [6], True


@pytest.mark.slow
def test_the_rest_of_the_testing_package_needs_no_pytest():
    check = "import sys; from treadle.testing import *; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.fixture
def installed(tmp_path):
    """The variables of a server that has the manual's store, and two broken ones."""
    (site := tmp_path / "site").mkdir()
    (site / "vault.py").write_text(examples(ROOT / "docs" / "plugins.md")[0]["vault.py"])
    (site / "broken.py").write_text("def leaky(options): raise OSError(options.url)")
    (info := site / "vault-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vault\nVersion: 1.0\n")
    points = "[treadle.stores]\nvault = vault:Vault\nleaky = broken:leaky\nodd = builtins:repr"
    (info / "entry_points.txt").write_text(points)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "TREADLE_DATABASE": f"vault://{tmp_path}/vault.db"}


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_a_server_runs_on_a_store_from_another_package(serve, model, installed):
    memory = {"graph_memory": {"enable_extraction": False}}
    files = {
        "agents/a.yaml": agent_file(memory=memory),
        "treadle.yaml": "embedding: {provider: openai}",
    }
    server = await serve(files, env=installed)
    model.otherwise = "Noted."
    await ask(server, "I keep bees.", session="s")
    await server.client.graph.Remember(graph_memory_pb2.RememberRequest(content="Sells honey"))
    await server.restart()
    await ask(server, "Any honey?", session="s")
    seen = "".join(model.requests[-1].texts)
    assert "I keep bees." in seen and "Sells honey" in seen
    status = await server.client.status.GetStatus(status_pb2.GetStatusRequest())
    assert not status.problems and not (server.data / "treadle.db").exists()
    assert "Traceback" not in server.log and "error" not in server.log.lower()


@pytest.mark.slow
@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("env", "said"),
    [
        (
            {"TREADLE_DATABASE": "absent://me:hunter2@x"},
            "postgresql://, leaky://, odd://, vault://",
        ),
        ({"TREADLE_DATABASE": "leaky://me:hunter2@x"}, "did not open (OSError)"),
        ({"TREADLE_DATABASE": "odd://me:hunter2@x"}, "gave no treadle.plugins.Database"),
        ({"TREADLE_STORAGE_POSTGRES_SCHEMA": "mine"}, "storage.postgres.schema"),
    ],
)
async def test_a_store_that_cannot_be_used_stops_the_start(serve, installed, env, said):
    with pytest.raises(ServerExited) as raised:
        await serve({}, env=installed | env)
    assert said in str(raised.value) and "hunter2" not in str(raised.value)
