"""Any replica serves any call."""

import asyncio
import secrets
import signal
from collections import Counter

import grpc
import httpx
import pytest
from deploy_support import Parrot, answer, case, events, reaching, saying
from postgres_support import PASSWORD, ordinary_user, own_postgres
from replica_support import database, everything_in, query, replicas
from sharing_support import module_fixture, shares_server
from support import agent_file, history, journal, refused, stream, weave, with_tools
from turn_support import (
    asked,
    assert_valid,
    cancel,
    decide,
    ended,
    events_of,
    get,
    of_kind,
    read_until,
    start,
    state,
    story,
    watch,
)
from workflow_support import line, workflow_file, workflows

from treadle._proto.loom.v1 import agent_pb2, messaging_pb2, session_pb2
from treadle._proto.treadle.v1 import access_pb2, sessions_pb2
from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.core.entries import Entry, Reset
from treadle.core.records import SessionKey, SessionRecord
from treadle.spec.storage import PostgresSpec
from treadle.store.keys import DatabaseKey
from treadle.store.postgres.database import PostgresDatabase
from treadle.store.sessions import SessionStore
from treadle.testing import Reply, call, eventually

pytestmark = pytest.mark.slow
TOOLS = """
import asyncio, os
import treadle

@treadle.tool
async def pay(job: str, seconds: float = 0):
    with open(os.environ["EFFECTS"], "a") as effects:
        effects.write(job + "\\n")
    await asyncio.sleep(seconds)
    return "paid"

@treadle.tool(requires_approval=True)
def refund():
    return "refunded"
"""
FILES = with_tools(TOOLS, "pay", "refund") | workflows(relay=line("support", "support"))
FILES["agents/frugal.yaml"] = agent_file("frugal", budget={"agent_per_day": {"tokens": 1500}})
BRISK = {"TREADLE_STORAGE_POSTGRES_LEASE_SECONDS": "2"}


@pytest.fixture(scope="module")
def url():
    with database() as found:
        yield found


@module_fixture
async def pair(tmp_path_factory, url):
    async with replicas(tmp_path_factory.mktemp("pair"), url, FILES) as servers:
        servers[0].model.otherwise = lambda request: f"to {request.texts[-1]}"
        yield servers


def fresh():
    return f"s{secrets.token_hex(4)}"


async def held_turn(server, **fields):
    """One that waits for the model until the event is set."""
    server.model.will(Reply("late answer", hold=(hold := asyncio.Event())))
    turn = await start(server, "slow", **({"session_id": fresh(), "agent": "support"} | fields))
    await eventually(lambda: not server.model.unused)
    return turn, hold


def ask(server, text, session, **fields):
    return weave(server, text, session_id=session, agent_id="support", **fields)


@shares_server
async def test_a_conversation_goes_from_replica_to_replica(pair):
    session = fresh()
    for number in range(4):
        await ask(pair[number % 2], f"m{number}", session)

    assert pair[0].model.requests[-1].texts == ["m0", "to m0", "m1", "to m1", "m2", "to m2", "m3"]
    assert await history(pair[0], session) == await history(pair[1], session)


@shares_server
async def test_one_turn_at_a_time_whoever_gets_the_calls(pair):
    session = fresh()
    replies = await asyncio.gather(*(ask(pair[n % 2], f"m{n}", session) for n in range(30)))

    assert [each.text for each in replies] == [f"to m{n}" for n in range(30)]
    assert_valid(entries := await journal(pair[0], session))
    assert len(of_kind(entries, "started")) == 30


@shares_server
async def test_turns_run_in_the_order_in_which_they_were_acknowledged(pair):
    first, hold = await held_turn(pair[0])
    later = [await start(pair[(n + 1) % 2], f"m{n}", session_id=first.session_id) for n in range(6)]
    hold.set()
    await ended(pair[1], later[-1].id)

    began = of_kind(await journal(pair[1], first.session_id), "started")
    assert [each["question"]["text"] for each in began] == ["slow", *(f"m{n}" for n in range(6))]


@shares_server
@pytest.mark.parametrize("has_session", [True, False])
async def test_one_key_at_two_replicas_is_one_turn(pair, has_session):
    for _ in range(10):
        fields = {
            "idempotency_key": fresh(),
            "session_id": fresh() * has_session,
            "agent": "support",
        }
        turns = await asyncio.gather(*(start(server, "once", **fields) for server in pair))
        assert turns[0].id == turns[1].id
        assert (await ended(pair[1], turns[0].id)).answer == "to once"


