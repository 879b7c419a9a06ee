"""Shared memory, checkpoints and rates in a real Valkey."""

import asyncio
import inspect
import json
import re
import secrets
import shutil

import grpc
import pytest
import test_messaging as scenarios
from access_support import bearer, make_key
from messaging_support import GLOBAL, WORKFLOW, User, count
from replica_support import database, query, replicas
from sharing_support import module_fixture, serving, shares_server
from support import agent_file, one_agent, refused, weave
from valkey_support import PASSWORD, own_valkey
from workflow_support import Cast

from treadle._proto.loom.v1 import agent_pb2
from treadle._proto.treadle.v1 import status_pb2, store_pb2
from treadle.app import running
from treadle.core.entries import Question
from treadle.core.errors import StartupError, TreadleError
from treadle.spec.problems import SpecError
from treadle.spec.settings import load_settings
from treadle.store.messaging.shared import Space, Write, run_number
from treadle.store.valkey.address import address_of
from treadle.testing import ServerExited, eventually

pytestmark = pytest.mark.slow
URL = "TREADLE_STORAGE_VALKEY_URL"
TURNS = 12  # which make a checkpoint
CONTENT = ("cells", "order", "receipt", "checkpoint", "of", "sessions")


@pytest.fixture
def valkey(tmp_path_factory):
    with own_valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@module_fixture
async def team(tmp_path_factory):
    with own_valkey(tmp_path_factory.mktemp("valkey")) as valkey:
        folder = tmp_path_factory.mktemp("team")
        async with serving(folder, scenarios.FILES, {URL: valkey.url}) as (server, model):
            yield server, model, valkey


async def talk(server, word, session="talk", user="", turns=TURNS):
    for number in range(turns):
        await weave(server, f"{word} {number}", session_id=session, user=user)


def purge(server, session, user=""):
    request = store_pb2.RemoveSessionRequest(session_id=session, user=user, purge=True)
    return server.client.store.RemoveSession(request)


async def exported(server, user):
    pieces = server.client.store.ExportUser(store_pb2.ExportUserRequest(user=user.name))
    data = [each.data async for each in pieces if each.path == "messaging/shared_memory.jsonl"]
    return list(map(json.loads, b"".join(data).splitlines()))


async def admitted(servers, token):
    """How many calls are, of one to each."""
    calls = (
        each.client.loom.ListAgents(agent_pb2.ListAgentsRequest(), metadata=bearer(token))
        for each in servers
    )
    results = await asyncio.gather(*calls, return_exceptions=True)
    errors = [each for each in results if isinstance(each, Exception)]
    assert all("requests a minute" in each.details() for each in errors)
    return len(results) - len(errors)


@shares_server
@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.test_a_large_message_is_passed_by_reference,
        scenarios.test_users_and_runs_stay_apart_and_a_run_outlasts_a_turn,
        scenarios.test_deleting_the_coordinators_session_stops_and_erases_its_members,
        scenarios.test_the_steps_of_one_run_share_memory_and_query_it,
        scenarios.test_of_racing_compare_and_sets_one_wins,
        scenarios.test_shared_memory_is_watched_listed_and_bounded,
    ],
)
async def test_shared_memory_behaves_as_in_the_database(team, scenario):
    server, model, valkey = team
    given = {"server": server, "cast": Cast(model), "ada": User(server)}
    await scenario(*(given[name] for name in inspect.signature(scenario).parameters))
    assert b":cells:" in valkey.everything_sent() and not count(server, "shared_values")


@shares_server
@pytest.mark.sqlite_only
async def test_a_user_is_exported_and_erased_and_valkey_reads_nothing(team):
    server, model, valkey = team
    ada, bob, cast = User(server), User(server), Cast(model)
    valkey.client.flushall()
    for session in ("first-session", "other-session"):
        cast.will("boss", scenarios.write("run-key", session, namespace="workflow"))
        cast.will("boss", scenarios.write("own-key", "own-value"), "Done.")
        await scenarios.run(server, session=session, user=ada.name)
    await ada.put("labelled", "a-value", agent_id="a-writer", metadata={"a-label": "a-text"})
    assert [(e.get("session"), e["key"], e["version"]) for e in await exported(server, ada)] == [
        ("first-session", "run-key", 1),
        ("other-session", "run-key", 1),
        (None, "own-key", 2),
        (None, "labelled", 1),
    ]
    words = f"{ada.name} -session run-key own-key own-value a-writer a-label workflow global boss"
    assert [word for word in words.split() if word.encode() in valkey.everything_sent()] == []
    assert all(valkey.client.pttl(key) != -1 for key in valkey.client.scan_iter())

    await purge(server, "first-session", ada.name)
    assert (len(valkey.keys("cells")), len(valkey.keys("receipt"))) == (2, 2)
    assert await ada.get("run-key", WORKFLOW, headers=[("run-id", "other-session")])
    assert len(await exported(server, ada)) == 3
    await bob.put("own-key", "his")
    await server.client.store.EraseUser(store_pb2.EraseUserRequest(user=ada.name))
    assert len(valkey.keys(*CONTENT, "written")) == 3 and await bob.get("own-key") == "his"


