"""Starting, stopping, and what is on disk in between."""

import asyncio
import signal
from contextlib import closing

import pytest
from support import ask, history, journal, one_agent, open_store, refused, stream, with_tools

from treadle._proto.loom.v1 import session_pb2
from treadle.core.errors import StartupError, TreadleError
from treadle.spec.problems import SpecError
from treadle.spec.settings import load_settings
from treadle.store import opening
from treadle.store.sqlite import SqliteDatabase
from treadle.testing import Failure, Reply, Server, ServerExited, call, eventually


def stored_bytes(server):
    files = (file for file in server.data.iterdir() if not file.name.endswith("-shm"))
    return {file.name: data for file in files if (data := file.read_bytes())}


async def refuses_to_start(server, *phrases):
    before = stored_bytes(server) if server.data.exists() else None
    with pytest.raises(ServerExited) as caught:
        await server.start()
    assert server.process.returncode == 1 and "Traceback" not in str(caught.value)
    for phrase in phrases:
        assert phrase in str(caught.value)
    assert before is None or stored_bytes(server) == before


@pytest.mark.sqlite_only
async def test_no_message_text_is_on_disk_or_in_the_log(serve, model):
    tool = "import treadle\n@treadle.tool\ndef fail(word: str):\n    raise ValueError(word)\n"
    files = with_tools(tool, "fail", prompt="canary prompt")
    server = await serve(files, env={"TREADLE_LOGGING_LEVEL": "debug"})
    model.will(call("fail", {"word": "canary argument"}), "canary answer", Failure(400, "canary"))

    await ask(server, "canary question", session="canary-session")
    with refused("FAILED_PRECONDITION", "canary"):
        await ask(server, "canary again")
    await server.stop(signal.SIGKILL)

    assert len(stored_bytes(server)["treadle.db-wal"]) > 0
    for file in server.data.iterdir():
        assert b"canary" not in file.read_bytes()
    assert "canary" not in server.log and server.env["TREADLE_DB_KEY"] not in server.log
    assert server.data.stat().st_mode & 0o077 == 0


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_a_wrong_key_a_lock_or_a_newer_format_changes_nothing(serve, model):
    server = await serve(one_agent())
    model.will("Kept.")
    await ask(server, "Hi", session="s")
    await server.stop(signal.SIGKILL)
    right = dict(server.env)

    server.env["TREADLE_DB_KEY"] = "not the key's own"
    await refuses_to_start(server, "Wrong key", "TREADLE_DB_KEY")
    server.env |= {"TREADLE_DB_KEY": "", "XDG_CONFIG_HOME": str(server.root / "config")}
    await refuses_to_start(server, "its key is not at")
    assert not (server.root / "config").exists()
    server.env = right
    with open_store(server) as database:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        database.execute("PRAGMA user_version = 999")
    await refuses_to_start(server, "newer Treadle")
    with open_store(server) as database:
        database.execute(f"PRAGMA user_version = {version}")
        database.execute("BEGIN IMMEDIATE")
        with pytest.raises(ServerExited, match="locked by another program"):
            await server.start()

    await server.start()
    assert await history(server, "s") == [("user", "Hi"), ("assistant", "Kept.")]


@pytest.mark.slow
async def test_a_second_server_is_refused_the_folder_and_the_port(serve, model, tmp_path):
    server = await serve(one_agent())

    await refuses_to_start(Server(server.root, model, scratch=tmp_path), "another server")
    port = server.address.rpartition(":")[2]
    await refuses_to_start(Server(server.root, model, args=["--port", port]), "in use")
    await refuses_to_start(Server(server.root, model, args=["--host", "0.0.0.0"]), "--insecure")


@pytest.mark.slow
async def test_a_start_that_is_refused_its_port_resumes_no_turn(serve, model):
    server = await serve(one_agent())
    model.will(Reply("Never ends.", hold=asyncio.Event()), "Resumed.")
    turn = await server.client.start("Hi", session="s")
    await eventually(lambda: model.requests)
    await server.stop(signal.SIGKILL)

    server.args = ["--port", model.url.split(":")[2].removesuffix("/v1")]
    with pytest.raises(ServerExited, match="in use"):
        await server.start()
    server.args = []
    await server.start()

    assert (await server.client.wait(turn.id)).text == "Resumed."
    kinds = [entry["kind"] for entry in await journal(server, "s")]
    assert kinds == ["started", "resumed", "reply", "ended"]