@shares_server
async def test_watching_and_subscribing_at_another_replica(pair):
    turn, hold = await held_turn(pair[0])
    request = session_pb2.SubscribeToSessionRequest(session_id=turn.session_id)
    updates = pair[1].client.loom.SubscribeToSession(request)
    await updates.read()
    watching = watch(pair[1], turn.id)
    seen = await read_until(watching, "text_delta")
    assert seen[-1].text_delta == "late " and state(await get(pair[1], turn.id)) == "running"
    hold.set()

    assert story(seen + await read_until(watching, "ended")) == story(
        await events_of(pair[0], turn.id)
    )
    assert "late answer" in str(await updates.read())
    updates.cancel()


@shares_server
async def test_cancelling_refusing_and_interrupting_at_another_replica(pair):
    turn, _ = await held_turn(pair[0])
    assert state(await cancel(pair[1], turn.id)) == "cancelled"

    turn, _ = await held_turn(pair[0])
    with refused("ABORTED", "busy"):
        await start(pair[1], "no", session_id=turn.session_id, on_busy="ON_BUSY_REJECT")
    with refused("ABORTED", "Another replica"):
        pin = sessions_pb2.PinMessageRequest(session_id=turn.session_id, message=1)
        await pair[1].client.sessions.PinMessage(pin)
    newer = await start(pair[1], "now", session_id=turn.session_id, on_busy="ON_BUSY_INTERRUPT")
    assert (await ended(pair[1], newer.id)).answer == "to now"
    assert state(await get(pair[0], turn.id)) == "cancelled"


@shares_server
async def test_a_guests_turn_without_a_key_ends_with_its_call(pair):
    first, hold = await held_turn(pair[0])
    guest = stream(pair[1], "guest", session_id=first.session_id)
    name = dict(await guest.initial_metadata())["turn-id"]
    guest.cancel()

    assert state(await ended(pair[0], name)) == "cancelled"
    hold.set()
    assert (await ended(pair[1], first.id)).answer == "late answer"


@shares_server
async def test_an_approval_is_decided_once_from_anywhere(pair):
    pair[0].model.will(call("refund"))
    turn = await start(pair[0], "please", agent="support")
    approval = await asked(pair[1], turn.id)
    tries = [decide(pair[1], approval, "approved"), decide(pair[1], approval, "denied")]
    outcomes = await asyncio.gather(*tries, return_exceptions=True)

    assert [isinstance(each, grpc.aio.AioRpcError) for each in outcomes].count(True) == 1
    assert state(await ended(pair[1], turn.id)) == "completed"
    assert_valid(await journal(pair[0], turn.session_id))


@shares_server
async def test_deleting_a_session_ends_its_turn_at_another_replica(pair):
    turn, _ = await held_turn(pair[0])
    watching = watch(pair[0], turn.id)
    await read_until(watching, "text_delta")
    await pair[1].client.loom.DeleteSession(
        session_pb2.DeleteSessionRequest(session_id=turn.session_id)
    )

    assert state((await read_until(watching, "ended"))[-1].ended) == "cancelled"
    await ask(pair[0], "anew", turn.session_id)
    assert pair[0].model.requests[-1].texts == ["anew"]


@shares_server
async def test_a_budget_counts_every_replica_and_user(pair):
    pair[0].model.will(Reply("dear", usage={"prompt_tokens": 1500, "completion_tokens": 1}))
    await weave(pair[0], "one", agent_id="frugal", user="ada")

    with refused("RESOURCE_EXHAUSTED", "budget"):
        await weave(pair[1], "two", agent_id="frugal", user="bob")


@shares_server
async def test_the_database_reads_no_content_and_keeps_users_apart(pair):
    pair[0].model.will(call("refund", {"why": "canary"}), "canary answer")
    turn = await start(pair[0], "canary question", agent="support", user="ada")
    await eventually(
        lambda: (
            query(pair[0], "SELECT 1 FROM approvals WHERE owner = 'ada'")
            or not pair[0].model.unused
        )
    )
    await cancel(pair[0], turn.id, user="ada")
    pair[0].model._script.clear()

    assert "canary" not in everything_in(pair[0]) and "Be brief" not in everything_in(pair[0])
    owned = "SELECT table_name FROM information_schema.columns WHERE column_name = 'owner'"
    for (table,) in query(pair[0], f"{owned} AND table_schema = current_schema()"):
        for scope in ("=bob", "", "=*"):
            assert not query(pair[0], f"SELECT 1 FROM {table} WHERE owner = 'ada'", scope=scope)
    assert query(pair[0], "SELECT 1 FROM entries", scope="=ada")
    unguarded = "SELECT relname FROM pg_class WHERE relnamespace = current_schema()::regnamespace"
    unguarded += f" AND relkind = 'r' AND NOT relforcerowsecurity AND relname IN ({owned})"
    assert query(pair[0], f"{unguarded} AND relname !~ '^chunks'") == []  # the operator's documents


