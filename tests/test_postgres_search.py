"""Searching sessions, artifacts and documents on PostgreSQL, with its indexes and without."""

import asyncio
import re
import secrets
import signal
from collections import Counter
from contextlib import asynccontextmanager

import psycopg
import pytest
from browser_support import chromium
from knowledge_support import Reader
from playwright.async_api import expect
from postgres_support import ordinary_user, postgres_server
from replica_support import database, everything_in, query, replicas
from support import agent_file, caller, refused, weave
from test_search import found, meaning
from workspace_support import artifacts, content, upload

from treadle._proto.loom.v1 import artifact_pb2, session_pb2
from treadle.core.errors import TreadleError
from treadle.spec.storage import PostgresSpec
from treadle.store.corpus import Selection, corpus_in
from treadle.store.documents.catalogue import Document
from treadle.store.documents.holder import Chunk, rows_of
from treadle.store.documents.shared import SharedCatalogue
from treadle.store.keys import DatabaseKey
from treadle.store.passages import prepared
from treadle.store.postgres.chunks import Chunks, PostgresHolder
from treadle.store.postgres.database import PostgresDatabase
from treadle.store.sqlite import SqliteDatabase
from treadle.testing import call, eventually
from treadle.testing.server import ServerExited

pytestmark = pytest.mark.slow
INDEXES = "TREADLE_STORAGE_POSTGRES_SEARCH_INDEXES"
ON = {INDEXES: "true", "TREADLE_STORAGE_POSTGRES_LEASE_SECONDS": "2"}
FILES = {
    "treadle.yaml": "embedding: {provider: openai}\nserver: {poll_seconds: 0.25}",
    "agents/default.yaml": agent_file("default", tools=["recall"]),
}
WITH_DOCUMENTS = FILES | {
    "agents/clerk.yaml": agent_file("clerk", knowledge=["docs"]),
    "docs/walrus.md": "---\nteam: narwhal\n---\n# Gazelle\nThe puppy likes marzipan.",
    "docs/b.txt": "Open at nine.",
}
WORDS = "walrus|narwhal|gazel|puppi|puppy|marzipan|xylophon|quagga|okapi|ibex|lemur"
OWNED = "passages passages_signs passages_vectors indexed_sessions artifact_terms".split()
ADA = caller("ada")


@pytest.fixture(scope="module")
def url():
    with database() as url:
        yield url


def count(server, rows, **options):
    return query(server, f"SELECT count(*) FROM {rows}", **options)[0][0]


def readable(server):
    return set(re.findall(WORDS, everything_in(server).lower()))


async def say(server, text, user="ada", session="s"):
    server.model.otherwise, server.model.embed = "OK.", meaning
    await weave(server, text, user=user, session_id=session, agent_id="default")


async def files_with(server, words, metadata=ADA):
    request = artifact_pb2.SearchArtifactsRequest(query=words)
    reply = await server.client.loom.SearchArtifacts(request, metadata=metadata)
    return [each.name for each in reply.artifacts]


async def fill(server):
    await say(server, "My puppy plays the xylophone")
    metadata = [*ADA, ("session-id", "s")]
    return await upload(server, "quagga.txt", b"okapi", metadata, purpose="ibex", tags=["lemur"])


async def purge(server):
    request = session_pb2.DeleteSessionRequest(session_id="s")
    await server.client.loom.DeleteSession(request, metadata=ADA)