@pytest.mark.slow
async def test_the_first_start_makes_a_private_key_away_from_the_data(serve, model, tmp_path):
    env = {"TREADLE_DB_KEY": "", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    await refuses_to_start(Server(tmp_path, env=env | {"TREADLE_IN_CONTAINER": "1"}), "container")
    server = await serve(one_agent(), env=env)
    key = tmp_path / "config" / "treadle" / "db.key"
    model.will("Kept.")
    await ask(server, "Hi", session="s")

    assert key.stat().st_mode & 0o777 == 0o600 and str(key) in server.log
    server.env |= {"XDG_CONFIG_HOME": str(tmp_path / "other"), "LOOM_DB_KEY": key.read_text()}
    await server.restart()
    assert len(await history(server, "s")) == 2


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_plain_text_needs_its_setting(serve):
    plain = "storage: {sqlite: {encrypt: false}}"
    server = await serve({"looms.yaml": plain}, env={"TREADLE_DB_KEY": ""})
    await server.stop()
    assert stored_bytes(server)["treadle.db"].startswith(b"SQLite format 3")

    server.env["TREADLE_DB_KEY"] = "a passphrase"
    await refuses_to_start(server, "gives a key")
    (server.root / "looms.yaml").unlink()
    await refuses_to_start(server, "is not encrypted")


async def test_sigterm_lets_running_turns_finish_and_refuses_new_ones(serve, model):
    server = await serve(one_agent())
    finish = asyncio.Event()
    model.will(Reply("Finished in time.", hold=finish))
    running = asyncio.ensure_future(ask(server, "Hi", session="s"))
    await eventually(lambda: model.requests)
    following = server.client.loom.SubscribeToSession(
        session_pb2.SubscribeToSessionRequest(session_id="s")
    )
    await following.read()

    server.process.terminate()
    await eventually(lambda: "draining" in server.log)
    with refused("UNAVAILABLE", "shutting down"):
        await ask(server, "Too late")
    finish.set()

    assert (await running).text == "Finished in time."
    assert (await following.read()).new_message.content == "Finished in time."
    with refused("UNAVAILABLE", "shutting down"):
        await following.read()
    assert await server.process.wait() == 0
    assert "Traceback" not in server.log


SIGNALS_AT_EXIT = """
import signal, sys
import treadle

class Last:
    def __del__(self, send=signal.raise_signal):
        send(15)

sys.last = Last()

@treadle.tool
def idle() -> str:
    "Does nothing."
"""


async def test_a_signal_during_the_exit_leaves_the_stop_a_clean_one(serve, model):
    model.will("Hello.")
    server = await serve(with_tools(SIGNALS_AT_EXIT, "idle"))
    await ask(server, "Hi")
    assert await server.stop() == 0


async def test_draining_has_a_deadline(serve, model):
    server = await serve(one_agent(), env={"TREADLE_SERVER_DRAIN_SECONDS": "0.1"})
    model.will(Reply("Never", hold=asyncio.Event()))
    running = asyncio.ensure_future(ask(server, "Hi", session="s"))
    await eventually(lambda: model.requests)

    server.process.terminate()

    with refused("UNAVAILABLE", "stopped during the turn"):
        await running
    assert await server.process.wait() == 0
    await server.restart()
    assert (await journal(server, "s"))[-1]["outcome"] == "interrupted"


@pytest.mark.sqlite_only
async def test_nobody_hears_of_what_is_not_on_disk(serve, model):
    server = await serve(one_agent())
    model.otherwise = "Saved."
    await ask(server, "Hi", session="s")

    with open_store(server) as database:
        fail = "BEGIN SELECT RAISE(FAIL, 'disk trouble'); END"
        database.execute(f"CREATE TRIGGER t BEFORE INSERT ON entries WHEN new.id & 255 > 4 {fail}")
        events = []
        with refused("UNAVAILABLE", "Cannot write to the store"):
            async for event in stream(server, "Reply is lost", session_id="s"):
                events.append(event.message)
        assert "Model call ended" not in events
        with refused("UNAVAILABLE"):
            await ask(server, "Never stored", session="s")
        assert len(model.requests) == 2
        database.execute("DROP TRIGGER t")

        database.execute("BEGIN IMMEDIATE")  # and writers wait for a lock, off the event loop
        waiting = asyncio.gather(*(ask(server, "Hi", session=f"{n}") for n in range(20)))
        assert len(await history(server, "s")) == 3
        assert len(model.requests) == 2
        database.execute("COMMIT")
        await waiting

    await ask(server, "Again", session="s")
    assert model.requests[-1].texts == ["Hi", "Saved.", "Reply is lost", "Again"]


async def test_what_was_acknowledged_survives_kill_9_under_load(serve, model):
    server = await serve(one_agent())
    model.otherwise = lambda request: f"re {request.texts[-1]}"
    acknowledged = {f"s{number}": [] for number in range(8)}

    async def talk(session):
        with refused("UNAVAILABLE"):
            for turn in range(10_000):
                reply = await ask(server, str(turn), session=session)
                acknowledged[session] += [("user", str(turn)), ("assistant", reply.text)]

    talking = asyncio.gather(*map(talk, acknowledged))
    await eventually(lambda: len(model.requests) > 200)
    server.process.kill()
    await talking
    await server.restart()

    for session, messages in acknowledged.items():
        assert (await history(server, session))[: len(messages)] == messages
        assert (await journal(server, session))[-1]["kind"] == "ended"


async def test_one_failing_write_does_not_fail_the_others_of_its_commit(tmp_path):
    database = SqliteDatabase(tmp_path / "treadle.db", None)

    def insert(name):
        return database.write(
            lambda db: db.execute("INSERT INTO blobs VALUES (?, '')", (name,)).rowcount
        )

    outcomes = await asyncio.gather(*map(insert, "abcad"), return_exceptions=True)

    assert [isinstance(each, TreadleError) for each in outcomes] == [False] * 3 + [True, False]
    assert await database.read(lambda db: db.execute("SELECT count(*) FROM blobs").fetchall()) == [
        (4,)
    ]
    assert await database.write(lambda db: db.execute("PRAGMA synchronous").fetchall()) == [(2,)]
    await database.aclose()


def test_a_migration_that_fails_halfway_leaves_the_old_format(tmp_path, monkeypatch):
    path, steps = tmp_path / "treadle.db", opening.MIGRATIONS
    opening.open_for_writing(path, None).close()
    broken = ("broken", "CREATE TABLE half (a); CREATE TABLE blobs (a)")

    monkeypatch.setattr(opening, "MIGRATIONS", (*steps, broken))
    with pytest.raises(StartupError, match="Nothing was changed"):
        opening.open_for_writing(path, None)

    monkeypatch.setattr(opening, "MIGRATIONS", (*steps, ("mended", "CREATE TABLE half (a)")))
    with closing(opening.open_for_writing(path, None)) as database:
        assert opening.schema_version(database) == len(steps) + 1


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (tmp_path / "looms.yaml").write_text(
        "Server: {Port: 1, host: localhost, drain_seconds: 1}\nscheduler: {hot_reload: true}"
    )
    environ = {
        "TREADLE_SERVER_PORT": "2",
        "LOOM_SERVER_DRAIN_SECONDS": "2",
        "LOOM_LLM_MODEL": "${x}",
    }

    settings = load_settings(tmp_path, flags={"server.port": "3"}, environ=environ)

    server = settings.spec.server
    assert (server.host, server.drain_seconds, server.port) == ("localhost", 2, 3)
    assert settings.spec.llm.model == "${x}"
    assert ['"hot_reload" has no effect' in each.message for each in settings.warnings] == [True]
    slip = load_settings(tmp_path, environ={"TREADLE_LIMITS_WAITNG_TURNS": "1"}).warnings
    assert any('Did you mean "TREADLE_LIMITS_WAITING_TURNS"?' in each.message for each in slip)
    assert load_settings(
        tmp_path, environ={"LOOM_SERVER_AUTH_ENABLED": "true"}
    ).spec.server.auth.enabled
    with pytest.raises(SpecError, match=r'TREADLE_SERVER_PORT: "server\.port" must be a whole'):
        load_settings(tmp_path, environ={"TREADLE_SERVER_PORT": "x"})


def test_a_store_that_cannot_be_given_stops_the_server(tmp_path):
    (tmp_path / "treadle.yaml").write_text("storage: {backend: postgres}")
    with pytest.raises(SpecError, match=r"treadle\.yaml:1: .* needs .postgres\.dsn."):
        load_settings(tmp_path, environ={})
