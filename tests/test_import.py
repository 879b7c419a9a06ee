"""`treadle import loom`, and then a real server on what it stored."""

import asyncio
import json
import resource
import shutil
import signal
from contextlib import closing

import pytest
from cli_support import Treadle, client_of
from import_support import FIRST, T0, Loom, assistant, chat, files_in, tool, user
from store_support import on_postgres, sql
from support import agent_file, history, journal, refused, weave

from treadle._proto.loom.v1 import session_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.context import tokens
from treadle.core.errors import TreadleError
from treadle.store.keys import DatabaseKey
from treadle.store.loom import LoomDatabase
from treadle.store.verifying import verify
from treadle.testing import Server, call, eventually

UUID = "0b5f1c1e-6a2d-4c58-9a53-2f6f3f1d7a10"
WINDOW = 4000


@pytest.fixture
def source(tmp_path):
    (tmp_path / "loom").mkdir()
    return tmp_path / "loom" / "loom.db"


@pytest.fixture
async def server(tmp_path, model):
    """Not started yet."""
    server = Server(tmp_path / "project", model, scratch=tmp_path)
    server.write("agents/support.yaml", agent_file(llm={"max_context_tokens": WINDOW}))
    server.write("agents/sales.yaml", agent_file("sales"))
    yield server
    await server.__aexit__()


def importer(server, source, **env):
    treadle = Treadle(server.env | env | {"TREADLE_DATA": str(server.data)}, server.root)
    return lambda *args, **options: treadle("import", "loom", source, *args, **options)


async def get_session(server, name, owner="default-user"):
    request = session_pb2.GetSessionRequest(session_id=name)
    return await server.client.loom.GetSession(request, metadata=[("x-user-id", owner)])


def skipped(result):
    return {name: each["reason"] for each in result.json["skipped"] for name in each["sessions"]}


def stored(server):
    counted = "SELECT count(*) FROM entries WHERE id BETWEEN number << 32 AND (number + 1) << 32"
    rows = sql(server, f"SELECT id, last_seq, ({counted}) FROM sessions")
    assert all(last == count for _, last, count in rows)
    return {name: count for name, _, count in rows}


def fill(loom):
    loom.insert("agents", id=UUID, name="sales")
    failure = {"Success": False, "Error": {"Message": "no such order"}, "ExecutionTimeMs": 12}
    loom.session(
        "whole",
        user("Where is my zeppelin?", turn=1),
        assistant("", "a", "b", turn=1, cost_usd=0.25),
        tool("", "b", failure, turn=1),
        tool("shipped", "a", turn=1),
        user("Answer now.", turn=1),
        assistant("It has shipped.", turn=1),
        name="Orders",
        total_cost_usd=1.0,
        context_json='{"project_id": "p1", "n": 2}',
    )
    loom.session(
        "torn",
        {"role": "system", "content": "Be kind."},
        tool("from nowhere", "lost"),
        user(b"caf\xe9"),
        assistant("", "x", "x"),
        tool("first", "x"),
        user(None, timestamp="never"),
        assistant("Hm", tool_calls_json='[{"ID": "cut'),
        user("Forget this.", deleted_at=T0),
        context_json="{",
    )
    old = [each | {"folded": 1} for each in chat("coffee")]
    first, last, *_ = loom.session("folded", *old, *chat())
    summary = json.dumps({"n": 2, "text": f"covers msg:{first}-{last}: they like coffee"})
    loom.insert("memory_snapshots", session_id="folded", snapshot_type="fold", content=summary)
    long = (each for n in range(150) for each in chat(f"item{n} " + "and more " * 15))
    loom.session("long", *long, user("Dump it."), assistant("", "d"), tool("row " * 20_000, "d"))
    loom.session("ann's", *chat(), user_id="ann", agent_id=UUID)
    loom.session("empty")
    loom.session("gone", *chat(), deleted_at=T0)
    loom.session("guided", *chat(), agent_id="guide")
    loom.say("no-such-session", *chat())


