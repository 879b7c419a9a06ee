"""Keys, roles, rate limits and the audit log."""

import asyncio
import signal
import time

import grpc
import pytest
from access_support import bearer, make_key, team_server
from cli_support import Treadle, client_of
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from routing_support import agents, fresh
from sharing_support import module_fixture, shares_server
from support import open_store, refused
from tool_support import error_details

from treadle._proto.loom.v1 import (
    admin_pb2,
    agent_pb2,
    approval_pb2,
    model_pb2,
    server_pb2,
    session_pb2,
    tool_pb2,
    weave_pb2,
)
from treadle._proto.treadle.v1 import access_pb2 as pb
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.client import CallError, Client
from treadle.core.identity import alias_of
from treadle.testing import Server, ServerExited, call, eventually

TOOLS = """
import treadle

@treadle.tool(requires_approval=True)
def refund() -> str:
    "Pay back."
    return "paid"
"""
GATED = {"builtin": ["contact_human"], "custom": [{"implementation": "tools/t.py:refund"}]}
FILES = {"tools/t.py": TOOLS} | agents(
    broken={"llm": {"temperature": "lukewarm"}},
    default={"system_prompt": "The secret sauce."},
    shop={"tools": GATED},
    desk={"llm": {"provider": "human"}},
)


@module_fixture
async def server(tmp_path_factory):
    env = {"LOOM_ADMIN_TOKEN": "open-sesame"}
    async with team_server(tmp_path_factory.mktemp("access"), FILES, env=env) as server:
        yield server


def whoami(server, *metadata):
    return server.client.access.GetCaller(pb.GetCallerRequest(), metadata=metadata)


def weave(server, token, *metadata, **fields):
    request = weave_pb2.WeaveRequest(query="Hi", **fields)
    return server.client.loom.Weave(request, metadata=[*bearer(token), *metadata])


async def audit(server, **fields):
    listed = await server.clients["olga"].access.ListAuditEvents(
        pb.ListAuditEventsRequest(**fields)
    )
    return listed.events


async def waiting(server, agent, *steps):
    server.model.will(*steps)
    ada = server.clients["ada"]
    turn = await ada.start("Go.", agent=agent)

    async def asked():
        return (await ada.get_turn(turn.id)).approvals

    return turn, (await eventually(asked))[0].id


@shares_server
@pytest.mark.parametrize(
    "header",
    [
        "",
        "Bearer",
        "Basic YTpi",
        "Bearer tdl_",
        "Bearer a.b.c",
        "Bearer " + "x" * 5000,
        "{id}",
        "Bearer {id}",
        "Bearer {token}0",
        "Bearer {id}_" + "0" * 64,
    ],
)
async def test_a_malformed_or_unknown_token_is_refused_and_never_repeated(server, header):
    token = server.tokens["ada"]
    with refused("UNAUTHENTICATED", "token") as caught:
        await whoami(server, ("authorization", header.format(id=token[:16], token=token)))
    assert token not in caught.value.details() + server.log


@shares_server
async def test_only_the_hash_of_a_token_is_stored(server):
    with open_store(server) as db:
        stored = str(
            [db.execute(f"SELECT * FROM {table}").fetchall() for table in ("api_keys", "audit")]
        )
    assert server.tokens["ada"][:16] in stored and server.tokens["ada"][17:] not in stored


@shares_server
async def test_the_token_says_who_calls_and_only_an_operator_stands_in(server):
    session = (await weave(server, server.tokens["ada"])).session_id
    request, as_ada = session_pb2.GetSessionRequest(session_id=session), ("x-user-id", "ada")
    for user in ("bob", "pat"):
        with refused("NOT_FOUND") as caught:
            await server.clients[user].loom.GetSession(request, metadata=[as_ada])
        assert "x-user-id has no effect" in caught.value.trailing_metadata()["warning"]
    with refused("NOT_FOUND"):
        await server.clients["olga"].loom.GetSession(request)

    await server.clients["olga"].loom.GetSession(request, metadata=[as_ada])

    last = (await audit(server))[0]
    assert (last.user, last.acting_as, last.action, last.target, last.outcome) == (
        "olga",
        "ada",
        "GetSession",
        f"session_id={session}",
        "ok",
    )
    assert last.peer.startswith("grpc 127.0.0.1:")


