"""The operator's commands, on a store in PostgreSQL."""

import asyncio
import os
import re
import secrets
import subprocess
import sys

import psycopg
import pytest
from cli_support import Treadle, client_of
from postgres_support import PASSWORD, free_port, ordinary_user, own_postgres
from replica_support import database, query, replicas
from support import ROOT, agent_file, history, one_agent, refused, weave
from workspace_support import content, upload

import treadle as package
from treadle._proto.loom.v1 import server_pb2
from treadle.cli import db_postgres
from treadle.doctor.postgres import judge
from treadle.spec.server import ServerSpec
from treadle.spec.storage import PostgresSpec
from treadle.store.postgres.address import address_of
from treadle.store.postgres.examining import examine
from treadle.testing import Server, ServerExited, eventually

pytestmark = pytest.mark.slow
SCHEMA = "TREADLE_STORAGE_POSTGRES_SCHEMA"


@pytest.fixture(scope="module")
def url():
    with database() as found:
        yield found


@pytest.fixture
async def server(tmp_path, model, url):
    """Not started yet."""
    env = {SCHEMA: f"test_{secrets.token_hex(8)}", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    server = Server(tmp_path / "project", model, scratch=tmp_path, env=env, database=url)
    server.write("agents/support.yaml", agent_file())
    model.otherwise = "OK."
    yield server
    await server.__aexit__()
    assert not list(tmp_path.rglob("treadle.db"))


def beside(server, **env):
    run = Treadle(server.env | {"TREADLE_DATA": str(server.data)} | env, server.root)

    async def without_password(*words, **options):
        result = await run(*words, **options)
        assert PASSWORD not in result.out + result.err
        return result

    return without_password


async def test_stats_verify_status_and_the_rpcs_tell_of_postgres(tmp_path, url):
    async with replicas(tmp_path, url, one_agent(), 3) as (server, _, third):
        server.model.otherwise, treadle = "OK.", beside(server)
        for session in "ab":
            await weave(server, "Hi", session_id=session, user="ann")
        await upload(server, "noise.bin", os.urandom(100_000))

        stats = (await treadle("db", "stats", "--json")).json
        assert stats["file_bytes"] > 100_000 and stats["path"].startswith("postgresql://")
        assert [stats["counts"][each] for each in ("sessions", "messages", "replicas")] == [2, 4, 3]
        assert "is sound: 2 sessions" in (await treadle("db", "verify")).out
        assert "Live replicas: 3" in (await treadle("doctor")).out
        await third.stop()
        shown = (await client_of(server)("status")).out
        assert "Replicas: 2 live" in shown and "in postgresql://" in shown and "free" not in shown
        config = await server.client.loom.GetServerConfig(server_pb2.GetServerConfigRequest())
        health = await server.client.loom.GetStorageStatus(server_pb2.GetStorageStatusRequest())
        assert (
            health.status.backend
            == config.storage.backend
            == server_pb2.STORAGE_BACKEND_TYPE_POSTGRES
        )
        assert config.storage.postgres.host == "127.0.0.1" and not config.storage.HasField("sqlite")
        assert PASSWORD not in f"{config}{health}{shown}{server.log}"

        query(server, "DELETE FROM entries WHERE id = (SELECT min(id) FROM entries)")
        assert '"a" of ann: entry 1 is missing' in (await treadle("db", "verify", status=1)).out
        query(server, "UPDATE artifact_chunks SET data = data || '\\x00'")
        damaged = await treadle("db", "verify", status=1)
        assert (
            "artifact_chunks.data does not decrypt" in damaged.out and "pg_restore" in damaged.err
        )


async def test_rekey_beside_a_server_and_a_wrong_key(server, tmp_path):
    await weave(await server.start(), "Hi", session_id="s")
    (file := tmp_path / "new.key").write_text("a new passphrase")
    rekey, treadle = ("db", "rekey", "--new-key-file", file), beside(server)

    await treadle(*rekey, "--dry-run")
    assert "every replica" in (await treadle(*rekey, "--yes")).err

    await weave(server, "Again", session_id="s")
    for words in (("db", "stats"), ("keys",), ("doctor",), (*rekey, "--yes")):
        result = await treadle(*words, status=1)
        assert "Wrong key" in result.out + result.err
    with pytest.raises(ServerExited, match="Wrong key"):
        await server.restart()
    server.env["TREADLE_DB_KEY"] = ""
    with pytest.raises(ServerExited, match="no database key"):
        await server.start()
    server.env["TREADLE_DB_KEY_FILE"] = str(file)
    assert len(await history(await server.start(), "s")) == 4


async def test_the_dump_that_backup_suggests_restores_to_a_working_store(server, model, tmp_path):
    async def run(command, url, status=0):
        env = {"PATH": f"{postgres.programs}:{os.defpath}"}
        process = await asyncio.create_subprocess_shell(
            command.replace("URL", url), cwd=server.root, env=env
        )
        assert await process.wait() == status

    with own_postgres() as postgres:
        first, second = ordinary_user(postgres.url), ordinary_user(postgres.url)
        server.env |= {"TREADLE_DATABASE": first, SCHEMA: "public"}
        await weave(await server.start(), "Hi", session_id="s")
        await weave(server, "Hi", session_id="s", user="ann")
        file, treadle = await upload(server, "note.txt", b"Kept."), beside(server)
        await client_of(server)("memory", "profile", "--set", "I like tea.")

        dump = (await treadle("db", "backup", "x.db", status=1)).err.partition("Run: ")[2].strip()
        await run("pg_dump --file plain.sql URL", first, status=1)
        await run("pg_dump --enable-row-security --file lacking.sql URL", first)
        assert "\tann\t" not in (server.root / "lacking.sql").read_text()
        await run(dump, first)
        said = (await treadle("db", "restore", "treadle.dump", status=1)).err
        await run(restore := said.partition("run: ")[2].strip(), second)
        said = (await treadle("db", "compact", status=1)).err
        await run(said.partition("run: ")[2].strip(), second)

        server.env["TREADLE_DATABASE"] = second
        await server.restart()
        await weave(server, "Again", session_id="s")
        await weave(server, "New", session_id="t")
        assert len(await history(server, "s")) == 4 and await content(server, file) == b"Kept."
        assert "is sound: 3 sessions" in (await beside(server)("db", "verify")).out
        assert query(server, "SELECT owner FROM sessions", scope="=ann") == [("ann",)]
        await server.stop()
    manual = (ROOT / "docs/data.md").read_text()
    assert dump == db_postgres.DUMP.format("treadle.dump") and dump in manual and restore in manual


async def test_keys_reach_the_store_however_it_is_named(server, url):
    assert "There is no store at postgresql://" in (await beside(server)("keys", status=1)).err
    assert "no store" in (await beside(server)("db", "verify", status=1)).err
    unnamed, create = beside(server, TREADLE_DATABASE=""), ("keys", "create", "--user", "ann")
    made = await unnamed(*create, "--database", url)
    assert "Made the new store postgresql://" in made.err
    server.env["TREADLE_TOKEN"] = made.out.strip()
    await weave(await server.start(), "Hi")

    for words in (create, ("db", "stats"), ("doctor",), ("serve", "--port", "0")):
        result = await unnamed(*words, status=1)
        assert "Name it with --database" in result.out + result.err
    assert "it is empty" in (await unnamed("db", "stats", "--database", "", status=2)).err
    server.write("treadle.yaml", f"storage: {{postgres: {{dsn: '{url}'}}}}")
    await unnamed("keys", "revoke", (await unnamed("keys", "--json")).json[0]["id"])
    with refused("UNAUTHENTICATED"):
        await weave(server, "Hi")


async def test_chat_and_embed_serve_from_postgres(server, url, monkeypatch):
    treadle = beside(server, TREADLE_PORT="0", TREADLE_HTTP_PORT="0")
    await treadle("keys", "create", "--user", "ann")

    chatted = await treadle("chat", "--serve", "-m", "Hi", "--session", "s")

    assert "OK." in chatted.out and "no port is opened" in chatted.err
    for name in server.env.keys() - {"TREADLE_DATABASE"}:
        monkeypatch.setenv(name, server.env[name])
    async with package.embed(server.root, data=server.data, database=url) as client:
        await client.ask("Again", session="s")
    assert query(server, "SELECT messages FROM sessions") == [(4,)]
    with pytest.raises(package.StartupError, match="Name it with"):
        await package.embed(server.root, data=server.data).__aenter__()


@pytest.mark.parametrize(
    ("form", "phrase"),
    [
        ("mysql://ann:{secret}@127.0.0.1:{port}/x", "not mysql://"),
        ("{secret}", "no PostgreSQL URL"),
        ("postgresql://ann:{secret}%zz@127.0.0.1:{port}/x", "no PostgreSQL URL"),
        ("postgresql://ann:a@{secret}@127.0.0.1:{port}/x", "not well formed"),
        ("postgresql://ann:{secret}/b@127.0.0.1:{port}/x", "not well formed"),
        ("postgresql://ann:{secret}@127.0.0.1:{port}/x", "Check that PostgreSQL runs"),
        ("postgresql://ann:{secret}@127.0.0.1:{port}/x?sslmode=maybe", "verify-full"),
        ("postgresql://{user}:{secret}@{place}", "Check the user and the password"),
        ("postgresql://{user}@{place}?password={secret}", "Check the user and the password"),
        ("postgresql://{user}:{password}@{place}_missing", "createdb"),
    ],
)
async def test_a_bad_address_is_explained_without_its_password(server, url, form, phrase):
    user, place = re.fullmatch(r"postgresql://(\w+):.*@(.*)", url).groups()
    bad = form.format(secret="s3cr3t", port=free_port(), user=user, place=place, password=PASSWORD)
    commands = [("db", "stats"), ("doctor",), ("serve", "--port", "0")]

    for words in commands if "runs" in phrase or "b@" in form else commands[:1]:
        result = await beside(server)(*words, "--database", bad, status=1)
        assert phrase in result.out + result.err and "s3cr3t" not in result.out + result.err


async def test_a_missing_extra_is_named(server):
    program = "import sys; sys.modules['psycopg'] = None; from treadle.cli import main; main()"
    for words in ("serve --port 0", "db stats", "keys --dir .", "doctor"):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", program, *words.split()),
            env=server.env,
            cwd=server.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        said = (await process.communicate())[0].decode()
        assert process.returncode == 1 and "'.[postgres]'" in said and "Traceback" not in said


async def test_looms_keys_name_the_database_and_its_password_expands_nowhere(server, url):
    given = psycopg.conninfo.conninfo_to_dict(url)
    keys = f"host: {given['host']}, port: {given['port']}, database: {given['dbname']}, user: {given['user']}"
    keys += f", password: '${{SECRET}}', schema: {(schema := server.env.pop(SCHEMA))}, pool: {{max_connections: 3}}"
    del server.env["TREADLE_DATABASE"]
    server.env |= {"SECRET": PASSWORD, "HARMLESS": "tea"}
    names = "SECRET", "TREADLE_DATABASE", "LOOM_STORAGE_POSTGRES_PASSWORD", "HARMLESS"
    for name in names:
        server.write(f"agents/{name}.yaml", agent_file(name.lower(), f"Say ${{{name}}}."))

    server.write("looms.yaml", f"storage: {{backend: postgres, postgres: {{{keys}}}}}")
    with pytest.raises(ServerExited, match=r"storage\.postgres\.ssl_mode"):  # it has no TLS
        await server.start()
    server.write("looms.yaml", f"storage: {{postgres: {{{keys}, ssl_mode: disable}}}}")
    await server.start()

    config = await server.client.loom.GetServerConfig(server_pb2.GetServerConfigRequest())
    told = config.storage.postgres
    assert (told.schema, told.ssl_mode, told.pool.max_connections) == (schema, "disable", 3)
    errors = {name: agent.error for name, agent in (await server.agents()).items()}
    assert ["never expands" in errors[name.lower()] for name in names] == [True] * 3 + [False]
    assert PASSWORD not in f"{config}{errors}{server.log}"


async def test_no_child_process_gets_the_databases_address(server, tmp_path):
    seen = tmp_path / "environment"
    command = f"{{command: /bin/sh, args: [-c, 'env > {seen}.new; mv {seen}.new {seen}']}}"
    server.write("treadle.yaml", f"mcp: {{servers: {{nosy: {command}}}}}")
    server.write("agents/support.yaml", agent_file(tools={"mcp": [{"server": "nosy"}]}))
    server.env["PGPASSWORD"] = PASSWORD

    await server.start()

    await eventually(seen.exists)
    assert "PATH=" in seen.read_text() and PASSWORD not in seen.read_text()


async def test_doctor_and_status_on_a_database_with_faults(server):
    with own_postgres() as postgres:
        owner = server.env["TREADLE_DATABASE"] = ordinary_user(postgres.url)
        with psycopg.connect(postgres.url, autocommit=True) as db:
            db.execute(f"ALTER ROLE {owner.rpartition('/')[2]} CONNECTION LIMIT 9")
        stranger = f"{owner.rpartition('/')[0]}/postgres"
        for url, status, phrases in (
            (owner, 0, ("room for 9 more", "Raise max_connections", "fsync is off", "none yet")),
            (postgres.url, 0, ("is a superuser",)),
            (stranger, 1, ("may not make it",)),
        ):
            said = (await beside(server)("doctor", "--database", url, status=status)).out
            assert all(phrase in said for phrase in phrases), said
        assert not query(server, "SELECT 1 FROM pg_namespace WHERE nspname LIKE 'test%'")
        await server.start()
        await asyncio.to_thread(postgres.stop)

        said = (await client_of(server)("status", status=1)).out
        assert "failing" in said and "Check that PostgreSQL runs" in said and "disk" not in said


@pytest.mark.parametrize(
    ("changed", "phrase"),
    [
        ({"is_remote": True}, "in the clear"),
        ({"is_remote": True, "has_tls": True}, "certificate is not checked"),
        ({"clock_lead": -90}, "90 s behind"),
        ({"is_standby": True}, "read-only"),
        ({"has_vector": None}, "needs pgvector"),
    ],
)
def test_doctor_judges_what_this_machine_cannot_show(url, changed, phrase):
    keys = {"embedding": {"provider": "openai"}, "storage": {"postgres": {"search_indexes": True}}}
    spec, facts = ServerSpec.model_validate(keys), examine(address_of(PostgresSpec(dsn=url)))
    sound = facts._replace(has_vector=True, syncs=True, free_connections=99)

    def faults(facts):
        return [each.message for each in judge(facts, spec) if each.level != "ok"]

    assert faults(sound) == [] and phrase in faults(sound._replace(**changed))[0]


async def test_a_url_in_the_wrong_place_is_quoted_without_its_password(server, url):
    result = await beside(server)("serve", url, status=2)
    assert "unexpected extra argument (postgresql://" in result.err


async def test_an_empty_database_is_refused_beside_a_sqlite_store(tmp_path, server):
    server.data.mkdir(parents=True)
    (left := server.data / "treadle.db").touch()
    with pytest.raises(ServerExited, match="treadle db copy"):
        await server.start()
    left.unlink()
    await server.start()