@pytest.mark.slow
async def test_sessions_come_in_whole_and_go_on(server, source, model):
    with Loom(source) as loom:
        fill(loom)
    before = files_in(source.parent)

    result = await importer(server, source.parent)("--json", status=1)

    assert files_in(source.parent) == before
    assert result.json["agents"] == {"support": 5, "sales": 1}
    assert skipped(result) == {
        "gone": "deleted in Loom",
        "guided": 'the project has no valid agent "guide". Add it, or use --agent',
    }
    assert result.json["repairs"] == {
        **dict.fromkeys(
            "no_result no_call bad_calls other_role bad_time bad_text bad_context deleted".split(),
            1,
        ),
        "no_question": 2,
        "no_answer": 4,
        "stray": 2,
    }
    again = await importer(server, source)("--json", "--agent", "sales")
    assert again.json["agents"] == {"sales": 1} and skipped(again)["whole"] == "imported before"
    await server.start()

    whole = await get_session(server, "whole")
    assert (whole.name, whole.agent_name, whole.total_cost_usd) == ("Orders", "support", 1.0)
    assert (whole.created_at, whole.updated_at) == (T0 + 1000, T0 + 1900)
    assert (whole.metadata["project_id"], whole.metadata["n"]) == ("p1", "2")
    assert await history(server, "whole") == [
        ("user", "Where is my zeppelin?"),
        ("assistant", ""),
        ("tool", "shipped"),
        ("tool", "no such order"),
        ("user", "Answer now."),
        ("assistant", "It has shipped."),
    ]
    entries = await journal(server, "whole")
    assert {entry["turn"] for entry in entries} == {1} and entries[0]["at"] == T0 + 1001
    assert (entries[3]["outcome"], entries[3]["duration_ms"]) == ("error", 12)
    assert (await get_session(server, "ann's", "ann")).agent_name == "sales"
    with refused("NOT_FOUND"):
        await get_session(server, "ann's")
    found = await server.client.sessions.SearchSessions(
        sessions_pb2.SearchSessionsRequest(query="zeppelin")
    )
    assert [(hit.session_id, hit.at) for hit in found.hits] == [("whole", T0 + 1001)]
    with refused("NOT_FOUND"):
        await server.client.sessions.GetContext(
            sessions_pb2.GetContextRequest(session_id="whole", at=2)
        ).read()

    model.otherwise = "Noted."
    for name in ("whole", "empty", "torn"):
        assert (await weave(server, "And now?", session_id=name)).text == "Noted."
    assert {"caf\ufffd", "from nowhere", "[system] Be kind."} <= set(model.requests[-1].texts)
    assert "Forget this." not in model.requests[-1].texts

    await weave(server, "And now?", session_id="folded")
    assert "covers msg:1-2: they like coffee" in model.requests[-1].system
    assert model.requests[-1].texts == ["Tell me about tea.", "All about tea.", "And now?"]

    assert (await weave(server, "And now?", session_id="long")).text == "Noted."
    model.will(call("recall", {"query": "item3"}))
    await weave(server, "What was item3?", session_id="long")
    assert "about item3 " in model.requests[-1].texts[-1]
    assert max(tokens.count(" ".join([r.system, *r.texts])) for r in model.requests) < WINDOW


@pytest.mark.slow
@pytest.mark.timeout(180)
async def test_a_second_run_adds_only_what_is_new_and_replaces_nothing(server, source, model):
    run = importer(server, source)
    with Loom(source) as loom:  # which stays open, as in a running Loom
        loom.session("same", *chat())
        loom.session("grows", *chat())
        await run()
        await server.start()
        model.will("Mine.")
        await weave(server, "Hello", session_id="taken", agent_id="sales")
        loom.say("grows", *chat("cake"))
        loom.session("taken", *chat())
        loom.session("new", *chat(), agent_id=None)

        said = (await run(status=1)).err  # on PostgreSQL it runs, and has nothing that it may add
        assert ("Stop it, import, and start it again" in said) != on_postgres(server)
        rehearsal = await run("--dry-run", "--agent", "sales", status=1)
        await server.stop()
        before = stored(server)
        result = await run("--json", "--agent", "sales", status=1)

    assert "Would import 1 session with 2 messages.\n  sales: 1" in rehearsal.out
    assert "new" not in before and stored(server) == before | {"new": 3}
    reasons = skipped(result)
    assert reasons["same"] == "imported before"
    assert "changed in Loom since" in reasons["grows"] and "has the id" in reasons["taken"]


