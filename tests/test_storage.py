"""Old formats, damaged files, locks and odd text."""

import asyncio
import os
import resource
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from support import history, journal, one_agent, open_store, refused, weave, with_tools
from workspace_support import content, upload

from treadle._proto.loom.v1 import artifact_pb2, session_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.core.errors import StartupError
from treadle.core.records import SessionKey
from treadle.knowledge.search import Search
from treadle.spec.embedding import EmbeddingSpec
from treadle.store import opening
from treadle.store.keys import DatabaseKey
from treadle.store.migrations import MIGRATIONS
from treadle.store.sessions import SessionStore
from treadle.store.sqlite import SqliteDatabase
from treadle.store.stats import stats_of
from treadle.store.verifying import verify
from treadle.testing import ServerExited, call

KEY = DatabaseKey("5a" * 32, "the test")
ONE_SESSION = """
    INSERT INTO sessions (owner, id, agent_id, created_at, updated_at, name, backend, metadata,
        last_seq, epoch, restore_from, messages, cost)
    VALUES ('ann', 's', 'a', 1, 1, '', '', '{}', 2, 0, 1, 1, 0);
    INSERT INTO entries VALUES ((1 << 32) + 1, 'ann', 1, 1, 1, CAST(
        '{"kind":"started","agent_id":"a","revision":"","question":{"text":"heirloom"}}' AS BLOB));
    INSERT INTO entries VALUES ((1 << 32) + 2, 'ann', 1, 1, 0,
        CAST('{"kind":"ended","outcome":"completed"}' AS BLOB));
"""


def old_store(folder, version):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "MIGRATIONS", MIGRATIONS[:version])
        with closing(opening.open_for_writing(folder / "treadle.db", KEY)) as database:
            database.executescript(ONE_SESSION)
    return folder / "treadle.db"


def spoil(path, page):
    with path.open("r+b") as file:
        file.seek(page * 4096 - 2000)
        file.write(b"spoilt")


def root_page(server, table):
    with open_store(server) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        return database.execute(query, (table,)).fetchone()[0]


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS)))
async def test_each_earlier_format_is_backed_up_and_then_migrated(tmp_path, version):
    path = old_store(tmp_path, version)

    database = SqliteDatabase(path, KEY)
    store = SessionStore(database)
    await store.index.note_backlog()
    hits = await store.index.search("ann", None, "heirloom", 5, Search(EmbeddingSpec(), None).find)
    await store.purge(await store.get(SessionKey("ann", "s")))
    await database.aclose()
    await SqliteDatabase(path, KEY).aclose()

    assert [hit.session_id for hit in hits] == ["s"]
    (backup,) = tmp_path.glob(f"format-{version}-*")
    stats, findings = stats_of(backup, KEY), verify(backup, KEY)
    assert (stats.format, stats.counts["entries"]) == (version, 2)
    assert not findings.damage + findings.flaws
    assert (stats_of(path, KEY).format, verify(path, KEY).sessions) == (len(MIGRATIONS), 0)


