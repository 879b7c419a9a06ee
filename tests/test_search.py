"""The one search, by words and by meaning."""

import json
import random
import struct

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given
from hypothesis import strategies as st
from library_support import active, pattern_file, patterns_in, skills
from routing_support import agents, fresh
from sharing_support import module_fixture, serving, shares_server
from support import caller, rows_of, weave

from treadle._proto.loom.v1 import session_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.core.errors import ProviderError
from treadle.core.words import stems
from treadle.knowledge.search import fused
from treadle.providers.embeddings import embedder_for
from treadle.spec.settings import load_settings
from treadle.testing import Failure, call, eventually
from treadle.testing.model import word_vector

SYNONYMS = {"puppy": "dog", "ill": "sick", "crawls": "slow", "statement": "query"}
FILES = {
    "treadle.yaml": "embedding: {provider: openai}",
    **skills(tuning={"trigger": {"mode": "auto", "keywords": ["slow query"]}}),
    "patterns/vets.yaml": pattern_file("Who to call.", use_cases=["sick dog"]),
    **agents(
        default={"tools": ["recall"]},
        ranking={"tools": ["recall"], "memory": {"rerank": True}},
        skilled={"skills": {}, "config": {"patterns": {}}},
    ),
}


def meaning(text):
    return word_vector(" ".join(SYNONYMS.get(word, word) for word in text.lower().split()))


@module_fixture
async def shared(tmp_path_factory):
    async with serving(tmp_path_factory.mktemp("search"), FILES) as both:
        yield both


@pytest.fixture
def server(shared):
    server, server.model = shared
    server.model.otherwise, server.model.embed = "OK.", meaning
    return server


async def found(server, query, user, **fields):
    request = sessions_pb2.SearchSessionsRequest(query=query, **fields)
    reply = await server.client.sessions.SearchSessions(request, metadata=caller(user))
    return [hit.passage for hit in reply.hits]


async def told(server, *texts, **fields):
    user = fresh()
    for text in texts:
        await weave(server, text, user=user, session_id="s", **fields)
    return user


def vectors_in(server):
    tables = "passages", "passages_signs", "passages_vectors"
    return [rows_of(server, f"SELECT count(*) FROM {table}")[0][0] for table in tables]


@shares_server
async def test_a_message_is_found_by_its_meaning_for_its_user_alone_until_it_is_purged(server):
    user = await told(server, "My puppy is ill", "Taxes are due", "The sick leave form")

    async def both():
        hits = await found(server, "sick dog", user)
        return len(hits) == 2 and hits

    assert await eventually(both) == ["The sick leave form", "My puppy is ill"]
    assert await found(server, "sick dog", fresh()) == []
    server.model.will(call("recall", {"query": "dog"}))
    await weave(server, "Who was it?", user=user, session_id="s")
    assert server.model.requests[-1].texts[-1].splitlines()[1:] == ["msg:1 user: My puppy is ill"]

    await server.client.loom.DeleteSession(
        session_pb2.DeleteSessionRequest(session_id="s"), metadata=caller(user)
    )
    for table in ("passages_signs", "passages_vectors"):
        orphans = f"SELECT 1 FROM {table} WHERE id NOT IN (SELECT rowid FROM passages)"
        assert not rows_of(server, orphans)


@shares_server
async def test_a_text_that_the_model_refuses_holds_up_no_other(server):
    server.model.embed = lambda text: Failure(400) if "refused" in text else meaning(text)
    user = await told(server, "This is refused", "refused", "My puppy is ill")
    assert await eventually(lambda: found(server, "sick dog", user)) == ["My puppy is ill"]


@shares_server
async def test_skills_and_patterns_are_chosen_by_meaning(server):
    await told(server, "this statement crawls", agent_id="skilled")
    assert active(server.model.requests[-1]) == ["tuning"]
    await told(server, "my puppy is ill", agent_id="skilled")
    assert patterns_in(server.model.requests[-1].texts[-1]) == ["vets"]


@shares_server
async def test_a_model_can_only_reorder_the_hits(server):
    user = await told(server, "pears", "pears and plums", "pears, plums and figs")
    await found(server, "pears", user)
    await eventually(lambda: len(set(vectors_in(server))) == 1)
    plain = await found(server, "pears", user)

    for said, order in (({"order": [3, 99, 3, 0]}, [2, 0, 1]), ("Nonsense", [0, 1, 2])):
        server.model.will(json.dumps(said))
        assert await found(server, "pears", user, rerank_agent="default") == [
            plain[n] for n in order
        ]
    server.model.will(call("recall", {"query": "pears"}), '{"order": [3]}')
    await weave(server, "Which?", user=user, session_id="s", agent_id="ranking")
    assert server.model.requests[-1].texts[-1].splitlines()[1].endswith(plain[2])


