"""An agent's documents, through the real server."""

import asyncio
import json
import os
import shutil
import signal

import duckdb
import pytest
import pytest_asyncio
from access_support import make_key, team_server
from backend_support import results
from cli_support import client_of
from knowledge_support import RETURNS, SETTINGS, Reader
from support import agent_file, open_store, refused
from test_documents import pdf

from treadle.client import Client
from treadle.testing import Failure, ScriptedModel, Server, eventually
from treadle.testing.model import word_vector

shared = pytest.mark.asyncio(loop_scope="module")
HANDBOOK = {
    "returns.md": RETURNS,
    "notes/parking.txt": "Welcome.\n\nThe garage closes at nine.\n",
    "manual.pdf": pdf("Unpack the bicycle.", "Error E-410 means a loose magnet."),
    "prices.csv": "part;price\nSaddle;49,50\nBell;7\n",
    "photo.png": b"\x89PNG",
    ".drafts/secret.md": "A hidden refund.",
}


def with_synonyms(text):
    return word_vector(text.replace("reimbursement", "refund"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    async with ScriptedModel() as model:
        server = Server(folder / "project", model, scratch=folder)
        server.model, model.embed = model, with_synonyms
        server.write("treadle.yaml", SETTINGS)
        server.write("agents/default.yaml", agent_file("default"))
        async with server:
            yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def handbook(server):
    folders = [{"path": "handbook", "metadata": {"shelf": "staff"}}]
    return await Reader.made(server, "handbook", HANDBOOK, {"folders": folders})


@shared
async def test_the_model_gets_passages_with_their_sources(server, handbook):
    async def best(query):
        first = (await handbook.tool(server.model, query=query))["passages"][0]
        return first["path"], first["place"], first["text"]

    found = await handbook.tool(server.model, query="reimbursement")  # which no document says

    assert found["passages"][0].pop("score") > 0.4
    assert found == {
        "passages": [
            {
                "path": "handbook/returns.md",
                "place": "Returns > Refunds",
                "metadata": {
                    "shelf": "staff",
                    "team": "Support",
                    "year": "2025",
                    "tags": ["policy", "money"],
                },
                "text": "Returns > Refunds\nA refund takes five days.",
            }
        ]
    }
    assert (await best("E-410"))[:2] == ("handbook/manual.pdf", "page 2")
    assert (await best("garage"))[:2] == ("handbook/notes/parking.txt", "lines 1-3")
    rows = "part: Saddle; price: 49,50\npart: Bell; price: 7"
    assert await best("saddle") == ("handbook/prices.csv", "rows 1-2", rows)
    assert len(await handbook.listed()) == 4 and not await handbook.degraded()
    assert list(await handbook.listed(limit=1, offset=2)) == ["handbook/prices.csv"]


@shared
async def test_filters_and_the_least_score_narrow_a_search(server, handbook):
    query, returns = "refund garage magnet saddle", ["handbook/returns.md"]

    assert len(await handbook.paths(query)) == len(await handbook.listed())
    assert len(await handbook.texts(query, limit=2)) == 2
    assert await handbook.paths(query, type="pdf") == ["handbook/manual.pdf"]
    assert await handbook.paths(query, path="notes") == ["handbook/notes/parking.txt"]
    assert await handbook.paths(query, path="handbook/**/*.md") == returns
    assert await handbook.paths(query, metadata={"tags": "Money", "shelf": "staff"}) == returns
    assert await handbook.paths("refund days garage", min_score=0.6) == returns
    assert (await handbook.tool(server.model, query=query, metadata={"year": 2025}))["passages"]
    none = await handbook.tool(server.model, query=query, metadata={"yaer": 2025})
    assert "No document passes" in none["note"] and "shelf, tags, team, title, year" in none["note"]
    assert "The query is empty" in await handbook.tool(server.model, query=" ")
    for wrong in ({"type": "docx"}, {"limit": 51}, {"min_score": float("nan")}):
        with refused("INVALID_ARGUMENT"):
            await handbook.search("refund", **wrong)
    with refused("FAILED_PRECONDITION", "has no documents"):
        await Reader(server, "default").status()


@shared
async def test_agents_share_an_index_and_search_only_their_own_folders(server, handbook):
    server.model.embedded.clear()
    files = {"a.md": "A refund for rivals.", "old/b.md": "An old refund.", "c.txt": "A refund."}
    own = {"path": "twin", "include": "*.md", "exclude": ["old"]}

    twin = await Reader.made(server, "twin", files, {"folders": ["./handbook/", own]})

    assert server.model.embedded == ["A refund for rivals."]
    assert await twin.paths("refund") == ["handbook/returns.md", "twin/a.md"]
    assert await twin.paths("refund", metadata={"shelf": "staff"}) == []
    assert await handbook.paths("refund rivals") == ["handbook/returns.md"]


@shared
async def test_changes_are_noticed_and_a_broken_document_keeps_its_last_good_version(server):
    files = {"a.md": "Open at nine.", "b.txt": "Open gate.", "c.md": RETURNS, "d.pdf": b"%PDF-1 no"}
    reader = await Reader.made(server, "shop", files)
    server.model.embedded.clear()

    server.write("shop/a.md", "Open at ten.")
    server.write("shop/c.md", "---\nteam: Support\ntags: [mum's-the-word\n---\nNo refund.")
    (server.root / "shop/b.txt").unlink()

    async def is_current():
        texts = await reader.texts("open")
        return texts == ["Open at ten."] and "shop/c.md:3: invalid YAML" in await reader.degraded()

    await eventually(is_current)
    assert "five days" in (await reader.texts("refund"))[0]
    listed = await reader.listed()
    assert listed["shop/c.md"].broken and "last good version stays" in listed["shop/c.md"].problem
    assert "damaged" in listed["shop/d.pdf"].problem and "skipped" in listed["shop/d.pdf"].problem
    assert "shop/c.md:3" in server.log and "the-word" not in server.log

    server.write("shop/c.md", RETURNS)
    (server.root / "shop/d.pdf").unlink()
    assert not (await reader.indexed()).problems
    assert set(server.model.embedded) - {"open", "refund"} == {"Open at ten."}


@shared
async def test_a_folder_that_is_missing_or_cannot_be_listed_is_not_an_empty_one(server):
    reader = await Reader.made(server, "late", {})
    assert "no such folder" in (await server.agents())["late"].metadata["warnings"]
    assert "late: there is no such folder" in await reader.degraded()

    server.write("late/a.txt", "Here now.")
    assert not (await reader.indexed()).problems

    async def has_no_warning():
        return "warnings" not in (await server.agents())["late"].metadata

    await eventually(has_no_warning)
    shutil.rmtree(server.root / "late")
    server.write("late", "A file in its place.")
    assert "cannot be listed" in (await reader.indexed()).problems[0]
    assert await reader.texts("here") == ["Here now."]


@shared
async def test_links_lead_neither_outside_the_folder_nor_to_the_servers_own_files(server):
    folder = server.root / "linked"
    server.write("linked/real.md", "A real embedding.")
    server.write("elsewhere/other.md", "Another embedding.")
    (folder / "inside.md").symlink_to("real.md")
    (folder / "outside.md").symlink_to("../elsewhere/other.md")
    (folder / "settings.txt").symlink_to("../treadle.yaml")
    (folder / "data").symlink_to(server.data)
    os.link(server.root / "treadle.yaml", folder / "hard.txt")
    os.mkfifo(folder / "pipe.txt")

    reader = await Reader.made(server, "linked", {})

    assert await reader.paths("embedding") == ["linked/inside.md", "linked/real.md"]
    problems = dict(each.split(": ", 1) for each in (await reader.status()).problems)
    assert "private to the server" in problems.pop("linked/hard.txt")
    assert "not a regular file" in problems.pop("linked/pipe.txt")
    assert set(problems) == {"linked/outside.md", "linked/settings.txt", "linked/data"}
    await server.save("agents/nosy.yaml", agent_file("nosy", knowledge=["linked/data"]))
    assert "private to the server" in (await server.agents())["nosy"].error


@shared
async def test_keywords_work_while_the_embedding_model_fails_and_the_result_says_so(server):
    reader = await Reader.made(server, "down", {"a.txt": "First."})
    server.model.embed = lambda text: Failure(503) if "Second" in text else with_synonyms(text)
    server.write("down/b.txt", "Second.")

    status = await reader.indexed(stage="embedding")
    found = await reader.tool(server.model, query="second")
    server.model.embed = with_synonyms

    assert (status.passages, status.passages_embedded) == (2, 1)
    assert "not finished (1 of 2" in found["note"] and found["passages"][0]["text"] == "Second."
    assert (await reader.indexed()).passages_embedded == 2


@shared
async def test_a_model_may_rerank(server):
    files = {"a.txt": "Red apple.", "b.txt": "Red car."}
    reader = await Reader.made(server, "ranked", files, {"folders": ["ranked"], "rerank": True})

    found = await reader.tool(server.model, query="red apple", between=['{"order": [2, 1]}'])

    assert [each["text"] for each in found["passages"]] == ["Red car.", "Red apple."]


@shared
@pytest.mark.slow
async def test_the_commands_index_list_and_search(server, handbook):
    treadle = client_of(server)

    done = await treadle("documents", "index", "handbook")
    found = await treadle("documents", "search", "handbook", "refund", "--where", "year=2025")
    listed = await treadle("documents", "list", "handbook", "--type", "pdf", "--json")

    assert done.out == "4 files, 6 passages, searched by keywords and meaning.\n"
    assert found.out.startswith("handbook/returns.md, Returns > Refunds (score 1.00)\n")
    assert [(each["path"], each["passages"]) for each in listed.json] == [
        ("handbook/manual.pdf", 2)
    ]


@shared
@pytest.mark.slow
async def test_a_duckdb_column_of_vectors_is_searched_by_meaning(server):
    with duckdb.connect(server.root / "faq.duckdb") as db:
        db.execute("CREATE TABLE faq (id INTEGER, answer TEXT, embedding FLOAT[], short FLOAT[2])")
        for number, text in enumerate(("Refund rules", "Garage hours", "Refund form")):
            vector = json.dumps(word_vector(text))
            db.execute("INSERT INTO faq VALUES (?, ?, ?, [1, 2])", (number, text, vector))
        db.execute("INSERT INTO faq (id, embedding) VALUES (7, NULL), (8, [1, NULL])")
    for name, column in (("faq", "embedding"), ("short", "short")):
        search = {"table": "faq", "column": column, "result_columns": ["answer"]}
        backend = {"type": "duckdb", "config": {"dsn": "faq.duckdb", "vector_search": search}}
        await server.save(f"agents/{name}.yaml", agent_file(name, backend=backend))
    where = [{"column": "id", "op": ">", "value": 0}]

    nearest, filtered = await results(
        server,
        server.model,
        "faq",
        ("find_similar", {"text": "reimbursement rules", "limit": 1}),
        ("find_similar", {"text": "reimbursement rules", "where": where, "min_score": 0.3}),
    )
    (wrong,) = await results(server, server.model, "short", ("find_similar", {"text": "rules"}))

    assert nearest == '{"columns":["answer","similarity"],"rows":[["Refund rules",1.0]]}'
    assert [row[0] for row in json.loads(filtered)["rows"]] == ["Refund form"]
    assert "have 2 dimensions" in wrong and "have 384" in wrong


@pytest.mark.slow
@shared
async def test_a_terminal_shows_a_bar_for_reading_and_then_for_embedding(server):
    await Reader.made(server, "bar", {"a.txt": "Some text."})
    server.model.embed = lambda text: Failure(503)

    async with client_of(server).on_terminal("documents", "index", "bar", "--force") as terminal:
        await terminal.expect("Embedding passages")
        await terminal.expect("0/1")
        server.model.embed = with_synonyms
        await terminal.expect("1 file, 1 passage")


@pytest.mark.slow
@shared
async def test_a_link_that_code_could_have_planted_is_not_followed(server):
    server.write("private/plan.md", "The plan.")
    (server.root / "out").mkdir()
    (server.root / "out/docs").symlink_to("../private")
    tools = {"builtin": ["run_python"], "folders": [{"path": "out", "writable": True}]}

    reader = await Reader.made(
        server, "coder", {}, ["out/docs"], tools=tools, config={"allow_code_execution": True}
    )

    assert await reader.texts("plan") == [] and "code can write" in await reader.degraded()


@pytest.mark.slow
@pytest.mark.parametrize(
    "index", ["sqlite", pytest.param("lancedb", marks=pytest.mark.sqlite_only)]
)
async def test_a_search_sees_one_whole_version_of_a_file_that_changes(serve, index):
    def edition(word):
        return "".join(f"# Part {n}\n{word} {'landmark' * (n % 100 == 0)}\n" for n in range(1500))

    server = await serve({"agents/default.yaml": agent_file("default")})
    knowledge = {"folders": ["big"], "index": index}
    reader = await Reader.made(server, "big", {"a.md": edition("first")}, knowledge)
    for word in ("second", "third"):
        server.write("big/a.md", edition(word))
        indexing = asyncio.create_task(reader.indexed())
        while not indexing.done():
            texts = await reader.texts("landmark", limit=50)
            assert len(texts) == 15 and len({text.split("\n")[1] for text in texts}) == 1
        assert (await indexing).passages == 1500 and len(await reader.texts(word)) == 5


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_a_restart_reads_only_what_changed_and_drops_what_is_unused(serve, model):
    def count(table):
        with open_store(server) as db:
            return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    server = await serve({"treadle.yaml": SETTINGS})
    await Reader.made(server, "kept", {"a.md": RETURNS, "b.txt": "Old news.", "c.txt": "Gone."})
    await Reader.made(server, "left", {"a.txt": "Unused."})
    await server.stop(signal.SIGKILL)
    server.write("kept/a.md", b"\0\1\2\3\xff" * 9)
    server.write("kept/b.txt", "Fresh news.")
    (server.root / "kept/c.txt").unlink()
    server.write("agents/left.yaml", agent_file("left"))
    with open_store(server) as db:
        db.execute("UPDATE document_indexes SET used_at = used_at - 90000")
        db.execute("INSERT INTO chunks (rowid, text) VALUES (5 << 20, 'Half written news')")
    model.embedded.clear()

    await (reader := Reader(await server.start(), "kept")).indexed()

    assert model.embedded == ["Fresh news."] and await reader.texts("news") == ["Fresh news."]
    assert await reader.paths("refund") == ["kept/a.md"] and "kept/a.md" in await reader.degraded()
    await eventually(lambda: count("chunks") == count("chunks_vectors") == count("documents") + 1)
    assert (count("document_indexes"), count("chunks")) == (1, 3)
    assert b"Fresh news" not in b"".join(f.read_bytes() for f in server.data.glob("treadle.db*"))


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_lancedb_holds_the_index_says_it_is_not_encrypted_and_can_be_deleted(serve, model):
    model.embed = with_synonyms
    server = await serve({"treadle.yaml": SETTINGS})
    reader = await Reader.made(server, "big", HANDBOOK, {"folders": "big", "index": "lancedb"})

    async def check():
        (first,) = (await reader.search("reimbursement")).passages
        assert (first.path, first.place) == ("big/returns.md", "Returns > Refunds")
        assert await reader.paths("E-410") == ["big/manual.pdf"]
        assert await reader.paths("refund saddle", type="csv") == ["big/prices.csv"]
        assert await reader.paths('garage "OR (refund -', path="*.txt") == ["big/notes/parking.txt"]

    await check()
    assert "not encrypted" in await reader.degraded() and "not encrypted" in server.log
    server.write("big/notes/parking.txt", "The garage is gone.")
    await reader.indexed()
    assert await reader.texts("garage") == ["The garage is gone."]
    for is_deleted in (False, True):
        await server.stop(signal.SIGKILL)
        model.embedded.clear()
        if is_deleted:
            shutil.rmtree(server.data / "lancedb")
        await (reader := Reader(await server.start(), "big")).indexed()
        assert len(model.embedded) == (6 if is_deleted else 0)
        await check()

    await server.stop()
    server.write("agents/big.yaml", agent_file("big"))
    with open_store(server) as db:
        assert db.execute("SELECT count(*) FROM chunks").fetchone() == (0,)
        db.execute("UPDATE document_indexes SET used_at = 0")
    await server.start()
    await eventually(lambda: not (server.data / "lancedb").exists())


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_lancedb_without_its_extra_gives_the_command_to_install_it(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['lancedb'] = None")
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    agent = agent_file("big", knowledge={"folders": ["big"], "index": "lancedb"})
    server = await serve({"agents/big.yaml": agent, "big/a.txt": "A."}, env={"PYTHONPATH": path})

    assert "pip install '.[lancedb]'" in (await server.agents())["big"].metadata["warnings"]
    with refused("UNAVAILABLE", "pip install '.[lancedb]'"):
        await Reader(server, "big").indexed()


@pytest.mark.slow
async def test_the_real_model_finds_a_paraphrase(serve):
    server = await serve({"treadle.yaml": "embedding: {provider: local}"})
    reader = await Reader.made(server, "real", HANDBOOK)

    (first, *_) = (await reader.search("How soon will I get my money back?")).passages

    assert first.place == "Returns > Refunds" and 0.25 < first.score < 0.9


@pytest.mark.slow
async def test_every_user_of_an_agent_searches_and_only_an_operator_reindexes(tmp_path):
    files = {f"agents/{name}.yaml": agent_file(name, knowledge=["docs"]) for name in "ab"}
    async with team_server(tmp_path, files | {"docs/returns.md": RETURNS}) as server:
        await Reader(server, "a", server.clients["olga"]).indexed()
        ada, key = (
            Reader(server, "a", server.clients["ada"]),
            await make_key(server, "eve", agents="b"),
        )

        assert await ada.paths("refund") == ["docs/returns.md"]
        with refused("PERMISSION_DENIED"):
            await ada.indexed()
        async with Client(server.address, token=key.token) as client:
            eve = Reader(server, "a", client)
            for ask in (eve.status, eve.listed, lambda: eve.search("refund")):
                with refused("PERMISSION_DENIED"):
                    await ask()


@pytest.mark.slow
async def test_a_large_index_takes_short_cuts_and_still_follows_changes(serve, model):
    model.embed = with_synonyms
    filler = "".join(f"# n{n}\nCommon filler.\n" for n in range(4200))
    server = await serve({"treadle.yaml": SETTINGS})
    reader = await Reader.made(server, "large", {"a.md": filler, "b.txt": "Common refund rules."})

    assert await reader.texts("reimbursement rules") == ["Common refund rules."]
    assert (await reader.texts("common n4100"))[0] == "n4100\nCommon filler."
    assert len(await reader.texts("common filler n7", limit=50)) == 50
    assert await reader.texts("common filler", type="text") == ["Common refund rules."]
    server.write("large/b.txt", "A refund form.")
    await reader.indexed()
    assert await reader.texts("reimbursement") == ["A refund form."]
    (server.root / "large/a.md").unlink()
    await reader.indexed()
    assert await reader.texts("filler reimbursement") == ["A refund form."]
