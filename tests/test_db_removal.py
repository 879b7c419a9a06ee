"""Soft delete, purge, retention, and one user's data."""

import asyncio
import json
import random
import re
import signal
import zipfile

import pytest
from cli_support import client_of
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from store_support import every_row, is_sound, on_postgres, sql
from support import history, journal, one_agent, open_store, refused, weave, with_tools
from workflow_support import line, members, workflows
from workspace_support import upload

from treadle._proto.loom.v1 import artifact_pb2, session_pb2, weave_pb2
from treadle._proto.treadle.v1 import approvals_pb2, sessions_pb2, store_pb2, turns_pb2
from treadle.store.separators import renew_separators
from treadle.store.sqlite import SqliteDatabase
from treadle.testing import Reply, call, eventually

KEEPING = {"TREADLE_STORAGE_RETENTION_KEEP_DELETED_DAYS": "7"}
OFTEN = {"TREADLE_STORAGE_RETENTION_CHECK_SECONDS": "0.05"}
TOOL = "import treadle\n@treadle.tool\ndef echo(word: str):\n    return word\n"
ANN, DAY = (("x-user-id", "ann"),), 86400


def decrypted(server):
    """Every page of the store and its WAL, whether in use or not."""
    if on_postgres(server):
        return every_row(server)
    key = algorithms.AES(bytes.fromhex(server.env["TREADLE_DB_KEY"]))
    file = (server.data / "treadle.db").read_bytes()
    wal = b"".join(each.read_bytes() for each in server.data.glob("treadle.db-wal"))
    pages = [file[at : at + 4096] for at in range(0, len(file), 4096)]
    pages += [wal[at + 24 : at + 4120] for at in range(32, len(wal) - 4119, 4120)]
    return b"".join(
        Cipher(key, modes.CBC(page[4016:4032])).decryptor().update(page[:4016]) for page in pages
    )


def traces(server):
    return re.findall(rb"(?s)xylo.{0,30}", decrypted(server))


def codes(stem, count):
    """So many different words that they fill pages of the index."""
    chance = random.Random(stem)
    return " ".join(f"{stem}{chance.getrandbits(32):08x}" for _ in range(count))


def say(server, text, session, metadata):
    request = weave_pb2.WeaveRequest(query=text, session_id=session)
    return server.client.loom.Weave(request, metadata=metadata)


def delete(server, session):
    return server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id=session))


async def listed(server, metadata=()):
    request = session_pb2.ListSessionsRequest()
    reply = await server.client.loom.ListSessions(request, metadata=metadata)
    assert reply.total_count == len(reply.sessions)
    return [session.id for session in reply.sessions]


async def found(server, query):
    request = sessions_pb2.SearchSessionsRequest(query=query)
    return {hit.session_id for hit in (await server.client.sessions.SearchSessions(request)).hits}


async def attach(server, name, content, metadata):
    request = artifact_pb2.UploadArtifactRequest(name=name, content=content)
    return (await server.client.loom.UploadArtifact(request, metadata=metadata)).artifact