def test_without_room_for_the_backup_nothing_is_migrated(tmp_path):
    path = old_store(tmp_path, len(MIGRATIONS) - 1)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        with pytest.raises(StartupError, match=r"backup that comes first failed.*free bytes"):
            opening.open_for_writing(path, KEY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert path.read_bytes() == before
    assert {file.name for file in tmp_path.glob("*")} <= {
        f"treadle.db{end}" for end in ("", "-wal", "-shm")
    }


def test_a_kill_during_a_migration_leaves_the_old_format(tmp_path):
    path = old_store(tmp_path, 1)
    dying = f"""
import os, pathlib
from treadle.store import keys, opening
def connect(*args, real=opening.connect, **named):
    database = real(*args, **named)
    database.execute("PRAGMA cache_size = 1")  # so that the half-done work reaches the disk
    database.set_trace_callback(lambda sql: "artifact_chunks" in sql and os.kill(os.getpid(), 9))
    return database
opening.connect = connect
opening.open_for_writing(pathlib.Path("treadle.db"), keys.DatabaseKey("{KEY.secret}", ""))
"""
    assert subprocess.run([sys.executable, "-c", dying], cwd=tmp_path).returncode == -9

    assert stats_of(path, KEY).format == 1
    opening.open_for_writing(path, KEY).close()
    assert (stats_of(path, KEY).format, verify(path, KEY).entries) == (len(MIGRATIONS), 2)


@pytest.mark.parametrize("size", [0, 10, 4096, 30_000, None])
def test_a_cut_off_or_missing_file_is_reported_and_never_replaced(tmp_path, size):
    path = old_store(tmp_path, len(MIGRATIONS))
    if size is None:
        path.rename(tmp_path / "treadle.db-wal")
    else:
        os.truncate(path, size)

    def files():
        kept = (file for file in tmp_path.iterdir() if not file.name.endswith("-shm"))
        return {file: data for file in kept if (data := file.read_bytes())}

    before = files()
    with pytest.raises(StartupError, match="is missing" if size is None else "damaged"):
        opening.open_for_writing(path, KEY)
    assert files() == before


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_damage_fails_only_the_calls_that_meet_it_and_stops_a_start(serve, model):
    server = await serve(one_agent())
    path, model.otherwise = server.data / "treadle.db", "OK."
    for session in ("sound", "garbled"):
        await weave(server, "Hi", session_id=session)
    await server.client.sessions.SearchSessions(sessions_pb2.SearchSessionsRequest(query="hi"))
    file = await upload(server, "noise.bin", os.urandom(50_000))
    agents = root_page(server, "agents")
    with open_store(server) as database:
        database.execute("UPDATE entries SET body = x'7b' WHERE id = (2 << 32) + 1")
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    spoil(path, path.stat().st_size // 4096)  # the end of the upload

    with refused("DATA_LOSS", "treadle db verify"):
        await content(server, file)
    with refused("DATA_LOSS", "treadle db verify"):
        await history(server, "garbled")
    delete = session_pb2.DeleteSessionRequest(session_id="garbled")
    assert (await server.client.loom.DeleteSession(delete)).success
    erase = artifact_pb2.DeleteArtifactRequest(id=file.id, hard_delete=True)
    with refused("DATA_LOSS"):
        await server.client.loom.DeleteArtifact(erase)
    await weave(server, "Still here?", session_id="sound")
    assert len(await history(server, "sound")) == 4
    await server.stop()
    key = DatabaseKey(server.env["TREADLE_DB_KEY"], "")
    assert len(verify(path, key).damage) == 1

    spoil(path, agents)
    before = path.read_bytes()
    with pytest.raises(ServerExited, match="treadle db verify"):
        await server.start()
    assert path.read_bytes() == before and "Traceback" not in server.log


@pytest.mark.slow
async def test_odd_bytes_and_special_tokens_are_stored_searched_and_exported(serve, model):
    special = "<|endoftext|> <|fim_prefix|>"
    tool = f"import treadle\n@treadle.tool\ndef odd():\n    return b'needle a\\0b\\xff {special}'\n"
    server = await serve(with_tools(tool, "odd", prompt=special))
    model.will(call("odd"), "Done.", "Again.")

    await weave(server, special, session_id="s")
    await server.restart(signal.SIGKILL)
    await weave(server, "Next", session_id="s")

    result, sent = f"needle a␀b\\xff {special}", model.requests[-1]
    assert special in sent.system and (sent.texts[0], sent.texts[2]) == (special, result)
    exported = [entry.get("text") for entry in await journal(server, "s")]
    assert result.replace("␀", "\0") in exported
    search = sessions_pb2.SearchSessionsRequest(query="needle")
    (hit,) = (await server.client.sessions.SearchSessions(search)).hits
    assert hit.passage == result.replace("␀", " ")


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_twenty_sessions_outwait_a_lock_of_three_seconds(serve, model):
    server = await serve(one_agent())
    model.otherwise = "Saved."

    with open_store(server) as database:
        database.execute("BEGIN IMMEDIATE")
        turns = asyncio.gather(*(weave(server, "Hi", session_id=f"{n}") for n in range(20)))
        await asyncio.sleep(3)
        assert not model.requests and await server.agents()
        database.execute("COMMIT")
    await turns
    await server.restart(signal.SIGKILL)

    for number in range(20):
        assert await history(server, f"{number}") == [("user", "Hi"), ("assistant", "Saved.")]
