"""treadle db copy."""

import asyncio
import os
import secrets
import signal
from base64 import b64decode
from contextlib import closing

import pytest
from cli_support import Treadle, client_of
from graph_support import remembering
from import_support import files_in
from postgres_support import PASSWORD
from replica_support import database, everything_in, query
from support import agent_file, history, journal, one_agent, open_store, weave, with_tools
from tasks_support import with_board
from workflow_support import line, workflows
from workspace_support import content, upload

from treadle._proto.loom.v1 import artifact_pb2
from treadle.core.errors import StartupError
from treadle.spec.storage import PostgresSpec
from treadle.store import opening
from treadle.store.keys import DatabaseKey
from treadle.store.postgres import moving
from treadle.store.postgres.address import address_of
from treadle.store.postgres.catalogue import tables_in
from treadle.store.postgres.migrating import bring_up
from treadle.store.postgres.moving_plan import DERIVED, plan
from treadle.store.postgres.visiting import transaction
from treadle.testing import Reply, call, eventually

pytestmark = [pytest.mark.slow, pytest.mark.sqlite_only]
TOOL = "import treadle\n@treadle.tool(requires_approval=True)\ndef refund():\n    return 'paid'\n"
SCHEDULE = "schedule: {enabled: true, cron: '0 0 1 1 *', variables: {input: Go}}\n"
KEY = DatabaseKey("5a" * 32, "the test")


@pytest.fixture(scope="module")
def url():
    with database() as found:
        yield found


@pytest.fixture
def env():
    return {"TREADLE_STORAGE_POSTGRES_SCHEMA": f"test_{secrets.token_hex(8)}"}


def commands_on(server):
    return Treadle(server.env | {"TREADLE_DATA": str(server.data)}, server.root)


def has_tables(server, url):
    with transaction(address(url, server.env)) as db:
        return bool(
            db.execute(
                "SELECT 1 FROM pg_tables WHERE schemaname = ?", [schema(server.env)]
            ).rowcount
        )


def schema(env):
    return env["TREADLE_STORAGE_POSTGRES_SCHEMA"]


def address(url, env):
    return address_of(PostgresSpec(dsn=url, schema=schema(env)))


@pytest.mark.parametrize("indexes", ["true", "false"])
async def test_everything_goes_on_in_postgres(serve, model, url, env, indexes):
    files = with_tools(TOOL, "refund") | workflows(relay=line("plain", "plain"))
    files["workflows/relay.yaml"] += SCHEDULE
    files |= remembering("keeper", enable_extraction=False) | {
        "agents/planner.yaml": with_board("planner")
    }
    files |= {"agents/plain.yaml": agent_file("plain", "First.")}
    files["agents/librarian.yaml"] = agent_file(
        "librarian", knowledge={"folders": [{"path": "notes"}]}
    )
    files["notes/tea.md"] = "# Tea\nOolong steeps for four minutes.\n"
    files["treadle.yaml"] = "embedding: {provider: openai}"
    server = await serve(files, env=env | {"TREADLE_STORAGE_POSTGRES_SEARCH_INDEXES": indexes})
    treadle, noise = client_of(server), os.urandom(1_200_000)
    model.will("Canary \0 \x01 é.", call("refund"), Reply("Never.", hold=asyncio.Event()))
    model.otherwise = "OK."
    await weave(server, "An heirloom", session_id="kept", agent_id="plain")
    waiting = await server.client.start("Refund", session="asks", agent="support")
    await eventually(lambda: len(model.requests) == 2)
    running = await server.client.start("Hi", session="open", agent="plain")
    await eventually(lambda: len(model.requests) == 3)
    binary = await upload(server, "noise.bin", noise)
    await upload(server, "note.txt", b"A canary about zeppelins")
    await server.save("agents/plain.yaml", agent_file("plain", "Second."))
    for words in (
        ("agents", "rollback", "plain"),
        ("memory", "add", "A canary lives in Oslo", "--entity", "Oslo", "--agent", "keeper"),
        ("tasks", "add", "Feed the canary", "--board", "home"),
        ("documents", "index", "librarian"),
        ("schedules", "trigger", "relay"),
        ("sessions", "search", "heirloom"),
    ):
        await treadle(*words)
    await weave(server, "Hi", session_id="gone", agent_id="plain")
    await treadle("sessions", "delete", "gone", "--yes")
    made = await treadle("keys", "create", "--user", "default-user", "--role", "operator", "--json")
    server.env["TREADLE_TOKEN"] = made.json["token"]

    async def shown():
        listings = "usage", "keys", "schedules", "tasks boards", "agents history plain"
        listings += "memory list --agent keeper", "memory entities --agent keeper"
        return [(await client_of(server)(*each.split(), "--json")).json for each in listings]

    before, offline = await shown(), commands_on(server)
    assert "Stop it first" in (await offline("db", "copy", "--to", url, status=1)).err
    await server.stop(signal.SIGKILL)
    with open_store(server) as db:
        (last_number,) = db.execute(
            "SELECT seq FROM sqlite_sequence WHERE name = 'sessions'"
        ).fetchone()
    source = files_in(server.data)

    copied = await offline("db", "copy", "--to", url)

    assert "Every row read back the same" in copied.out and "Verifying: " in copied.err
    assert files_in(server.data) == source and PASSWORD not in copied.out + copied.err
    assert "is not empty" in (await offline("db", "copy", "--to", url, status=1)).err
    server.env["TREADLE_DATABASE"] = url
    assert "anary" not in everything_in(server)
    assert "is sound" in (await commands_on(server)("db", "verify")).out
    model.will(Reply("Resumed.", hold=(resume := asyncio.Event())))
    await server.start()
    assert await shown() == before
    resume.set()
    treadle = client_of(server)
    assert (await server.client.wait(running.id)).text == "Resumed."
    assert "resumed" in [entry["kind"] for entry in await journal(server, "open")]
    await treadle("approvals", "approve", (await treadle("approvals", "--json")).json[0]["id"])
    assert (await server.client.wait(waiting.id)).text == "OK."
    await server.client.ask("And now?", agent="plain", session="kept")
    assert "First." in model.requests[-1].system and len(await history(server, "kept")) == 4
    await server.client.ask("Hi", agent="plain", session="new")
    assert query(server, "SELECT number FROM sessions WHERE id = 'new'") == [(last_number + 1,)]
    assert b64decode(await content(server, binary, encoding="base64")) == noise
    await treadle("schedules", "trigger", "relay")
    await treadle("tasks", "add", "Another", "--board", "home")
    await treadle("memory", "add", "Likes tea", "--entity", "Tea", "--agent", "keeper")
    assert "Oslo" in (await treadle("memory", "search", "lives", "--agent", "keeper")).out
    await treadle("documents", "index", "librarian")
    assert "Oolong" in (await treadle("documents", "search", "librarian", "steeps")).out
    if indexes == "true":
        assert "kept" in (await treadle("sessions", "search", "heirloom")).out
        search = artifact_pb2.SearchArtifactsRequest(query="zeppelins")
        await eventually(lambda: query(server, "SELECT 1 FROM memory_texts_vectors"))
        assert len((await server.client.loom.SearchArtifacts(search)).artifacts) == 1
    await server.stop()
    del server.env["TREADLE_DATABASE"]
    assert "Name it with --database" in (await commands_on(server)("db", "stats", status=1)).err