async def test_replicas_share_the_indexes_and_users_do_not(tmp_path, url):
    async with replicas(tmp_path, url, FILES, env=ON) as (one, other):
        for number in range(6):
            writer, reader = (one, other) if number % 2 else (other, one)
            await say(writer, f"Ticket INV-{number} is open")
            assert f"Ticket INV-{number} is open" in await found(reader, f"inv-{number}", "ada")
        await say(one, " ".join(f"part{number}" for number in range(60_000)), session="long")
        both = await asyncio.gather(*(found(each, "part59999", "ada") for each in (one, other)))
        assert all(any(hit.endswith("part59999") for hit in hits) for hits in both)
        await fill(one)
        await say(other, "A puppy of my own", "bob")
        await upload(other, "own.txt", b"okapi", caller("bob"))
        rows = "".join(f"INV-{number},x\n" for number in range(10_000)).encode()
        await upload(one, "rows.csv", rows, ADA)

        assert await eventually(lambda: found(other, "dog", "ada")) == [
            "My puppy plays the xylophone"
        ]
        assert await files_with(other, "okapi") == await files_with(one, "lemurs") == ["quagga.txt"]
        assert await files_with(other, "INV-9999") == ["rows.csv"]
        assert await files_with(one, "okapi", caller("bob")) == ["own.txt"]
        await eventually(lambda: count(one, "passages_vectors WHERE owner = 'bob'") == 2)
        await eventually(lambda: not count(one, "passages_signs WHERE signs IS NULL"))
        times = Counter(text for text in one.model.embedded if " " in text)
        assert len(times) == 6 + 16 + 2 and set(times.values()) == {1}

        for table in (*OWNED, "artifacts", "artifact_chunks"):
            assert query(one, f"SELECT DISTINCT owner FROM {table}", scope="=bob") == [("bob",)]
            assert count(one, table, scope="") == 0
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            query(one, "UPDATE passages SET owner = 'ada'", scope="=bob")

        assert {"xylophon", "quagga", "ibex", "lemur"} <= readable(one)
        await purge(other)
        assert readable(one) == {"puppi", "okapi"}  # Bob's
        assert not await found(one, "xylophone", "ada")


async def test_what_a_dead_replica_left_is_indexed_and_the_newest_model_counts(tmp_path, url):
    async with replicas(tmp_path, url, FILES, env=ON) as (doomed, heir):
        await say(doomed, "My puppy is ill")
        await doomed.stop(signal.SIGKILL)
        await eventually(lambda: count(heir, "passages_vectors") == 2, 60)  # with no search
        assert await found(heir, "sick dog", "ada") == ["My puppy is ill"]

        heir.model.embedded.clear()
        doomed.write("treadle.yaml", "embedding: {provider: openai, model: another}")
        await doomed.start()
        await eventually(lambda: "another embedding model" in heir.log)
        assert await eventually(lambda: found(doomed, "sick dog", "ada")) == ["My puppy is ill"]
        assert not await found(heir, "sick dog", "ada") and await found(heir, "puppy", "ada")
        assert heir.model.embedded.count("My puppy is ill") == 1


async def test_without_indexes_searches_work_and_the_store_holds_no_word(tmp_path, url):
    async with replicas(tmp_path, url, WITH_DOCUMENTS) as (one, other):
        stored = await fill(one)
        assert await found(other, "puppies", "ada", session_id="s") == [
            "My puppy plays the xylophone"
        ]
        await say(one, "東京都に住む")
        assert await found(other, "東京", "ada", session_id="s") == ["東京都に住む"]
        one.model.will(call("recall", {"query": "xylophones"}))
        await say(other, "What about xylophones?")
        recalled = one.model.requests[-1].texts[-1].splitlines()[1:]
        assert recalled == ["msg:1 user: My puppy plays the xylophone"]
        with refused("FAILED_PRECONDITION", "storage.postgres.search_indexes"):
            await found(one, "puppy", "ada")
        with refused("NOT_FOUND"):
            await found(other, "puppy", "bob", session_id="s")

        for word in ("quagga", "okapi", "ibex", "lemur"):
            assert await files_with(other, word) == ["quagga.txt"]
        assert not await files_with(other, "okapi", caller("bob"))
        assert list(await artifacts(other, ADA, tags=["lemur"])) == ["quagga.txt"]
        assert await content(other, stored, ADA) == b"okapi"

        await Reader(one, "clerk").indexed()
        for server in (one, other):
            assert await Reader(server, "clerk").paths("marzipan nine", type="markdown") == [
                "docs/walrus.md"
            ]
            assert await Reader(server, "clerk").texts("nine") == ["Open at nine."]
            assert "search_indexes" in await Reader(server, "clerk").degraded()
            assert "search_indexes is false" in server.log
        assert not readable(one) and stored.checksum not in everything_in(one)
        assert not one.model.embedded and not any(count(one, table) for table in OWNED)

        await purge(one)
        assert not await files_with(other, "okapi")
        await one.save(
            "agents/big.yaml", agent_file("big", knowledge={"folders": "docs", "index": "lancedb"})
        )
        assert "replicas on PostgreSQL do not share" in (await one.agents())["big"].error