@shares_server
async def test_turns_hold_no_connection(pair):
    pair[0].model.will(*[Reply("x", hold=(hold := asyncio.Event()))] * 60)
    calls = asyncio.gather(*(ask(pair[0], "wait", fresh()) for _ in range(60)))
    await eventually(lambda: not pair[0].model.unused)

    busy = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'replica0' AND xact_start < now() - interval '1 s'"
    assert query(pair[0], busy) == [(0,)]
    hold.set()
    await calls


async def test_revisions_and_rollbacks_reach_every_replica_whatever_its_files(tmp_path, url):
    async with replicas(tmp_path, url, {"agents/a.yaml": saying("a", "good 1", case())}) as (
        ahead,
        behind,
    ):
        ahead.model.otherwise = Parrot()

        async def is_served(words):
            async def by_both():
                return [await answer(each, "a") for each in (ahead, behind)] == [words] * 2

            await eventually(by_both)

        await reaching(behind, "a", lambda found: found.stage != "checking")
        await ahead.client.loom.ReloadAgent(
            agent_pb2.ReloadAgentRequest(agent_id="a", reload_from_file=True)
        )
        await is_served("good 1")
        for words in ("good 2", "good 3"):
            ahead.write("agents/a.yaml", saying("a", words, case()))
            await is_served(words)
        await ahead.save("agents/new.yaml", saying("new", "new"))
        behind.write("agents/a.yaml", saying("a", "good 2", case()))  # its folder lags
        await behind.save("agents/marker.yaml", saying("marker", "x"))
        await is_served("good 3")
        assert await answer(behind, "new") == "new"

        await behind.client.deployments.RollBackAgent(pb.RollBackAgentRequest(agent="a"))
        behind.write("agents/a.yaml", saying("a", "good 3", case()))
        await behind.save("agents/marker.yaml", saying("marker", "y"))
        await is_served("good 2")
        checked = Counter(r.system.strip() for r in ahead.model.requests if r.texts == ["check"])
        assert (checked["good 2"], checked["good 3"]) == (1, 1)
        assert (await events(ahead, "a"))[-5:] == [
            "checking",
            "live",
            "checking",
            "live",
            "restored",
        ]


async def test_keys_count_on_every_replica(tmp_path, url):
    async with replicas(tmp_path, url, FILES) as (one, other):
        await one.client.access.CreateKey(
            access_pb2.CreateKeyRequest(user="olga", role="ROLE_OPERATOR")
        )

        async def is_refused():
            try:
                await other.agents()
            except grpc.aio.AioRpcError as error:
                return error.code() == grpc.StatusCode.UNAUTHENTICATED

        await eventually(is_refused)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
async def test_another_replica_takes_a_run_over_and_repeats_no_tool(tmp_path, url, fault):
    (effects := tmp_path / "effects").touch()
    env = BRISK | {"EFFECTS": str(effects), "TREADLE_SERVER_DRAIN_SECONDS": "0"}
    async with replicas(tmp_path, url, FILES, env=env) as (doomed, heir):
        doomed.model.will("first", call("pay", {"job": "x", "seconds": 1}))
        doomed.model.otherwise = lambda request: request.texts[-1].removeprefix("Error: ")[:15]
        run = await start(doomed, "go", agent="relay")
        await eventually(effects.read_text)
        doomed.process.send_signal(fault)

        async with asyncio.timeout(10):
            assert (await ended(heir, run.id)).answer == "outcome_unknown"
        before = query(heir, "SELECT number, last_seq FROM sessions ORDER BY 1")
        if fault == signal.SIGSTOP:
            doomed.process.send_signal(signal.SIGCONT)
            await eventually(lambda: is_completed(doomed, run.id))
            assert query(heir, "SELECT number, last_seq FROM sessions ORDER BY 1") == before
            assert (await ask(doomed, "back", fresh())).text == "back"
        assert effects.read_text() == "x\n"


