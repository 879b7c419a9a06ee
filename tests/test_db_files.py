"""treadle db backup, verify, restore, rekey and stats."""

import asyncio
import os
import secrets
import shutil
import signal
from contextlib import closing, suppress

import pytest
from cli_support import Treadle
from click.testing import CliRunner
from support import history, one_agent, weave, with_tools
from workspace_support import upload

from treadle.cli.db import db
from treadle.core.errors import StartupError
from treadle.doctor.storage import check_storage
from treadle.spec.settings import load_settings
from treadle.store import maintenance
from treadle.store.connection import connect
from treadle.store.keys import DatabaseKey
from treadle.store.opening import open_for_writing
from treadle.store.verifying import verify
from treadle.testing import ScriptedModel, Server, ServerExited, call, eventually

KEY, NEW_KEY = (DatabaseKey(secrets.token_hex(32), "the test") for _ in range(2))
TOOL = "import treadle\n@treadle.tool\ndef look():\n    return 'found'\n"
pytestmark = pytest.mark.sqlite_only


@pytest.fixture(scope="module")
def killed_folder(tmp_path_factory):
    """A real server's, with two sessions that are only in the WAL."""

    async def make(folder):
        async with ScriptedModel() as model:
            server = Server(folder / "p", model, scratch=folder, env={"TREADLE_DB_KEY": KEY.secret})
            for path, content in with_tools(TOOL, "look").items():
                server.write(path, content)
            async with server:
                model.will(call("look"), "A canary.", "Another.")
                await weave(server, "Look", session_id="a")
                await weave(server, "Hi", session_id="b")
                await upload(server, "noise.bin", os.urandom(100_000))
        return server.data

    return asyncio.run(make(tmp_path_factory.mktemp("killed")))


@pytest.fixture
def store(killed_folder, tmp_path, monkeypatch):
    shutil.copytree(killed_folder, tmp_path / ".treadle")
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("TREADLE_", "LOOM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TREADLE_DB_KEY", KEY.secret)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "new.key").write_text(NEW_KEY.secret + "\n")
    return tmp_path / ".treadle" / "treadle.db"


def run(*args, status=0):
    result = CliRunner().invoke(db, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def change(store, script):
    with closing(connect(store, KEY, read_only=False)) as database:
        database.executescript(script)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "-shm" not in file.name)
    return {file: data for file in files if (data := file.read_bytes())}


def rows(path):
    with closing(connect(path, KEY, read_only=True)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: database.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables}