@shares_server
async def test_a_caller_sees_what_an_agent_is_for_and_not_how_it_is_made(server):
    ada, olga = server.clients["ada"].loom, server.clients["olga"].loom
    request = agent_pb2.GetAgentRequest(agent_id="default")
    assert "secret sauce" in str(await olga.GetAgent(request))
    assert "secret sauce" not in str(await ada.GetAgent(request))
    for user in ("ada", "olga"):
        with refused("FAILED_PRECONDITION") as caught:
            await weave(server, server.tokens[user], agent_id="broken")
        assert ("lukewarm" in caught.value.details()) == (user == "olga")
    assert not (await ada.GetHealth(server_pb2.GetHealthRequest())).components


@shares_server
async def test_a_key_reaches_only_its_agents_by_every_way(server):
    elsewhere = (await weave(server, server.tokens["ada"], agent_id="default")).session_id
    made = await make_key(server, "ada", agents=["shop", "planned"])
    assert made.warnings == ['There is no agent "planned" yet.']
    ids = {
        each.name: each.id
        for each in (
            await server.clients["olga"].loom.ListAgents(agent_pb2.ListAgentsRequest())
        ).agents
    }
    async with Client(server.address, token=made.token) as kept:
        loom = kept.loom
        assert [
            each.name for each in (await loom.ListAgents(agent_pb2.ListAgentsRequest())).agents
        ] == ["shop"]
        assert "refund" in str(await loom.ListTools(tool_pb2.ListToolsRequest()))
        own = await weave(server, made.token, agent_id=ids["shop"])
        await weave(server, made.token, session_id=own.session_id)
        for attempt in (
            weave(server, made.token),
            weave(server, made.token, agent_id="default"),
            weave(server, made.token, agent_id=ids["default"]),
            weave(server, made.token, agent_id="nobody"),
            weave(server, made.token, session_id=elsewhere),
            loom.GetAgent(agent_pb2.GetAgentRequest(agent_id="default")),
            loom.CreateSession(session_pb2.CreateSessionRequest(agent_id="default")),
            loom.SwitchModel(model_pb2.SwitchModelRequest(session_id=elsewhere, provider="openai")),
            loom.ABTest(model_pb2.ABTestRequest(prompt="?", session_id=elsewhere)).read(),
            loom.ABTest(
                model_pb2.ABTestRequest(prompt="?", session_id=own.session_id, judge_id="default")
            ).read(),
            kept.sessions.CompactSession(sessions_pb2.CompactSessionRequest(session_id=elsewhere)),
        ):
            with refused("PERMISSION_DENIED", "only these agents: shop, planned"):
                await attempt
        with pytest.raises(CallError, match="only these agents"):
            await kept.ask("Hi", agent="default")
    assert (await audit(server, only_refused=True))[0].key_id == made.key.id
    only = await make_key(server, "ada", agents=["shop"])
    assert (await weave(server, only.token)).agent_id == ids["shop"]


@shares_server
async def test_an_approver_decides_what_the_caller_and_strangers_cannot(server):
    ada, bob, pat = (server.clients[user] for user in ("ada", "bob", "pat"))
    turn, name = await waiting(server, "shop", call("refund"))
    answer = approval_pb2.AnswerClarificationRequest(question_id=name, answer="approve")

    with pytest.raises(CallError, match="needs the role approver"):
        await ada.decide(name, "approved", all_users=True)
    with refused("PERMISSION_DENIED"):
        await ada.loom.AnswerClarificationQuestion(answer)
    async with Client(
        server.address, token=(await make_key(server, "pam", "approver", agents=["desk"])).token
    ) as pam:
        for stranger in (bob, pam):
            assert await stranger.list_approvals(all_users=True) == []
            with pytest.raises(CallError, match="There is no approval"):
                await stranger.decide(name, "approved", all_users=True)
            assert not (await stranger.loom.AnswerClarificationQuestion(answer)).success
    assert [each.id for each in await pat.list_approvals(all_users=True)] == [name]
    assert await pat.list_turns(all_users=True) == []

    assert (await pat.decide(name, "approved", all_users=True)).decided_by == "pat"
    assert (await ada.wait(turn.id)).text == "Done."
    assert (await audit(server))[0].target == f"id={name} verdict=approved all_users"


