"""The artifact RPCs and commands, on a real server."""

import base64
import gzip
import hashlib
import io
import random
import re
import tarfile
import zipfile

import pytest
from cli_support import Treadle
from support import one_agent, open_store, refused
from workspace_support import artifacts, content, tools_of, upload

from treadle._proto.loom.v1 import artifact_pb2 as pb
from treadle._proto.loom.v1 import session_pb2
from treadle.core.artifacts import Draft, Shelf
from treadle.core.records import SessionKey, SessionRecord
from treadle.spec.server import ServerSpec
from treadle.spec.workspace import ArtifactsSpec
from treadle.store.artifacts import ArtifactStore
from treadle.store.sessions import SessionStore
from treadle.store.sqlite import SqliteDatabase
from treadle.tools.files.archives import NotUnpacked, members

MALLORY = (("x-user-id", "mallory"),)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


async def test_an_upload_is_stored_found_read_and_deleted(serve):
    server = await serve({"treadle.yaml": "artifacts: {max_bytes: 1500000, user_bytes: 2000000}"})
    loom = server.client.loom

    sales = await upload(server, "sales.csv", b"city\nLisbon\n", purpose="Quarterly", tags=["q1"])
    again = await upload(server, "sales.csv", b"city\nOslo\n")
    image = await upload(server, "logo", b"\x89\0\xff", source="generated")

    assert (sales.path, sales.source, sales.content_type) == ("sales.csv", "user", "text/csv")
    assert sales.checksum == hashlib.sha256(b"city\nLisbon\n").hexdigest()
    assert re.fullmatch(r"sales-\d{8}-\d{6}\.csv", again.name)
    assert await content(server, sales, encoding="") == b"city\nLisbon\n"
    assert await content(server, image, encoding="") == base64.b64encode(b"\x89\0\xff")
    named = (await loom.GetArtifact(pb.GetArtifactRequest(name="sales.csv"))).artifact
    assert (named.id, named.access_count) == (sales.id, 1)
    page = await loom.ListArtifacts(pb.ListArtifactsRequest(limit=1, offset=1))
    assert ([each.id for each in page.artifacts], page.total_count) == ([again.id], 3)
    assert list(await artifacts(server, tags=["q1"], content_type="text/csv")) == ["sales.csv"]
    assert list(await artifacts(server, source="generated")) == ["logo"]
    for query in ("lisbon", "quarterly", 'q1 AND "(*'):
        found = await loom.SearchArtifacts(pb.SearchArtifactsRequest(query=query))
        assert [each.id for each in found.artifacts] == [sales.id]

    assert not await artifacts(server, MALLORY)
    request = pb.SearchArtifactsRequest(query="lisbon")
    assert not (await loom.SearchArtifacts(request, metadata=MALLORY)).artifacts
    for rpc, request in (
        (loom.GetArtifact, pb.GetArtifactRequest(id=sales.id)),
        (loom.GetArtifact, pb.GetArtifactRequest(name="sales.csv")),
        (loom.GetArtifactContent, pb.GetArtifactContentRequest(id=sales.id)),
        (loom.DeleteArtifact, pb.DeleteArtifactRequest(id=sales.id)),
    ):
        with refused("NOT_FOUND", "There is no artifact"):
            await rpc(request, metadata=MALLORY)

    for name in ("../up", "/etc/x", "a\nb", "a\\b", "x" * 600):
        with refused("INVALID_ARGUMENT", "cannot name a file"):
            await upload(server, name, b"x")
    with refused("INVALID_ARGUMENT", "content"):
        await upload(server, "empty", b"")
    with refused("INVALID_ARGUMENT", "artifact-offset"):
        await content(server, sales, (("artifact-offset", "-1"),))
    with refused("NOT_FOUND", "no session"):
        await upload(server, "a", b"x", (("session-id", "gone"),))
    with refused("RESOURCE_EXHAUSTED", "artifacts.max_bytes"):
        await upload(server, "big", bytes(1_500_001))
    big = await upload(server, "big", bytes(1_500_000))
    with refused("FAILED_PRECONDITION", "max_size_mb"):
        await content(server, big, max_size_mb=1)

    await loom.DeleteArtifact(pb.DeleteArtifactRequest(id=big.id))
    assert "big" not in await artifacts(server)
    assert (await artifacts(server, include_deleted=True))["big"].deleted_at
    assert await loom.GetArtifactStats(pb.GetArtifactStatsRequest()) == pb.GetArtifactStatsResponse(
        total_files=3, total_size_bytes=25, user_files=2, generated_files=1, deleted_files=1
    )
    with refused("NOT_FOUND"):
        await content(server, big)
    with refused("RESOURCE_EXHAUSTED", "artifacts.user_bytes"):
        await upload(server, "big", bytes(1_500_000))
    await loom.DeleteArtifact(pb.DeleteArtifactRequest(id=big.id, hard_delete=True))
    assert (await upload(server, "big", bytes(1_500_000))).name == "big"

    await upload(server, "pack.zip", zipped({"in/a.txt": "A"}))
    assert await content(server, (await artifacts(server))["pack/in/a.txt"]) == b"A"