def spoil(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(b"spoilt")


def test_compact_gives_free_space_back(store):
    change(store, "DELETE FROM artifacts")
    before, size = rows(store), store.stat().st_size

    run("compact")

    assert store.stat().st_size < size - 90_000 and rows(store) == before


@pytest.mark.slow
async def test_a_backup_under_load_restores_and_rekeys_into_a_working_server(
    serve, model, tmp_path
):
    server = await serve(one_agent())
    model.otherwise = "A canary."
    treadle, where = Treadle(server.env), ("--dir", server.root, "--data", server.data)
    backup, new_key, acknowledged = tmp_path / "backup.db", tmp_path / "new.key", []
    new_key.write_text("a passphrase with ' in it\n")

    async def talk():
        while not backup.exists():
            acknowledged.append(await weave(server, "Hi", session_id="busy"))
            await asyncio.sleep(0.01)

    talking = asyncio.create_task(talk())
    before = len(await eventually(lambda: acknowledged))
    await treadle("db", "backup", backup, *where)
    await talking
    assert b"canary" not in backup.read_bytes() and backup.stat().st_mode & 0o777 == 0o600
    assert "Stop it first" in (await treadle("db", "restore", backup, *where, status=1)).err
    await weave(server, "Later", session_id="later")
    await server.stop(signal.SIGKILL)

    async with treadle.on_terminal("db", "restore", backup, *where) as terminal:
        await terminal.expect("1 session")
        terminal.press("y\r")
        assert await terminal.process.wait() == 0
    said = await treadle("db", "rekey", "--new-key-file", new_key, *where)
    assert "keep the old key" in said.err
    (kept,) = server.data.glob("replaced-*")
    assert verify(kept, DatabaseKey(server.env["TREADLE_DB_KEY"], "")).sessions == 2

    server.env |= {"TREADLE_DB_KEY": "", "TREADLE_DB_KEY_FILE": str(new_key)}
    await server.start()
    assert len(await history(server, "busy")) >= 2 * before
    await weave(server, "Afresh", session_id="later")
    assert model.requests[-1].texts == ["Afresh"]


def test_a_backup_has_the_wal_in_it_and_overwrites_nothing_unasked(store, tmp_path):
    before = contents(store.parent)

    assert "2 sessions" in run("backup", "b.db")
    first = (tmp_path / "b.db").read_bytes()
    assert "--force" in run("backup", "b.db", status=1)
    assert "own files" in run("backup", f"{store}-wal", "--force", status=1)
    assert "Cannot write no/b.db" in run("backup", "no/b.db", status=1)
    assert (tmp_path / "b.db").read_bytes() == first
    run("backup", "b.db", "--force")
    run("backup", ".")
    run("backup", ".")

    assert (tmp_path / "b.db").read_bytes() != first
    assert len(list(tmp_path.glob("treadle-*.db"))) == 2 and not list(tmp_path.glob("*.db?*"))
    assert "is sound: 2 sessions" in run("verify", "b.db")
    assert '"messages": 6' in run("stats", "--json") and "Artifacts:" in run("stats")
    assert contents(store.parent) == before


def test_no_command_makes_a_key_or_a_store(store, tmp_path, monkeypatch):
    run("backup", "b.db")
    commands = [
        ["backup", "c.db"],
        ["verify"],
        ["stats"],
        ["compact"],
        ["rekey", "--new-key-file", "new.key"],
    ]
    before = contents(tmp_path)

    for command in commands:
        assert "There is no store" in run(*command, "--data", "typo", status=1)
    assert "Would restore" in run("restore", "b.db", "--data", "typo", "--dry-run")
    assert "Would restore" in run("restore", "b.db", "--dry-run")
    assert "Would encrypt" in run(*commands[-1], "--dry-run")
    for key, refusal in (("", "no database key"), (NEW_KEY.secret[::-1], "Wrong key")):
        monkeypatch.setenv("TREADLE_DB_KEY", key)
        for command in (*commands, ["restore", "b.db"]):
            assert refusal in run(*command, status=1)

    assert contents(tmp_path) == before and not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    ("script", "finding"),
    [
        ("DELETE FROM entries WHERE id = (1 << 32) + 2", '"a" of default-user: entry 2 is missing'),
        ("DELETE FROM entries WHERE id = (2 << 32) + 3", "has 2 entries, and should have 3"),
        ("UPDATE entries SET body = x'7bff' WHERE id = (2 << 32) + 1", "entry 1 cannot be read"),
        (
            """UPDATE entries SET body = '{"kind":"reset"}' WHERE id = (1 << 32) + 4""",
            "follows a tool call that has no result",
        ),
        (
            """UPDATE entries SET body = '{"kind":"reset"}' WHERE id = (1 << 32) + 2""",
            "is the result of no open tool call",
        ),
        ("DELETE FROM blobs WHERE instr(content, CAST('def look' AS BLOB))", "is missing"),
        ("UPDATE blobs SET content = x'00' WHERE rowid = 1", "does not match its hash"),
        ("DELETE FROM sessions WHERE id = 'b'", "3 rows of entries belong to no session"),
        ("DELETE FROM artifact_chunks", "does not match its checksum"),
        ("UPDATE artifact_terms_content SET c0 = 'other'", "inverted index for FTS5"),
    ],
)
def test_verify_names_what_is_wrong_and_repairs_nothing(store, script, finding):
    change(store, script)
    before = contents(store.parent)

    said = run("verify", status=1)

    assert finding in said and "backup" in said
    assert contents(store.parent) == before


def test_a_store_with_a_flaw_can_still_be_backed_up(store):
    change(store, "DELETE FROM entries WHERE id = (1 << 32) + 2")
    assert "entry 2 is missing" in run("backup", "b.db")
    assert "entry 2 is missing" in run("restore", "b.db")


@pytest.mark.slow
def test_any_spoilt_page_is_found_and_never_copied(store, tmp_path):
    run("backup", "good.db")
    good, bad, copy = (tmp_path / f"{name}.db" for name in ("good", "bad", "copy"))

    for offset in range(2000, good.stat().st_size, 4096):
        shutil.copy(good, bad)
        spoil(bad, offset)
        with suppress(StartupError):  # the first pages keep it from opening
            assert verify(bad, KEY).damage
        try:
            maintenance.back_up(bad, KEY, copy, replace=False)
        except StartupError as refusal:
            assert "damaged" in str(refusal) and not list(tmp_path.glob("copy*"))
        else:  # an index, which a copy builds afresh
            assert rows(copy) == rows(good)
            copy.unlink()

    before = contents(store.parent)
    shutil.copy(good, bad)
    spoil(bad, 4096 + 2000)  # the first table's page
    assert "HMAC verification failed" in run("verify", bad, status=1)
    assert "Nothing was changed" in run("restore", bad, status=1)
    os.truncate(bad, 40_000)
    assert "is damaged" in run("restore", bad, status=1)
    assert contents(store.parent) == before