@shares_server
async def test_a_caller_answers_the_agents_question_but_not_in_its_place(server):
    ada, pat = server.clients["ada"], server.clients["pat"]
    turn, name = await waiting(server, "shop", call("contact_human", {"question": "Which?"}))
    await ada.decide(name, "answered", "Blue.")
    await ada.wait(turn.id)

    turn, name = await waiting(server, "desk")
    with pytest.raises(CallError, match="needs the role approver"):
        await ada.decide(name, "answered", "Yes, all of it.")
    await pat.loom.AnswerClarificationQuestion(
        approval_pb2.AnswerClarificationRequest(question_id=name, answer="No.")
    )
    assert (await ada.wait(turn.id)).text == "No."


@shares_server
async def test_a_revoked_key_fails_at_once_and_its_stream_tells_nothing_more(server):
    made, session = await make_key(server, "ada"), fresh()
    await weave(server, made.token, session_id=session)
    following = server.client.loom.SubscribeToSession(
        session_pb2.SubscribeToSessionRequest(session_id=session), metadata=bearer(made.token)
    )
    for _ in range(2):
        await following.read()

    revoked = await server.clients["olga"].access.RevokeKey(
        pb.RevokeKeyRequest(id=f"Bearer {made.token}")
    )

    assert revoked.key.state == "revoked" and made.token not in str(await audit(server))
    with refused("UNAUTHENTICATED", "is revoked"):
        await weave(server, made.token)
    await weave(server, server.tokens["ada"], session_id=session)
    with refused("UNAUTHENTICATED", "is revoked"):
        await following.read()


@shares_server
async def test_a_key_expires(server):
    made = await make_key(server, "ada", expires_at=time.time() + 0.3)

    async def refusal():
        try:
            await whoami(server, *bearer(made.token))
        except grpc.aio.AioRpcError as error:
            return error.details()

    assert "is expired" in await eventually(refusal)


@shares_server
async def test_each_key_has_its_own_rate_limit(server):
    slow, other = [await make_key(server, "ada", requests_per_minute=2) for _ in range(2)]
    for _ in range(2):
        await whoami(server, *bearer(slow.token))
    with refused("RESOURCE_EXHAUSTED", "2 requests a minute") as caught:
        await whoami(server, *bearer(slow.token))
    assert 0 < int(error_details(caught.value)["retry_after"]) <= 30
    assert (await whoami(server, *bearer(other.token))).key_id == other.key.id


@shares_server
@pytest.mark.parametrize(
    "fields",
    [
        {"user": ""},
        {"user": "a\nb"},
        {"user": " ada"},
        {"role": 9},
        {"role": "ROLE_OPERATOR", "agents": ["shop"]},
        {"agents": [""]},
        {"expires_at": 5},
        {"expires_at": float("nan")},
        {"requests_per_minute": -1},
    ],
)
async def test_a_key_that_makes_no_sense_is_not_made(server, fields):
    with refused("INVALID_ARGUMENT"):
        await server.clients["olga"].access.CreateKey(pb.CreateKeyRequest(**{"user": "x"} | fields))