async def test_a_deleted_session_is_out_of_all_sight_until_restored_or_purged(serve, model):
    files = with_tools(TOOL, "echo")
    files["treadle.yaml"] = "tools: {permissions: {require_approval: true}}"
    server = await serve(files, env=KEEPING | OFTEN)
    client, treadle, session = server.client, client_of(server), "xylosession"
    model.otherwise = "OK."
    await weave(server, codes("zeppelin", 3000), session_id="kept")
    assert await found(server, "OK") == {"kept"}
    keyed = (("idempotency-key", "xylokey"),)
    await say(server, "xylophone " + codes("xylo", 3000), session, keyed)
    await attach(server, "xylo.txt", codes("xyloart", 3000).encode(), (("session-id", session),))
    model.will(call("echo", {"word": "xyloargument"}))
    waiting = asyncio.ensure_future(weave(server, "Go on", session_id=session))

    async def approvals():
        request = approvals_pb2.ListApprovalsRequest(include_decided=True)
        return (await client.approvals.ListApprovals(request)).approvals

    async def sight():
        turns = await client.turns.ListTurns(turns_pb2.ListTurnsRequest())
        files = await client.loom.ListArtifacts(artifact_pb2.ListArtifactsRequest())
        hits = await client.loom.SearchArtifacts(artifact_pb2.SearchArtifactsRequest(query="xylo"))
        stats = await client.loom.GetArtifactStats(artifact_pb2.GetArtifactStatsRequest())
        return [
            len(await listed(server)) - 1,
            len(await found(server, "xylophone")),
            len(turns.turns) - 1,
            len(await approvals()),
            len(files.artifacts),
            len(hits.artifacts),
            stats.total_files,
            (await server.agents())["support"].total_messages - 2,
        ]

    await eventually(approvals)
    assert all(await sight())
    assert "restored for 7 days" in (await delete(server, session)).message
    with refused("ABORTED", "deleted"):
        await waiting

    assert not any(await sight())
    with refused("NOT_FOUND"):
        await history(server, session)
    with refused("NOT_FOUND"):
        await delete(server, session)
    with refused("NOT_FOUND"):
        await client.turns.GetTurn(turns_pb2.GetTurnRequest(idempotency_key="xylokey"))
    with refused("FAILED_PRECONDITION", "treadle sessions restore"):
        await weave(server, "Hello?", session_id=session)
    with refused("NOT_FOUND", "no deleted session"):
        await client.store.RestoreSession(
            store_pb2.RestoreSessionRequest(session_id=session), metadata=ANN
        )
    (row,) = (await treadle("sessions", "deleted", "--json")).json
    assert (row["session_id"], row["purge_at"] - row["deleted_at"]) == (session, 7 * DAY)

    await treadle("sessions", "restore", session)
    assert all(await sight())
    await weave(server, "Back", session_id=session)
    assert model.requests[-1].texts[1:3] == ["OK.", "Go on"]

    await delete(server, session)
    assert decrypted(server).count(b"xylo") > 6000
    sql(server, "UPDATE sessions SET deleted_at = deleted_at - ?", 8 * DAY)
    await eventually(lambda: "applied retention" in server.log)

    assert not traces(server) and b"zeppelin" in decrypted(server)
    assert is_sound(server)
    for word in codes("zeppelin", 3000).split()[::100]:
        assert await found(server, word) == {"kept"}
    await weave(server, "Afresh", session_id=session)
    assert model.requests[-1].texts == ["Afresh"]

    await say(server, "First", "one", keyed)  # a deleted session's key is free, and stays taken
    await delete(server, "one")
    assert (await say(server, "Second", "two", keyed)).session_id == "two"
    await client.store.RestoreSession(store_pb2.RestoreSessionRequest(session_id="one"))
    assert (await say(server, "Second", "two", keyed)).session_id == "two"
    assert len(await history(server, "two")) == 2
    purge = store_pb2.PruneSessionsRequest(deleted=True)
    await delete(server, "one")
    assert (await client.store.PruneSessions(purge)).removal.sessions == 1
    assert await listed(server) == ["two", session, "kept"]


@pytest.mark.slow
async def test_age_removes_idle_sessions_and_never_one_with_an_open_turn(serve, model):
    server = await serve(one_agent(), env=OFTEN | {"TREADLE_STORAGE_RETENTION_IDLE_DAYS": "30"})
    treadle, finish = client_of(server), asyncio.Event()
    model.will(Reply("At last.", hold=finish))
    model.otherwise = "OK."
    busy = asyncio.ensure_future(weave(server, "Slow", session_id="busy"))
    await eventually(lambda: model.requests)
    for session in ("ancient", "old", "fresh"):
        await weave(server, "Hi", session_id=session)
    await say(server, "Hi", "old", ANN)

    age = "UPDATE sessions SET updated_at = updated_at - ? WHERE id IN (?, ?)"
    sql(server, age, 10 * DAY, "old", "")
    sql(server, age, 40 * DAY, "ancient", "busy")
    await eventually(lambda: "applied retention" in server.log)
    assert await listed(server) == ["fresh", "old", "busy"]

    planned = await treadle("db", "prune", "--idle-days", "5", "--dry-run")
    assert planned.out == "Would delete 2 sessions (4 messages) for good.\n"
    async with treadle.on_terminal("db", "prune", "--idle-days", "5") as terminal:
        await terminal.expect("for good? [y/N]: ")
        terminal.press("\r")
        assert await terminal.process.wait() == 1
    for days in (0, -1, float("nan")):
        with refused("INVALID_ARGUMENT", "idle_days"):
            await server.client.store.PruneSessions(store_pb2.PruneSessionsRequest(idle_days=days))
    await treadle("db", "prune", "--idle-days", "5", "--user", "", status=2)
    await treadle("db", "prune", "--idle-days", "5", "--user", "default-user")

    assert await listed(server) == ["fresh", "busy"] and await listed(server, ANN) == ["old"]
    finish.set()
    assert (await busy).text == "At last."
    await weave(server, "Afresh", session_id="old")
    assert model.requests[-1].texts == ["Afresh"]