@pytest.mark.parametrize("size", [0, 100, 40_000])
def test_a_restore_keeps_a_damaged_store_and_leaves_no_wal(store, size):
    run("backup", "b.db")
    store.write_bytes(os.urandom(size))

    run("restore", "b.db")

    assert not list(store.parent.glob("treadle.db?*"))
    assert sum(file.stat().st_size for file in store.parent.glob("replaced-*")) > 100_000
    assert "is sound: 2 sessions" in run("verify")


def test_an_old_backup_is_restored_with_its_own_key_on_a_new_machine(store, tmp_path, monkeypatch):
    run("backup", "b.db")
    (tmp_path / "old.key").write_text(KEY.secret)
    monkeypatch.setenv("TREADLE_DB_KEY", NEW_KEY.secret)

    run("restore", "b.db", "--key-file", "old.key", "--data", "fresh")

    assert verify(tmp_path / "fresh" / "treadle.db", NEW_KEY).sessions == 2


def test_rekey_leaves_the_shared_key_file_alone_and_refuses_what_is_unsafe(
    store, tmp_path, monkeypatch
):
    shared = tmp_path / "config" / "treadle" / "db.key"
    shared.parent.mkdir(parents=True)
    shared.write_text(KEY.secret)
    monkeypatch.delenv("TREADLE_DB_KEY")
    beside = shutil.copy("new.key", store.parent)

    assert "set already" in run("rekey", "--new-key-file", shared, status=1)
    assert "beside the data" in run("rekey", "--new-key-file", beside, status=1)
    with maintenance.without_server(store.parent):
        assert "Stop it first" in run("rekey", "--new-key-file", "new.key", status=1)
    assert str(shared) in run("rekey", "--new-key-file", "new.key")

    assert shared.read_text() == KEY.secret
    assert "Wrong key" in run("verify", status=1) and verify(store, NEW_KEY).sessions == 2


@pytest.mark.slow
def test_a_file_that_another_program_has_open_is_not_swapped(store):
    run("backup", "b.db")
    with closing(connect(store, KEY, read_only=True)) as reader:
        reader.execute("SELECT * FROM sessions").fetchall()
        assert "another program" in run("rekey", "--new-key-file", "new.key", status=1)
        assert "another program" in run("restore", "b.db", status=1)


@pytest.mark.slow
async def test_rekey_encrypts_a_plain_store(serve, model, tmp_path):
    plain = {"treadle.yaml": "storage: {sqlite: {encrypt: false}}", **one_agent()}
    server = await serve(plain, env={"TREADLE_DB_KEY": ""})
    model.will("A canary.")
    await weave(server, "Hi", session_id="s")
    await server.stop()
    (key := tmp_path / "new.key").write_text(NEW_KEY.secret)
    where = "--dir", server.root, "--data", server.data

    await Treadle(server.env)("db", "rekey", "--new-key-file", key, *where)

    assert not any(b"canary" in data for data in contents(server.data).values())
    with pytest.raises(ServerExited, match="is encrypted"):
        await server.start()
    (server.root / "treadle.yaml").unlink()
    server.env["TREADLE_DB_KEY_FILE"] = str(key)
    await server.start()
    assert await history(server, "s") == [("user", "Hi"), ("assistant", "A canary.")]