async def is_completed(server, name):
    return state(await get(server, name)) == "completed"


async def test_a_schedule_goes_on_when_its_replica_dies(tmp_path, url):
    tick = workflow_file(
        "tick",
        line("support"),
        schedule={"enabled": True, "cron": "@every 1s", "variables": {"input": "x"}},
    )
    async with replicas(tmp_path, url, FILES | {"workflows/tick.yaml": tick}, env=BRISK) as servers:
        servers[0].model.otherwise = "done"
        runs = lambda: query(servers[0], "SELECT count(*) FROM runs")[0][0]  # noqa: E731
        for victim in servers:
            await victim.stop(signal.SIGKILL)
            await eventually(lambda wanted=runs() + 2: runs() >= wanted)  # noqa: B008
            await victim.start()
        for server in servers:
            await server.stop()

        assert runs() <= query(servers[0], "SELECT count(DISTINCT cause) FROM firings")[0][0]


async def test_while_the_database_is_away_calls_are_refused_and_nothing_is_lost(tmp_path):
    with own_postgres(is_durable=True) as postgres:
        async with (
            replicas(tmp_path, ordinary_user(postgres.url), FILES, 1, http=True) as (server,),
            httpx.AsyncClient(base_url=server.url, trust_env=False) as http,
        ):

            async def readiness(status):
                return (await http.get("/ready")).status_code == status

            server.model.otherwise = "fine"
            await ask(server, "before", "kept")
            turn, hold = await held_turn(server)
            await asyncio.to_thread(postgres.stop, crash=True)
            hold.set()
            await eventually(lambda: readiness(503))
            for session in ("kept", "new", turn.session_id):
                with refused("UNAVAILABLE", "Cannot use the database"):
                    await ask(server, "during", session)
            assert (await http.get("/health")).is_success

            await asyncio.to_thread(postgres.start)
            await eventually(lambda: readiness(200))
            assert (await ended(server, turn.id)).answer == "late answer"
            await ask(server, "after", "kept")
            assert server.model.requests[-1].texts == ["before", "fine", "after"]
            assert PASSWORD not in server.log and " at=[" not in server.log


async def test_an_append_whose_answer_was_lost_is_stored_once(url, monkeypatch):
    spec = PostgresSpec.model_validate({"dsn": url, "schema": f"test_{fresh()}"})
    database = PostgresDatabase(spec, lambda _: DatabaseKey("ab" * 32, "here"))
    store, run = SessionStore(database), database._run
    monkeypatch.setattr(database, "_run", lambda *job: (run(*job), run(*job))[1])
    record = SessionRecord(0, "ada", "s", "", 1.0, 1.0)

    for seq in (1, 2):
        record = await store.append(record, [Entry(seq, 0, 1.0, Reset())], 1)
    assert [entry.seq async for entry in store.entries(record)] == [1, 2]
    assert await store.get(SessionKey("ada", "s")) == record
    await database.aclose()


def open_turns(server):
    return query(server, "SELECT count(*) FROM turns WHERE outcome IS NULL")[0][0]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM])
async def test_a_waiting_guest_outlives_the_holder(tmp_path, url, fault):
    async with replicas(tmp_path, url, FILES, env={"TREADLE_SERVER_DRAIN_SECONDS": "1"}) as (a, b):
        a.model.otherwise = "fine"
        first, _ = await held_turn(a)
        guest = asyncio.ensure_future(ask(b, "guest", first.session_id))
        await eventually(lambda: open_turns(b) == 2)
        await a.stop(fault)
        assert (await guest).text == "fine"


async def test_a_waiting_guest_ends_with_its_replica_unless_that_drains(tmp_path, url):
    (effects := tmp_path / "effects").touch()
    async with replicas(tmp_path, url, FILES, 3, env={"EFFECTS": str(effects)}) as (a, b, c):
        a.model.otherwise = lambda r: call("pay", {"job": "x"}) if r.texts[-1] == "pay" else "done"
        first, hold = await held_turn(a)
        lost, kept = (asyncio.ensure_future(ask(each, "pay", first.session_id)) for each in (b, c))
        await eventually(lambda: open_turns(a) == 3)
        await b.stop(signal.SIGKILL)
        with refused("UNAVAILABLE"):
            await lost
        c.process.send_signal(signal.SIGTERM)
        await eventually(lambda: "draining" in c.log)
        await eventually(
            lambda: query(a, "SELECT bool_or(NOT is_alive(n)) FROM generate_series(1, 3) n")[0][0]
        )
        hold.set()
        assert (await kept).text == "done"
        await eventually(lambda: not open_turns(a))
        assert effects.read_text() == "x\n"