async def test_a_copy_that_is_killed_leaves_nothing_and_can_be_run_again(serve, model, url, env):
    server = await serve(one_agent(), env=env)
    await server.stop()
    with open_store(server) as db:
        db.execute(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30000) "
            "INSERT INTO audit SELECT i, 1, '', '', '', 'x', '', 'ok', '' FROM n"
        )
    treadle = commands_on(server)

    async with treadle.started("db", "copy", "--to", url) as process:
        assert b"Copying: " in await process.stderr.readline()
    assert process.returncode == -signal.SIGKILL and not has_tables(server, url)

    assert (await treadle("db", "copy", "--to", url, "--json")).json["rows"]["audit"] == 30_000


def test_every_table_is_copied_or_known_to_be_derived(tmp_path, url, env):
    where = address(url, env)
    with (
        closing(opening.open_for_writing(tmp_path / "db", None)) as source,
        transaction(where) as db,
    ):
        bring_up(db.raw, where, lambda is_new: KEY)
        copied = {table.name for table in plan(source, db)}
        names = {name for (name,) in source.execute("SELECT name FROM sqlite_master")}
        assert {"entries", "memories", "tasks"} <= copied <= tables_in(db).keys()
        assert names >= DERIVED

        for change in ("CREATE TABLE novel (a)", "ALTER TABLE audit ADD novel"):
            source.executescript(f"BEGIN; {change}")
            with pytest.raises(StartupError, match=r"no place for .*novel"):
                plan(source, db)
            source.rollback()
        db.rollback()


def test_a_row_that_reads_back_changed_undoes_the_copy(tmp_path, url, env, monkeypatch):
    with closing(opening.open_for_writing(path := tmp_path / "db", KEY)) as source:
        source.execute("INSERT INTO good_files VALUES ('a', x'01')")
    make_store, where = moving._make_store, address(url, env)

    def faulty(target, *arguments):
        make_store(target, *arguments)
        target.sealer.seal = lambda value, seal=target.sealer.seal: seal(value + b"!")

    monkeypatch.setattr(moving, "_make_store", faulty)
    with pytest.raises(StartupError, match="good_files did not read back"):
        moving.move(path, KEY, where, bytes, lambda *progress: None)
    monkeypatch.undo()
    assert moving.move(path, KEY, where, bytes, lambda *progress: None).rows["good_files"] == 1