async def test_agents_see_uploads_and_a_purge_takes_their_files(serve, model):
    server = await serve(one_agent(tools=["file_read", "file_write", "workspace"]))
    use, in_session = tools_of(server, model), (("session-id", "s"),)
    await upload(server, "brief.txt", b"Hello")
    await upload(server, "secret.txt", b"Hers", MALLORY)

    assert await use("file_read", path=".") == "brief.txt (5 bytes; uploaded by the user)"
    assert "only they can delete" in await use("workspace", action="delete", filename="brief.txt")
    await use("file_write", path="out.txt", content="aardvark")
    first = (await artifacts(server, in_session))["out.txt"]
    await use("file_write", path="out.txt", content=" okapi", mode="append")
    await upload(server, "only-here.txt", b"quagga", in_session)

    assert (first.path, first.metadata["session_id"]) == ("sessions/s/out.txt", "s")
    assert await content(server, first) == b"aardvark okapi"
    assert await use("file_read", path="only-here.txt") == "quagga"
    assert list(await artifacts(server, in_session)) == ["only-here.txt", "out.txt"]
    session = await server.client.loom.GetSession(session_pb2.GetSessionRequest(session_id="s"))
    listed = await server.client.loom.ListSessions(session_pb2.ListSessionsRequest())
    assert [each.artifact_count for each in (session, *listed.sessions)] == [2, 2]

    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id="s"))
    assert list(await artifacts(server, include_deleted=True)) == ["brief.txt"]
    if "TREADLE_DATABASE" in server.env:  # test_postgres_search.py looks into those tables
        return
    with open_store(server) as store:
        tables = store.execute(
            "SELECT name FROM sqlite_master WHERE name LIKE 'artifact%' AND type = 'table'"
        )
        left = str(
            [store.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables.fetchall()]
        )
    assert "Hello" in left and not re.search("ardvark|kapi|uagga|out.txt", left)


@pytest.mark.slow
async def test_the_commands_move_a_file_larger_than_a_reply(serve, tmp_path):
    server = await serve({"treadle.yaml": "limits: {request_bytes: 5000000}"})
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address}, tmp_path)
    (tmp_path / "big.bin").write_bytes(data := random.Random(1).randbytes(4_500_000))

    stored = (await treadle("artifacts", "add", "big.bin", "--json")).json
    with refused("FAILED_PRECONDITION", "artifact-offset"):
        await content(server, pb.Artifact(id=stored["id"]))
    assert (await treadle("artifacts", "export", "big.bin")).raw == data
    too_big = await treadle("artifacts", "add", "-", "--name", "x", stdin=data * 2, status=1)
    assert "limits.request_bytes" in too_big.err


async def test_a_fork_has_its_own_copy_and_a_sweep_purges_what_expired(tmp_path):
    database = SqliteDatabase(tmp_path / "treadle.db", None)
    try:
        sessions = SessionStore(database)
        spec = ServerSpec(artifacts=ArtifactsSpec(keep_deleted_days=1e-12))
        store, source, fork = ArtifactStore(database, spec), Shelf("u", "a"), Shelf("u", "b")
        record = await sessions.append(SessionRecord(0, *source, "agent", 0, 0), (), 1)
        await sessions.append(SessionRecord(0, *fork, "agent", 0, 0), (), 1)
        await store.put(source, Draft("a.txt", b"ibex", tags=["t"]), "replace")

        await store.copy_session(SessionKey(*source), SessionKey(*fork))
        await sessions.purge(record)

        (copy,) = await store.search(fork, "ibex", 5)
        assert (await store.content(copy), copy.tags) == (b"ibex", ("t",))
        await store.delete(copy, hard=False)
        assert await store.get("u", copy.id)
        await store.sweep()
        assert not await store.get("u", copy.id)
    finally:
        await database.aclose()


def test_only_the_regular_files_of_an_archive_are_unpacked():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        file, link = tarfile.TarInfo("./d/a.txt"), tarfile.TarInfo("link")
        file.size, link.type, link.linkname = 1, tarfile.SYMTYPE, "d/a.txt"
        archive.addfile(file, io.BytesIO(b"A"))
        archive.addfile(link)

    assert members("p.tar.gz", buffer.getvalue(), 100_000) == {"p/d/a.txt": b"A"}
    assert members("book.xlsx", zipped({"a": "A"}), 100) == {}


@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("a.zip", zipped({"../up": "x"}), "leads outside"),
        ("a.zip", zipped({"/top": "x"}), "absolute"),
        ("a.zip", zipped({"a": "x" * 600, "b": "x" * 600}), "larger than"),
        ("a.zip", zipped(dict.fromkeys(map(str, range(201)), "")), "over 200 files"),
        ("a.tgz", gzip.compress(bytes(100_000)), "larger than"),
        ("a.tar", b"not an archive", "damaged"),
    ],
    ids=range(6),
)
def test_an_unsafe_archive_stays_packed(name, data, why):
    with pytest.raises(NotUnpacked, match=why):
        members(name, data, 1000)