async def test_a_watcher_at_the_heir_gets_the_text(tmp_path, url):
    async with replicas(tmp_path, url, FILES) as (a, b):
        a.model.will(*(Reply(text, hold=asyncio.Event()) for text in ("one two", "six seven")))
        turn = await start(a, "slow", session_id=fresh(), agent="support")
        watching = watch(b, turn.id)
        await read_until(watching, "text_delta")
        await a.stop(signal.SIGKILL)
        while "six" not in (await watching.read()).text_delta:
            pass
        await cancel(b, turn.id)


async def test_a_replica_that_is_late_after_an_outage_keeps_its_turns(tmp_path):
    (effects := tmp_path / "effects").touch()
    env = {"EFFECTS": str(effects), "TREADLE_STORAGE_POSTGRES_LEASE_SECONDS": "20"}
    with own_postgres() as postgres:
        async with replicas(tmp_path, ordinary_user(postgres.url), FILES, env=env) as (a, b):
            a.model.will(call("pay", {"job": "x", "seconds": 6}), "done")
            turn = await start(a, "go", agent="support")
            await eventually(effects.read_text)
            a.process.send_signal(signal.SIGSTOP)
            await asyncio.to_thread(postgres.stop, crash=True)
            await asyncio.to_thread(postgres.start)
            long_back = "SELECT now() > pg_postmaster_start_time() + interval '4 seconds'"
            await eventually(lambda: query(b, long_back)[0][0])
            a.process.send_signal(signal.SIGCONT)
            await ended(b, turn.id)
            assert a.model.requests[-1].texts[-1] == "paid"


async def test_a_replica_without_a_scheduler_leaves_the_schedules_to_others(tmp_path, url):
    every_second = {"enabled": True, "cron": "@every 1s", "variables": {"input": "x"}}
    files = FILES | {
        "workflows/tick.yaml": workflow_file("tick", line("support"), schedule=every_second)
    }
    async with replicas(tmp_path, url, files) as (off, on):
        off.model.otherwise = "done"
        await on.stop()
        off.write("treadle.yaml", "scheduler: {enabled: false}")
        await off.restart()
        before = query(on, "SELECT count(*) FROM runs")
        await on.start()
        await eventually(lambda: query(on, "SELECT count(*) FROM runs") > before)


async def test_a_lagging_folder_does_not_bring_back_a_reverted_edit(tmp_path, url):
    async with replicas(tmp_path, url, {"agents/a.yaml": saying("a", "good")}) as (ahead, behind):
        ahead.model.otherwise = Parrot()

        async def saved(server, name, words):
            async def is_served():
                if not all([name in await each.agents() for each in (ahead, behind)]):
                    return False
                return [await answer(each, name) for each in (ahead, behind)] == [words] * 2

            server.write(f"agents/{name}.yaml", saying(name, words))
            await eventually(is_served)

        await saved(ahead, "a", "bad")
        await saved(ahead, "a", "good")
        behind.write("agents/a.yaml", saying("a", "bad"))
        await saved(behind, "later", "seen")
        assert await answer(ahead, "a") == "good"


async def test_a_file_that_a_newcomer_lacks_retires_its_agent_after_the_older_replicas(
    tmp_path, url
):
    files = {f"agents/{name}.yaml": saying(name, "good") for name in "ab"}
    async with replicas(tmp_path, url, files) as (old, new):
        await new.stop()
        (new.root / "agents/a.yaml").unlink()
        await new.start()
        assert [list(await each.agents()) for each in (old, new)] == [["a", "b"]] * 2
        await old.stop()

        async def is_retired():
            return list(await new.agents()) == ["b"]

        await eventually(is_retired)


async def test_a_subscription_is_ended_at_any_replica(tmp_path, url):
    async with replicas(tmp_path, url, FILES) as (a, b):
        request = messaging_pb2.SubscribeRequest(agent_id="x", topic_pattern="t")
        await (reading := a.client.loom.Subscribe(request)).initial_metadata()
        await b.client.loom.Unsubscribe(messaging_pb2.UnsubscribeRequest(agent_id="x"))
        assert [each async for each in reading] == []