@shares_server
async def test_looms_admin_service_takes_an_operator_or_its_own_token(server):
    admin, token = server.client.admin, [("x-admin-token", "open-sesame")]
    before = await admin.GetSystemStats(admin_pb2.GetSystemStatsRequest(), metadata=token)
    server.model.will(call("recall", {"query": "x"}))
    await weave(server, (await make_key(server, "newcomer")).token, agent_id="shop")

    after = await server.clients["olga"].admin.GetSystemStats(admin_pb2.GetSystemStatsRequest())
    grown = [
        getattr(after, f"total_{name}") - getattr(before, f"total_{name}")
        for name in ("sessions", "users", "messages", "tool_executions")
    ]
    assert grown == [1, 1, 4, 1] and after.total_tokens > before.total_tokens
    counts = await admin.CountSessionsByUser(admin_pb2.CountSessionsByUserRequest(), metadata=token)
    listed = await admin.ListAllSessions(admin_pb2.ListAllSessionsRequest(limit=1), metadata=token)
    assert (
        counts.user_counts["newcomer"] == 1 and listed.sessions[0].metadata["user_id"] == "newcomer"
    )
    assert listed.total_count == after.total_sessions == sum(counts.user_counts.values())
    with refused("PERMISSION_DENIED"):
        await admin.GetSystemStats(
            admin_pb2.GetSystemStatsRequest(), metadata=[("x-admin-token", "guess")]
        )
    with refused("UNAUTHENTICATED"):
        await whoami(server, *token)


@shares_server
async def test_health_is_for_anyone_and_reflection_is_not(server):
    checked = await health_pb2_grpc.HealthStub(server.client.channel).Check(
        health_pb2.HealthCheckRequest()
    )
    assert checked.status == checked.SERVING
    reflect = reflection_pb2_grpc.ServerReflectionStub(server.client.channel).ServerReflectionInfo
    asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
    with refused("UNAUTHENTICATED"):
        await reflect(iter(asked)).read()
    assert "AccessService" in str(
        await reflect(iter(asked), metadata=bearer(server.tokens["ada"])).read()
    )


@shares_server
async def test_the_database_key_makes_and_revokes_keys_beside_a_running_server(server):
    on_store, remote = ("--dir", str(server.root), "--data", str(server.data)), client_of(server)
    made = (
        await remote(
            "keys",
            "create",
            "--user",
            "root",
            "--role",
            "operator",
            "--expires",
            "90d",
            "--json",
            *on_store,
        )
    ).json
    assert (await whoami(server, *bearer(made["token"]))).user == "root"
    assert made["expires_at"] == pytest.approx(time.time() + 90 * 86400, abs=60)

    listed = await remote("keys", "--token", made["token"], "--user", "root")
    await remote("keys", "revoke", made["id"], *on_store)

    assert listed.out.splitlines()[1].split()[:4] == [made["id"], "root", "operator", "active"]
    with refused("UNAUTHENTICATED", "revoked"):
        await whoami(server, *bearer(made["token"]))
    assert [e.action for e in await audit(server) if e.peer == "the store"] == [
        "RevokeKey",
        "CreateKey",
    ]


@shares_server
async def test_a_flood_of_strangers_neither_fills_the_audit_log_nor_hides_a_user(server):
    first = (await audit(server))[0].number
    await asyncio.gather(*(whoami(server) for _ in range(400)), return_exceptions=True)
    with refused("PERMISSION_DENIED"):
        await server.clients["bob"].access.ListKeys(pb.ListKeysRequest())
    last = (await audit(server))[0]
    assert (last.user, last.action, last.outcome) == ("bob", "ListKeys", "permission_denied")
    assert last.number - first < 200


@shares_server
async def test_failed_tries_of_a_caller_do_not_fill_the_audit_log(server):
    first, request = (
        (await audit(server))[0].number,
        session_pb2.DeleteSessionRequest(session_id=server.tokens["bob"]),
    )
    await asyncio.gather(
        *(server.clients["bob"].loom.DeleteSession(request) for _ in range(400)),
        return_exceptions=True,
    )
    last = (await audit(server))[0]
    assert (last.outcome, last.target.split()[0]) == (
        "not_found",
        f"session_id={alias_of(server.tokens['bob'])}",
    )
    assert last.number - first < 200