async def test_all_of_a_users_data_is_exported_and_then_erased(serve, model, tmp_path):
    server = await serve(one_agent(), env=KEEPING)
    treadle, user, file = client_of(server), (("x-user-id", "xyloann"),), tmp_path / "ann.zip"
    model.otherwise = "OK."
    await weave(server, "zeppelin", session_id="../s")
    await upload(server, "mine.txt", b"zeppelin")
    large = b"xylo" + random.randbytes(2_500_000)
    for session in ("../s", "deleted"):
        await say(server, f"xylo in {session}", session, user)
        await attach(server, "a/b.txt", b"xylo file", (*user, ("session-id", session)))
    await attach(server, "large.bin", large, user)
    removal = store_pb2.RemoveSessionRequest(session_id="deleted", user="xyloann")
    await server.client.store.RemoveSession(removal)

    await treadle("db", "export-user", "xyloann", file)

    with zipfile.ZipFile(file) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    about = [json.loads(data) for name, data in files.items() if name.endswith("session.json")]
    assert {each["id"]: bool(each["deleted_at"]) for each in about} == {
        "../s": False,
        "deleted": True,
    }
    assert list(files.values()).count(b"xylo file") == 2 and large in files.values()
    everything = b"".join(files.values())
    assert b"xylo in deleted" in everything and b"zeppelin" not in everything
    assert ".." not in "".join(files) and file.stat().st_mode & 0o777 == 0o600

    model.will(Reply("Never", hold=asyncio.Event()))
    running = asyncio.ensure_future(say(server, "xylo again", "running", user))
    await eventually(lambda: len(model.requests) == 4)
    plan = await server.client.store.EraseUser(
        store_pb2.EraseUserRequest(user="xyloann", dry_run=True)
    )
    assert (plan.removal.sessions, plan.removal.artifacts) == (3, 3) and not running.done()
    erased = await treadle("db", "erase-user", "xyloann")

    assert erased.out == "Deleted 3 sessions (5 messages) and 3 artifacts for good.\n"
    with refused("ABORTED"):
        await running
    assert not traces(server) and is_sound(server)
    assert await found(server, "zeppelin") == {"../s"}
    assert sql(server, "SELECT name FROM artifacts") == [("mine.txt",)]
    with refused("NOT_FOUND", "Nothing is stored"):
        await server.client.store.ExportUser(store_pb2.ExportUserRequest(user="xyloann")).read()
    with refused("INVALID_ARGUMENT", "Name the user"):
        await server.client.store.EraseUser(store_pb2.EraseUserRequest())

    if on_postgres(server):
        return
    await weave(server, "xylo again", session_id="read")  # a long reader delays only the WAL
    with open_store(server) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM sessions").fetchall()
        removal = store_pb2.RemoveSessionRequest(session_id="read", purge=True)
        assert (await server.client.store.RemoveSession(removal)).removal.is_unfinished
    await server.client.store.PruneSessions(store_pb2.PruneSessionsRequest(deleted=True))
    assert not traces(server)


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_a_purge_and_a_fork_stall_nobody_and_a_kill_leaves_no_part_of_either(serve, model):
    server = await serve(one_agent())
    model.otherwise = "OK."
    for session, stem in (("gone", "xylo"), ("source", "zeppelin")):
        await weave(server, codes(stem, 60_000), session_id=session)
    for number in range(8):
        await attach(server, f"{number}.bin", bytes(3_500_000), (("session-id", "source"),))
    await found(server, "all is indexed")

    def marked():
        return {mark for (mark,) in sql(server, "SELECT deleted_at FROM sessions")} - {None}

    purging = asyncio.ensure_future(delete(server, "gone"))
    await eventually(lambda: marked() == {0})
    await weave(server, "Not waiting", session_id="other")
    fork = sessions_pb2.ForkSessionRequest(session_id="source", new_session_id="fork")
    forking = asyncio.ensure_future(server.client.sessions.ForkSession(fork))
    await eventually(lambda: marked() == {0, -1})
    server.process.kill()
    await asyncio.gather(purging, forking, return_exceptions=True)
    await server.stop(signal.SIGKILL)
    assert is_sound(server)
    await server.start()

    assert await listed(server) == ["other", "source"]
    await server.client.sessions.ForkSession(fork)
    await server.client.store.PruneSessions(store_pb2.PruneSessionsRequest(deleted=True))
    assert not marked() and is_sound(server)
    assert sql(server, "SELECT count(*) FROM artifacts") == [(16,)]
    assert len(traces(server)) < 100  # of 120,000: SQLite leaves scraps when it moves rows
    await server.stop()
    await client_of(server)("db", "compact", "--dir", server.root, "--data", server.data)
    assert not traces(server) and is_sound(server)


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_an_export_never_replaces_the_store(serve, model):
    server = await serve(one_agent())
    model.will("OK.")
    await weave(server, "Hi")
    store = server.data / "treadle.db"

    said = await client_of(server)("db", "export-user", "default-user", store, "--force", status=1)

    assert "in use" in said.err and is_sound(server)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
)
async def test_searches_stay_exact_when_separators_are_renewed(tmp_path, seed):
    """It edits a table of FTS5's own, so this has to pass on each new version of SQLite."""
    chance, database = random.Random(seed), SqliteDatabase(tmp_path / "treadle.db", None)
    stored, ever, renewals = {}, {"cc"}, 0

    def change(db, step):
        command = "INSERT INTO passages (passages, rank) VALUES (?, ?)"
        db.execute(command, ("pgsz", (32, 64, 200)[seed % 3]))  # many pages from few words
        session, action = chance.randrange(6), chance.random()
        if action < 0.55:
            for row in range(first := (session << 32) + step * 100, first + chance.randint(1, 20)):
                words = {
                    "".join(chance.choices("bc7жщ日", k=chance.randint(1, 6))) for _ in range(6)
                }
                stored[row] = words | {"cc"}
                ever.update(words)
                text = " ".join(sorted(stored[row]))
                db.execute("INSERT INTO passages (rowid, text) VALUES (?, ?)", (row, text))
        elif action < 0.8:
            for row in [row for row in stored if row >> 32 == session]:
                db.execute("DELETE FROM passages WHERE rowid = ?", (row,))
                del stored[row]
        else:  # leaves a merge half done
            db.execute(command, ("merge", chance.choice([-1, -5, 3])))

    def check(db):
        db.execute("INSERT INTO passages (passages) VALUES ('integrity-check')")
        for word in ever:
            rows = db.execute("SELECT rowid FROM passages(?)", (f'"{word}"',)).fetchall()
            assert {row for (row,) in rows} == {row for row in stored if word in stored[row]}

    try:
        for step in range(60):
            await database.write(lambda db, step=step: change(db, step))
            if step % 3 == 2:
                renewals += await renew_separators(database)
            if step % 15 == 14:
                await database.write(check)
    finally:
        await database.aclose()
    assert renewals


@pytest.mark.slow
async def test_the_steps_of_a_deleted_run_are_not_listed_and_come_back_with_it(serve, model):
    server = await serve(members("ann") | workflows(relay=line("ann", "ann")), env=KEEPING)
    model.otherwise = "OK."
    await weave(server, "Go", agent_id="relay", session_id="run")
    step, _ = (e["session"] for e in await journal(server, "run") if e["kind"] == "stepping")
    await delete(server, "run")

    deleted = server.client.store.ListDeletedSessions(store_pb2.ListDeletedSessionsRequest())
    assert [each.session_id async for each in deleted] == ["run"]
    await server.client.store.RestoreSession(store_pb2.RestoreSessionRequest(session_id="run"))
    assert len(await history(server, step)) == 2