@pytest.mark.parametrize("command", ["rekey", "restore"])
def test_a_crash_at_any_step_leaves_a_whole_store(store, tmp_path, monkeypatch, command):
    """What a kill would leave is the folder as it is before and after each change to it."""
    shutil.copytree(store.parent, other := tmp_path / "other")
    change(other / "treadle.db", "DELETE FROM artifacts; UPDATE sessions SET updated_at = 7")
    run("backup", "b.db", "--data", other)
    original, moments = verify(store, KEY), []

    def watched(act):
        def step(*args, **named):
            moments.append(shutil.copytree(store.parent, tmp_path / f"at{len(moments)}"))
            return act(*args, **named)

        return step

    with monkeypatch.context() as patch:
        for name in ("fsync", "link", "unlink", "replace"):
            patch.setattr(os, name, watched(getattr(os, name)))
        run(command, *(["b.db"] if command == "restore" else ["--new-key-file", "new.key"]))

    def state(folder):
        try:
            return KEY, verify(folder / "treadle.db", KEY)
        except StartupError:
            return NEW_KEY, verify(folder / "treadle.db", NEW_KEY)

    old = KEY, original
    new = (NEW_KEY, original) if command == "rekey" else (KEY, verify(tmp_path / "b.db", KEY))
    states = list(map(state, moments))
    assert old != new and (states[0], states[-1]) == (old, new)
    assert all(each in (old, new) for each in states)


@pytest.mark.parametrize("then", ["serve", "wrong key", "compact"])
def test_a_kill_while_the_journal_mode_changes_is_undone(store, tmp_path, then):
    """SQLite makes that change under a rollback journal, which only a writer can play back."""
    run("compact")
    before, killed = rows(store), tmp_path / "killed" / "treadle.db"
    with closing(connect(store, KEY, read_only=False)) as database:
        database.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM artifacts")
        shutil.copytree(store.parent, killed.parent)
    said = run("verify", "--data", killed.parent, status=1)

    if then == "wrong key":
        with pytest.raises(StartupError, match="Wrong key"):
            open_for_writing(killed, NEW_KEY)
    if then == "compact":
        run("compact", "--data", killed.parent)
    else:
        open_for_writing(killed, KEY).close()

    assert rows(killed) == before and not verify(killed, KEY).damage
    assert "cut short" in said


def test_a_store_behind_a_link_is_changed_where_it_lies(store, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    for file in store.parent.glob("treadle.db*"):
        file.rename(volume / file.name)
    store.symlink_to(real := volume / "treadle.db")
    (tmp_path / "data").symlink_to(store.parent)
    for own in (real, "data/treadle.db", "data/treadle.lock"):
        assert "own files" in run("backup", own, "--force", status=1)
    run("backup", "b.db")
    real.write_bytes(b"damaged")

    run("restore", "b.db", "--data", "data")
    run("rekey", "--new-key-file", "new.key", "--data", "data")

    assert store.is_symlink() and list(volume.iterdir()) == [real]
    assert verify(real, NEW_KEY).sessions == 2
    assert [kept.is_symlink() for kept in store.parent.glob("replaced-*.db")] == [False]


def test_rekey_refuses_a_key_that_would_be_gone_afterwards(store):
    reader, writer = os.pipe()  # as in --new-key-file <(openssl rand -hex 32)
    with open(writer, "w") as pipe:
        pipe.write(NEW_KEY.secret)
    with open(reader):
        assert "ordinary file" in run("rekey", "--new-key-file", f"/dev/fd/{reader}", status=1)
    assert verify(store, KEY).sessions == 2


def test_force_replaces_neither_the_key_nor_a_store_in_use(store, tmp_path, monkeypatch):
    (key := tmp_path / "db.key").write_text(KEY.secret)
    monkeypatch.delenv("TREADLE_DB_KEY")
    monkeypatch.setenv("TREADLE_DB_KEY_FILE", str(key))

    assert "key" in run("backup", "db.key", "--force", status=1)
    with closing(open_for_writing(other := tmp_path / "other.db", KEY)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # as after a purge
        assert "in use" in run("backup", other, "--force", status=1)

    assert key.read_text() == KEY.secret and verify(other, KEY).sessions == 0


@pytest.mark.parametrize("fault", ["empty", "only a WAL", "link to nothing", "noise"])
def test_doctor_and_verify_refuse_a_store_as_the_server_does(store, tmp_path, fault):
    store.unlink()
    if fault != "only a WAL":
        store.with_name("treadle.db-wal").unlink()
    if fault == "link to nothing":
        store.symlink_to(tmp_path / "unmounted" / "treadle.db")
    elif fault != "only a WAL":
        store.write_bytes(os.urandom(8192 * (fault == "noise")))

    with pytest.raises(StartupError) as refusal:
        open_for_writing(store, DatabaseKey(KEY.secret, "TREADLE_DB_KEY"))

    cause = str(refusal.value).partition(". ")[0]
    findings = list(check_storage(load_settings(tmp_path, None, None)))
    assert ("error", f"{cause}.") in [(each.level, each.message) for each in findings]
    assert "none yet" not in str(findings) and cause in run("verify", status=1)