@pytest.mark.slow
async def test_keywords_go_on_while_the_model_is_down_and_a_new_model_makes_new_vectors(
    serve, model
):
    async def warnings():
        return (await server.agents())["skilled"].metadata["degraded"]

    model.otherwise, model.embed = "OK.", lambda text: Failure(503)
    server = await serve(FILES)
    user = await told(server, "My puppy is ill")
    assert await found(server, "puppy", user) == ["My puppy is ill"]
    assert "keywords alone" in await warnings() and "puppy" not in server.log

    model.embed = meaning
    await eventually(lambda: found(server, "sick dog", user))
    assert "keywords alone" not in await warnings()

    model.embedded.clear()
    await server.restart()
    await eventually(lambda: found(server, "sick dog", user))
    assert "My puppy is ill" not in model.embedded

    model.embed = lambda text: meaning(text)[:101]
    server.write("treadle.yaml", "embedding: {provider: openai, model: another}")
    await server.restart()
    assert await eventually(lambda: found(server, "sick dog", user)) == ["My puppy is ill"]


@pytest.mark.slow
async def test_the_real_local_model_finds_a_paraphrase(serve, model):
    model.otherwise = "OK."
    server = await serve(FILES | {"treadle.yaml": "embedding: {provider: local}"})
    user = await told(
        server, "My puppy needs a vet.", "The invoice is overdue.", "We fly on Monday."
    )

    hits = await eventually(lambda: found(server, "sick dog", user), 100)
    assert hits == ["My puppy needs a vet."]
    assert await server.stop() == 0


@pytest.mark.parametrize(
    ("provider", "reply", "expected"),
    [
        ("ollama", {"embeddings": [[3, 4], [0, 2]]}, [(0.6, 0.8), (0, 1)]),
        (
            "openai",
            {"data": [{"index": 1, "embedding": [0, 2]}, {"index": 0, "embedding": [3, 4]}]},
            [(0.6, 0.8), (0, 1)],
        ),
        ("ollama", {"embeddings": [[3, 4]]}, None),
        ("ollama", {"embeddings": [[0, 0], [1, 1]]}, None),
        ("ollama", {"embeddings": [[1] * 8, [1] * 16]}, None),
        ("openai", {"data": [{"embedding": "text"}] * 2}, None),
        ("openai", ["no block"], None),
    ],
)
async def test_a_servers_vectors_are_checked_and_scaled(tmp_path, provider, reply, expected):
    async def answer(request):
        seen.append((request.path, (await request.json())["input"]))
        return web.json_response(reply)

    app, seen = web.Application(), []
    app.router.add_post("/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as site:
        url = f"http://127.0.0.1:{site.port}" + "/v1" * (provider == "openai")
        keys = {"provider": provider, "base_url": url, "query_prefix": "q: "}
        (tmp_path / "treadle.yaml").write_text(json.dumps({"embedding": keys}))
        embedder = embedder_for(load_settings(tmp_path, environ={}).spec, {}, tmp_path)
        try:
            vectors = await embedder.embed(["one", " "], are_queries=True)
            assert [struct.unpack("<8f", each)[:2] for each in vectors] == list(
                map(pytest.approx, expected)
            )
        except ProviderError as error:
            assert expected is None and "no usable vectors" in error.message
        await embedder.aclose()
    assert seen == [
        ("/api/embed" if provider == "ollama" else "/v1/embeddings", ["q: one", "q: ."])
    ]


@given(st.lists(st.integers(0, 30), unique=True), st.lists(st.integers(0, 30), unique=True))
def test_fusion_keeps_every_row_and_any_order_that_both_rankings_agree_on(one, other):
    order = fused(one, other)

    assert sorted(order) == sorted({*one, *other}) and fused(one, []) == one
    for a, b in (random.Random(n).choices(one, k=2) for n in range(5) if one):
        if (
            a in other
            and b in other
            and one.index(a) < one.index(b)
            and other.index(a) < other.index(b)
        ):
            assert order.index(a) < order.index(b)


def test_words_are_compared_without_case_accents_and_endings():
    assert stems("The Queries of a CAFÉ, listTables") == stems("query cafe list_table")
    assert set(stems("退款")) <= set(stems("我想申请退款"))