async def test_a_rolling_change_builds_the_indexes_and_another_removes_them(tmp_path, url):
    async def turn(server, value):
        server.env[INDEXES] = value
        await server.restart()

    async with replicas(tmp_path, url, WITH_DOCUMENTS) as (one, other):
        await fill(one)
        await Reader(one, "clerk").indexed()

        await turn(one, "true")
        await say(other, "A late marzipan")
        assert await found(one, "marzipan", "ada") == ["A late marzipan"]
        assert await files_with(one, "okapi") == ["quagga.txt"]
        assert await eventually(lambda: Reader(one, "clerk").paths("dog")) == ["docs/walrus.md"]
        await eventually(lambda: count(one, "passages_vectors") == 4)
        await other.restart()  # which looks at once for indexes to remove
        assert await Reader(other, "clerk").paths("marzipan") == ["docs/walrus.md"]
        assert not await Reader(other, "clerk").paths("dog")
        assert {"xylophon", "okapi", "gazel"} <= readable(one) and "removed" not in other.log

        await turn(one, "false")
        await eventually(lambda: not readable(one), 30)
        assert not any(count(one, table) for table in (*OWNED, "chunks_vectors"))
        assert not count(one, "chunks_signs WHERE signs IS NOT NULL")
        assert await Reader(one, "clerk").paths("marzipan") == ["docs/walrus.md"]

        await turn(other, "true")
        assert await eventually(lambda: found(other, "dog", "ada")) == [
            "My puppy plays the xylophone"
        ]


async def test_one_replica_indexes_documents_and_one_that_lags_undoes_nothing(tmp_path, url):
    def passages_embedded():
        return sorted(text for text in first.model.embedded if text.endswith("."))

    async with replicas(tmp_path, url, WITH_DOCUMENTS, env=ON) as (first, second):
        await second.stop()
        await Reader(first, "clerk").indexed()
        reader = Reader(await second.start(), "clerk")  # and so `first` is the one that indexes
        before = passages_embedded()
        assert (await reader.indexed()).passages_embedded == len(set(before)) == len(before) == 2

        first.write("docs/b.txt", "Open at ten.")
        first.write("docs/c.txt", "Open on Sunday.")
        first.write("docs/bad.pdf", b"%PDF-1 no")
        (first.root / "docs/walrus.md").unlink()
        assert "docs/bad.pdf" in (await reader.indexed()).problems[0]
        assert sorted(await reader.texts("open marzipan")) == ["Open at ten.", "Open on Sunday."]

        await first.stop(signal.SIGKILL)
        await reader.indexed()
        assert sorted(await reader.texts("open marzipan")) == ["Open at ten.", "Open on Sunday."]
        second.write("docs/b.txt", "Open at ten.")
        second.write("docs/c.txt", "Open on Monday.")
        (second.root / "docs/walrus.md").unlink()
        await reader.indexed()
        await second.restart(signal.SIGKILL)
        await (reader := Reader(second, "clerk")).indexed()
        assert sorted(await reader.texts("open marzipan")) == ["Open at ten.", "Open on Monday."]
        later = ["Open at ten.", "Open on Sunday.", "Open on Monday."]
        assert passages_embedded() == sorted([*before, *later])

        query(second, "UPDATE document_versions SET dropped_at = dropped_at - interval '1 minute'")
        await eventually(lambda: count(second, "chunks") == count(second, "chunks_vectors") == 2)
        await (reader := Reader(await first.start(), "clerk")).indexed(force=True)
        assert passages_embedded().count("Open on Monday.") == 2

        await asyncio.gather(first.stop(), second.stop())
        query(first, "UPDATE document_indexes SET used_at = 0")
        first.write("agents/clerk.yaml", agent_file("clerk"))
        await first.start()
        tables = "chunks", "documents", "document_versions", "document_indexes"
        await eventually(lambda: not any(count(first, table) for table in tables))


@asynccontextmanager
async def store(url, schema, indexes=True):
    spec = PostgresSpec(dsn=url, schema=schema, search_indexes=indexes)
    opened = PostgresDatabase(spec, lambda _: DatabaseKey("00" * 32, "a test"))
    try:
        await opened.fleet.join()
        yield opened
    finally:
        await opened.aclose()