@pytest.mark.slow
async def test_an_encrypted_database_of_the_first_version(server, source, tmp_path):
    key = "ab" * 32  # a passphrase to Loom, though Treadle would take it for a raw key
    with Loom(source, FIRST, key) as loom:
        loom.session(
            "old", user("Hi"), assistant("", "a", "b"), tool("A"), tool("B"), assistant("!")
        )
    (tmp_path / "loom.key").write_text(f"{key}\n")
    run = importer(server, source, TREADLE_IMPORT_KEY="not the key")
    options = "--key-file", tmp_path / "loom.key", "--agent", "support", "--user", "bob", "--json"

    wrong = await run(status=1)
    rehearsal = await run(*options, "--dry-run")
    assert not server.data.exists()
    result = await run(*options)

    assert "The key from TREADLE_IMPORT_KEY does not open" in wrong.err
    assert "not the key" not in wrong.err
    assert result.json == rehearsal.json | {"dry_run": False}
    assert (result.json["messages"], result.json["repairs"]) == (5, {})
    assert sql(server, "SELECT owner, id FROM sessions") == [("bob", "old")]


@pytest.mark.parametrize("key", [None, "it's secret"])
@pytest.mark.parametrize("beside", [("-wal",), ("-wal", "-shm")])
def test_a_log_beside_the_source_is_read_and_left_as_it_is(source, tmp_path, beside, key):
    with Loom(tmp_path / "live.db", key=key) as loom:
        loom.session("only-in-the-log", *chat())
        for suffix in ("", *beside):
            shutil.copy(f"{loom.path}{suffix}", f"{source}{suffix}")
    before = files_in(source.parent)

    with closing(LoomDatabase(source, key and DatabaseKey(key, "here"))) as read:
        assert [len(read.messages(session)) for session in read.sessions()] == [2]

    assert files_in(source.parent) == before


def test_a_source_that_is_written_under_the_import_stops_it(source):
    with Loom(source) as loom:
        loom.session("one", *chat())
    with closing(LoomDatabase(source, None)) as read:
        (session,) = read.sessions()
        with Loom(source, {}, None) as started_late:
            started_late.say("one", *chat())
            with pytest.raises(TreadleError, match="Run the import again"):
                read.messages(session)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "No such file"),
        (b"just some text", "TREADLE_IMPORT_KEY"),
        (b"SQLite format 3\0 and no more", "Import from a backup"),
    ],
)
def test_a_file_that_is_no_database_is_refused(source, content, phrase):
    if content:
        source.write_bytes(content)
    with pytest.raises(TreadleError, match=phrase):
        LoomDatabase(source, None)