async def test_receipts_clearing_and_long_exports(tmp_path, model, valkey):
    """With what no caller can choose: a write that is done again, or that comes after a purge."""
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/support.yaml").write_text(one_agent()["agents/support.yaml"])
    environ = {"OPENAI_BASE_URL": model.url, "TREADLE_LLM_PROVIDER": "openai", URL: valkey.url}
    model.otherwise, environ["TREADLE_DB_KEY"] = "Done.", "a passphrase"
    async with running(load_settings(tmp_path, environ=environ)) as engine:
        turn = await engine.runtime.submit("ada", "s", "support", Question("go"), watched=False)
        await turn.wait()
        number = (await engine.sessions.get(turn.session)).number
        store, limits = engine.valkey.shared, engine.spec.shared_memory
        space = Space("ada", run_number(number, turn.number), "workflow")
        write = Write("k", b"v", "me", {}, 0, (number, "call"))
        assert [await store.put(space, write, limits) for _ in range(2)] == [1, 1]
        for key in map(str, range(450)):
            await store.put(space, Write(key, b"v", "me", {}), limits)
        assert await store.totals(space) == (451, 451 * 3)
        assert len(await store.written_after(space, 0)) == 200
        seen, cursor = [], 0
        while page := await store.of_user("ada", cursor):
            seen, cursor = seen + [value.key for _, value in page], page[-1][1].number
        assert seen == ["k", *map(str, range(450))]
        await store.clear("ada", space.run)
        assert await store.keys(space) == await store.of_user("ada", 0) == []
        await engine.sessions.delete(turn.session)
        with pytest.raises(TreadleError, match="session was deleted"):
            await store.put(space, write, limits)
        assert not valkey.keys(*CONTENT)


async def test_values_expire_and_the_setting_moves_none(serve, valkey):
    server = await serve(one_agent() | {"treadle.yaml": "shared_memory: {key_count: 2}"})
    ada = User(server)
    await ada.put("before", "in the database")
    server.env |= {URL: valkey.url, "TREADLE_STORAGE_VALKEY_SHARED_MEMORY_SECONDS": "3"}
    await server.restart()
    await ada.put("brief", "in Valkey")
    assert await ada.get("before") is None
    assert [each["key"] for each in await exported(server, ada)] == ["before", "brief"]

    async def has_expired():
        await ada.put("renewed", "again")
        return await ada.get("brief") is None

    await eventually(has_expired)
    assert (await ada.put("brief", "anew")).created and await ada.get("renewed")
    assert (await ada.GetSharedMemoryStats(namespace=GLOBAL)).total_bytes == len("anew{}again{}")
    await eventually(lambda: not valkey.keys("cells", "order", "written"))
    server.env["TREADLE_STORAGE_VALKEY_SHARED_MEMORY_SECONDS"] = "0"
    await server.restart()
    assert await ada.get("before") == "in the database"


async def test_replicas_share_memory_checkpoints_and_limits(tmp_path, valkey):
    limit = {"requests_per_second": 0.001, "burst_capacity": 2, "tokens_per_minute": 100_000}
    paced = {"agents/paced.yaml": agent_file("paced", llm={"rate_limit": limit})}
    files = {"agents/default.yaml": agent_file("default"), **paced}
    with database() as url:
        async with replicas(tmp_path, url, files, env={URL: valkey.url}) as (one, two):
            one.model.otherwise, ada, there = "Done.", User(one), User(two)
            there.name = ada.name
            watch = there.WatchSharedMemory(namespace=GLOBAL)
            await watch.initial_metadata()
            await ada.put("k", "from one")
            assert (await watch.read()).value == b"from one" and watch.cancel()

            await talk(one, "whisper")
            await eventually(lambda: valkey.keys("checkpoint"))
            # Only a replica that takes this entry from Valkey can go on.
            query(one, "UPDATE entries SET body = 'x' WHERE id = (SELECT min(id) FROM entries)")
            await weave(two, "and now", session_id="talk")
            asked = [text for text in one.model.requests[-1].texts if text != "Done."]
            assert asked[-TURNS - 1 :] == [*(f"whisper {n}" for n in range(TURNS)), "and now"]
            assert b"whisper" not in valkey.everything_sent()
            await purge(two, "talk")
            assert not valkey.keys("checkpoint")

            for server in (one, two):
                await weave(server, "hi", agent_id="paced")
            for server in (one, two, one):
                with refused("RESOURCE_EXHAUSTED", "llm.rate_limit") as caught:
                    await weave(server, "hi", agent_id="paced")
                # A refused call gives its place back.
                assert int(re.search(r"is (\d+) s long", caught.value.details())[1]) <= 1000

            token = (await make_key(one, "ada", requests_per_minute=3)).token
            await eventually(lambda: needs_token(two))
            assert await admitted([one, two] * 5, token) == 3


async def needs_token(server):
    try:
        await server.agents()
    except grpc.aio.AioRpcError as error:
        return error.code().name == "UNAUTHENTICATED"