async def test_a_writer_of_documents_that_was_replaced_can_change_nothing(url):
    async with store(url, f"test_{secrets.token_hex(8)}") as opened:
        catalogue, corpus = SharedCatalogue(opened, "key"), Chunks(opened)
        old = PostgresHolder(corpus, catalogue)
        new = PostgresHolder(corpus, SharedCatalogue(opened, "key"))
        await old.take_over()
        await old.add({1: rows_of(1, [Chunk("Half written", "")])})
        await new.take_over()
        await new.add({2: rows_of(2, [Chunk("Being written", "")])})

        for write in (
            lambda: old.add({3: rows_of(3, [Chunk("Late", "")])}),
            lambda: catalogue.change("key", [Document("a.txt", version=1, passages=1)]),
            lambda: old.remove([1]),
        ):
            with pytest.raises(TreadleError, match="taken over"):
                await write()
        dropped = "SELECT version, dropped_at IS NOT NULL FROM document_versions ORDER BY 1"
        rows = await opened.read(lambda db: db.execute(dropped).fetchall())
        assert rows == [(1, True), (2, False)]


TEXTS = [
    "Running cafés pay INV-2024_7",
    "INV 7 of 2024 runs and runs",
    "東京都に住む",
    "京都と東北",
    "it's a back\\slash & a 'quote' | !not <-> a:*",
    "ＦＵＬＬ width, Straße, ÉCOLE, привет, a\0b",
    "see https://example.com/a_b?c=1 or ada@example.com <b>bold</b>",
    "x" * 5_000,
    "",
]
QUERIES = [
    *("run", "CAFE", "inv-2024_7", "2024-inv", "inv 7", "東京", "京都に", "'quote'", "back\\slash"),
    *(
        "& | !",
        "a:*",
        "!not",
        "full",
        "ecole",
        "ПРИВЕТ",
        "a\0b",
        "example",
        "bold",
        "the",
        "ⓐ",
        "½",
    ),
]


@pytest.mark.parametrize("indexes", [True, False])
async def test_a_query_finds_what_it_finds_on_sqlite(tmp_path, url, indexes):
    async def results(opened):
        corpus = corpus_in(opened, "chunks")
        for row, text in enumerate(["To be deleted: run", *TEXTS]):
            await opened.write(lambda db: corpus.put(db, row, prepared(text), place=b""))  # noqa: B023
        assert 0 in await Selection(corpus).by_words("run", 9)
        await opened.write(lambda db: corpus.delete(db, [0]))
        return {words: await Selection(corpus).by_words(words, 9) for words in QUERIES}

    sqlite = SqliteDatabase(tmp_path / "treadle.db", None)
    try:
        expected = await results(sqlite)
    finally:
        await sqlite.aclose()
    async with store(url, f"test_{secrets.token_hex(8)}", indexes) as opened:
        assert await results(opened) == expected and sum(map(bool, expected.values())) > 14


async def test_the_newest_part_of_a_huge_session_is_searched_in_memory(tmp_path, url):
    async with replicas(tmp_path, url, FILES, 1) as (server,):
        await say(server, "An early walrus")
        for number in range(9):
            await say(server, "Filler words. " * 280_000 + f"okapi{number}")

        assert (await found(server, "okapi8", "ada", session_id="s"))[0].endswith("okapi8")
        assert not await found(server, "walrus", "ada", session_id="s")
        assert server.log.count("too large to search whole") == 1


async def test_only_embeddings_need_pgvector(tmp_path):
    with postgres_server() as superuser:
        url = ordinary_user(superuser)
        with psycopg.connect(superuser, dbname=url.rpartition("/")[2], autocommit=True) as db:
            db.execute("DROP EXTENSION IF EXISTS vector")
        async with replicas(tmp_path, url, FILES | {"treadle.yaml": "{}"}, 1, env=ON) as (server,):
            await say(server, "My puppy is ill")
            assert await found(server, "puppy", "ada") == ["My puppy is ill"]
            server.write("treadle.yaml", FILES["treadle.yaml"])
            with pytest.raises(ServerExited, match="CREATE EXTENSION vector"):
                await server.restart()


async def test_the_console_says_why_it_cannot_search_across_sessions(tmp_path, url):
    async with chromium() as browser, replicas(tmp_path, url, FILES, 1, http=True) as (server,):
        page = await browser.new_page()
        await page.goto(f"{server.url}/console/#/sessions?q=puppy")
        await expect(page.locator("main")).to_contain_text("search_indexes: true", timeout=20_000)
        await expect(page.get_by_role("searchbox")).to_have_value("puppy")