@pytest.mark.slow
async def test_wrong_arguments_are_refused_before_anything_is_made(server, source):
    with Loom(source) as loom:
        loom.session("one", *chat())
    with Loom(source.with_name("hitl.db"), {"messages": "session_id TEXT"}) as other:
        pass
    run = importer(server, source)

    assert 'Did you mean "support"?' in (await run("--agent", "suport", status=1)).err
    assert "printable" in (await run("--user", "a\tb", status=1)).err
    assert "holds no Loom sessions" in (await importer(server, other.path)(status=1)).err
    assert not server.data.exists()


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "secret"])
async def test_a_damaged_page_costs_only_its_sessions(server, source, key):
    with Loom(source, key=key) as loom:
        for number in range(40):
            loom.session(f"s{number}", *chat("words " * 300))
    with source.open("r+b") as file:
        file.seek(source.stat().st_size // 8192 * 4096)
        file.write(b"\xff" * 4096)

    result = await importer(server, source, TREADLE_IMPORT_KEY=key or "")("--json", status=1)

    assert all("damaged" in reason for reason in skipped(result).values())
    assert 36 <= len(stored(server)) == 40 - len(skipped(result)) < 40


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["kill", "full disk"])
@pytest.mark.sqlite_only
async def test_an_import_that_is_cut_short_leaves_whole_sessions(server, source, mishap):
    with Loom(source) as loom:
        loom.db.execute("BEGIN")
        for number in range(500):
            loom.session(f"s{number}", *chat("words " * 20) * 20)
        loom.db.execute("COMMIT")
    treadle, file = Treadle(server.env, server.root), server.data / "treadle.db"

    async with treadle.started("import", "loom", source, "--data", server.data) as process:
        await eventually(lambda: file.exists() and file.stat().st_size > 1_000_000, 40)
        if mishap == "kill":
            process.send_signal(signal.SIGKILL)
        else:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        _, err = await process.communicate()

    assert mishap == "kill" or b"run the import again" in err
    assert 0 < len(stored(server)) < 500
    await importer(server, source)()
    assert stored(server) == {f"s{number}": 60 for number in range(500)}


@pytest.mark.slow
async def test_a_loom_that_keeps_writing_gives_one_moment_of_its_data(server, source):
    with Loom(source) as loom:
        loom.db.execute("PRAGMA wal_autocheckpoint = 10")
        for number in range(30):
            loom.session(f"s{number}")
        running = asyncio.ensure_future(importer(server, source)())
        while not running.done():
            loom.db.execute("BEGIN")
            for number in range(30):
                loom.say(f"s{number}", *chat())
            loom.db.execute("COMMIT")
            await asyncio.wait([running], timeout=0.02)
        await running

    sizes = stored(server)
    assert len(sizes) == 30 and len(set(sizes.values())) == 1 and sizes["s0"] > 0


@pytest.mark.slow
async def test_the_session_commands_take_imported_sessions(server, source):
    with Loom(source) as loom:
        fill(loom)
    await importer(server, source)("--agent", "support")
    treadle = client_of(await server.start())

    assert "from nowhere" in (await treadle("sessions", "show", "torn")).out
    assert "folded" in (await treadle("sessions", "context", "folded")).out
    unknown = await treadle("sessions", "context", "whole", "--at", "2", status=1)
    assert "was imported" in unknown.err
    await treadle("sessions", "fork", "torn", "copy")
    assert await history(server, "copy") == await history(server, "torn")


@pytest.mark.slow
@pytest.mark.timeout(180)
async def test_imported_sessions_are_deleted_and_retained_like_any_other(server, source, model):
    server.env["TREADLE_STORAGE_RETENTION_KEEP_DELETED_DAYS"] = "7"
    run = importer(server, source, TREADLE_STORAGE_RETENTION_IDLE_DAYS="30")
    with Loom(source) as loom:
        fill(loom)
        loom.session("hidden", *chat())
        loom.session("doomed", *chat("marzipan"))
        assert "the next start deletes" in (await run("--agent", "support")).err
        loom.session("taken", *chat())
    treadle = client_of(await server.start())
    model.will("Mine.")
    await weave(server, "Hello", session_id="taken", agent_id="sales")
    await treadle("sessions", "delete", "hidden", "taken")
    await server.stop()
    # A purge that a kill cut short.
    sql(server, "UPDATE sessions SET deleted_at = 0, owner = '', id = number WHERE id = 'doomed'")

    result = await run("--json", "--agent", "support", status=1)

    assert result.json["sessions"] == result.json["past_retention"] == 1
    assert all("sessions restore" in skipped(result)[name] for name in ("hidden", "taken"))
    await client_of(await server.start())("db", "prune", "--deleted")
    request = sessions_pb2.SearchSessionsRequest(query="marzipan")
    hits = (await server.client.sessions.SearchSessions(request)).hits
    assert [hit.session_id for hit in hits] == ["doomed"] * 2
    findings = verify(server.data / "treadle.db", DatabaseKey(server.env["TREADLE_DB_KEY"], ""))
    assert findings.damage + findings.flaws == []