@pytest.mark.slow
@shares_server
async def test_the_commands_say_what_a_token_cannot_do_and_which_store_they_change(
    server, tmp_path
):
    treadle = client_of(server)
    ada, olga = (("--token", server.tokens[user]) for user in ("ada", "olga"))
    assert "only an operator" in (await treadle("sessions", "--as", "bob", *ada, status=1)).err
    assert (await treadle("agents", *ada)).out.splitlines()[2].split()[-2:] == ["-", "-"]

    by_server = await treadle("keys", "create", "--user", "x", "--dir", str(tmp_path), *olga)
    assert (await whoami(server, *bearer(by_server.out.strip()))).user == "x" and not list(
        tmp_path.iterdir()
    )
    astray = await treadle("keys", "create", "--user", "x", "--dir", str(tmp_path))
    assert "Made the new store" in astray.err and "No server is running on it" in astray.err

    server.model.will(call("refund"))
    async with treadle.on_terminal("chat", "shop", "-m", "Pay.", *ada) as terminal:
        await terminal.expect("Waiting for an approver")
        [held] = await server.clients["pat"].list_approvals(all_users=True)
        await server.clients["pat"].decide(held.id, "approved", all_users=True)
        assert await terminal.process.wait() == 0


@pytest.mark.slow
@shares_server
async def test_the_client_waits_out_a_rate_limit(server):
    made = await make_key(server, "ada", requests_per_minute=60)
    await asyncio.gather(
        *(whoami(server, *bearer(made.token)) for _ in range(70)), return_exceptions=True
    )
    async with Client(server.address, token=made.token) as client:
        assert (await client.ask("Hi")).text == "Done."


@pytest.mark.slow
async def test_the_first_key_closes_an_open_server_for_good(serve):
    server = await serve(agents(default={}))
    treadle = client_of(server)
    assert "the server is open" in (await treadle("whoami", "--as", "ada")).out

    made = await treadle("keys", "create", "--user", "olga", "--role", "operator")
    token = made.out.strip()

    assert "turns authentication on" in made.err
    assert "--token or TREADLE_TOKEN" in (await treadle("agents", status=1)).err
    assert "--dir or --data" in (await treadle("keys", status=1)).err
    await server.restart(signal.SIGKILL)
    with_token = Treadle({**server.env, "TREADLE_SERVER": server.address, "TREADLE_TOKEN": token})
    assert "unauthenticated" in (await with_token("audit", "--refused")).out
    await with_token("keys", "revoke", token)
    with refused("UNAUTHENTICATED"):
        await whoami(server)


@pytest.mark.slow
async def test_beyond_loopback_a_server_starts_only_with_authentication(tmp_path):
    """The address is none of this machine's, so the port never opens."""
    server = Server(tmp_path, scratch=tmp_path / "scratch", args=["--host", "192.0.2.1"])
    with pytest.raises(ServerExited, match="treadle keys create"):
        await server.start()

    await Treadle(server.env)(
        "keys", "create", "--user", "ada", "--dir", str(tmp_path), "--data", str(server.data)
    )

    with pytest.raises(ServerExited, match=r"(?s)in the clear.*Cannot listen"):
        await server.start()


@pytest.mark.slow
async def test_optional_mode_lets_strangers_in_as_one_plain_user(serve):
    settings = "server: {auth: {enabled: true, mode: optional, requests_per_minute: 3}}"
    server = await serve(agents(default={}) | {"treadle.yaml": settings})
    stranger = await whoami(server, ("x-user-id", "ada"))
    assert (stranger.user, stranger.via, stranger.acting_as) == ("anonymous", "anonymous", "")
    with refused("PERMISSION_DENIED"):
        await make_key(server, "me", "operator")
    with refused("UNAUTHENTICATED"):
        await whoami(server, *bearer("wrong"))
    await whoami(server)
    with refused("RESOURCE_EXHAUSTED"):
        await whoami(server)