@pytest.mark.sqlite_only
async def test_no_checkpoint_outranks_the_journal(serve, model, valkey, tmp_path):
    server, model.otherwise = await serve(one_agent(), env={URL: valkey.url}), "Done."

    async def seen_after_restart():
        await server.restart()
        await weave(server, "well?", session_id="talk")
        return " ".join(model.requests[-1].texts)

    await talk(server, "common", turns=2)
    await server.stop()
    shutil.copytree(server.data, tmp_path / "backup")
    await server.start()
    await talk(server, "undone")
    (name,) = await eventually(lambda: valkey.keys("checkpoint"))
    stale = valkey.client.get(name)
    assert 0 < valkey.client.ttl(name) <= 3600

    await server.stop()
    shutil.rmtree(server.data)
    shutil.copytree(tmp_path / "backup", server.data)
    await server.start()
    await talk(server, "redone")
    await eventually(lambda: valkey.client.get(name) != stale)
    await talk(server, "foreign", session="other")
    (other,) = await eventually(lambda: set(valkey.keys("checkpoint")) - {name})
    for wrong in (stale, valkey.client.get(other), b"damaged"):
        valkey.client.set(name, wrong)
        seen = await seen_after_restart()
        assert seen.count("common") == 2 and seen.count("redone") == TURNS
        assert "undone" not in seen and "foreign" not in seen
    await server.client.store.EraseUser(store_pb2.EraseUserRequest(user="default-user"))
    assert not valkey.keys(*CONTENT)


async def test_a_checkpoint_holds_what_fits(serve, model, valkey):
    env = {URL: valkey.url, "TREADLE_STORAGE_VALKEY_CHECKPOINT_BYTES": "2000"}
    server, model.otherwise = await serve(one_agent(), env=env), "Done."
    await talk(server, "word")
    (name,) = await eventually(lambda: valkey.keys("checkpoint"))
    assert valkey.client.strlen(name) < 2200
    await server.restart()
    await weave(server, "well?", session_id="talk")
    assert " ".join(model.requests[-1].texts).count("word") == TURNS


async def test_a_server_does_without_valkey_until_it_is_back(serve, model, valkey):
    server, model.otherwise = await serve(one_agent(), env={URL: valkey.url}), "Done."
    ada = User(server)
    await ada.put("k", "kept")
    for session in ("purged", "kept"):
        await talk(server, "word", session)
    await eventually(lambda: len(valkey.keys("checkpoint")) == 2)

    valkey.stop()
    with refused("UNAVAILABLE", "Cannot use Valkey"):
        await ada.put("k", "lost")
    (problem,) = (await server.client.status.GetStatus(status_pb2.GetStatusRequest())).problems
    assert problem.kind == "valkey" and PASSWORD not in problem.message
    assert (await purge(server, "purged")).removal.is_unfinished
    with refused("UNAVAILABLE", "Cannot use Valkey"):
        await server.client.store.EraseUser(store_pb2.EraseUserRequest(user="nobody"))
    await server.restart()
    await talk(server, "more", "kept")
    valkey.start()
    await eventually(lambda: len(valkey.keys("checkpoint")) == 1)
    assert await ada.get("k") == "kept"

    token = (await make_key(server, "ada", requests_per_minute=3)).token
    with valkey.paused():
        assert await admitted([server] * 40, token) == 3
    await eventually(lambda: server.log.count("Valkey is back") == 2)
    assert server.log.count("Valkey is away") == 3 and PASSWORD not in server.log


async def test_a_wrong_password_is_named_and_not_shown(serve, valkey):
    wrong = secrets.token_hex(8)
    server = await serve(one_agent(), env={URL: valkey.url.replace(PASSWORD, wrong)})
    with refused("UNAVAILABLE", "invalid username-password") as caught:
        await User(server).get("k")
    await server.stop()
    server.env[URL] = valkey.url.replace(PASSWORD, f"12/{wrong}")
    with pytest.raises(ServerExited, match="not well formed"):
        await server.start()
    assert wrong not in server.log + caught.value.details()


@pytest.mark.parametrize(
    "url",
    [
        "valkey://",
        "http://127.0.0.1:1",
        "valkey://:secret/x@127.0.0.1:1",
        "valkey://user:1#secret@127.0.0.1:1",
        "valkey://user:1?secret@127.0.0.1:1",
        "valkey://:secret@127.0.0.1:1?ssl_ca_certs=ca.pem",
        "valkeys://:secret@127.0.0.1:1?ssl_cert_reqs=none",
    ],
)
def test_a_malformed_url_is_refused_unquoted(url):
    with pytest.raises(StartupError, match="not well formed") as caught:
        address_of(url)
    assert "secret" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize(
    ("storage", "problem"),
    [
        ("valkey: {prefix: ours}", 'no effect without "url"'),
        ("valkey: {url: 'valkey://127.0.0.1:1'}, sqlite: {encrypt: false}", "the database key"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, storage, problem):
    (tmp_path / "treadle.yaml").write_text(f"storage: {{{storage}}}")
    with pytest.raises(SpecError, match=problem):
        load_settings(tmp_path, environ={})
