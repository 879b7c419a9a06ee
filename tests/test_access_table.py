"""Every RPC and route, as nobody, as another user and as the wrong role."""

import re
from dataclasses import dataclass
from urllib.parse import quote

import grpc
import httpx
import pytest
from access_support import bearer, team_server
from google.protobuf import message_factory
from google.protobuf.json_format import MessageToDict
from google.rpc import code_pb2
from grpc_health.v1 import health_pb2
from routing_support import agents, fresh
from sharing_support import module_fixture, shares_server
from support import ROOT
from workflow_support import line, workflows

from treadle._proto.loom.v1 import artifact_pb2, graph_memory_pb2, session_pb2, task_pb2, trace_pb2
from treadle._proto.treadle.v1 import memories_pb2, runs_pb2, store_pb2
from treadle.api.access.gate import authorise
from treadle.api.access.rules import options_of, rule_of
from treadle.api.rpcs.dispatch import SERVICES
from treadle.core.errors import TreadleError
from treadle.core.identity import Caller
from treadle.testing import call, eventually

# Stated here, and not read from the protos: a new RPC fails until it is placed here too.
FOR_OPERATORS = """
    CreateAgentFromConfig StartAgent StopAgent DeleteAgent ReloadAgent ExportAgent GetContext
    ListMCPServers GetMCPServer AddMCPServer UpdateMCPServer DeleteMCPServer RestartMCPServer
    HealthCheckMCPServers TestMCPServerConnection ListMCPServerTools
    GetServerConfig GetStorageStatus GetStatus GetTLSStatus RenewCertificate
    PruneSessions ExportUser EraseUser CreateKey ListKeys RevokeKey ListAuditEvents
    ListAllSessions CountSessionsByUser GetSystemStats
    ListContextSizes LoadPatterns CreatePattern StreamPatternUpdates ListSkills ReindexDocuments
    GetDeployment ListRevisions DiffRevisions RollBackAgent PromoteAgent PlanAgent ApplyAgent ReplayTurns
""".split()
# Their reply depends on whether the data that they name is the caller's.
ABOUT_OWN_DATA = """
    Weave StreamWeave StartTurn WatchTurn GetTurn ListTurns CancelTurn GetTrace
    GetSession ListSessions DeleteSession GetConversationHistory SubscribeToSession ExportSession
    SearchSessions PinMessage CompactSession ForkSession SwitchModel ListProviders ABTest
    RemoveSession ListDeletedSessions RestoreSession GetUsage
    ListApprovals CountApprovals DecideApproval AnswerClarificationQuestion PreviewSessions
    ListArtifacts GetArtifact DeleteArtifact SearchArtifacts GetArtifactContent GetArtifactStats
""".split()
ABOUT_NOBODYS_DATA = """
    CreateSession UploadArtifact ListAgents GetAgent ListTools ListAvailableModels GetHealth GetCaller
    ListPatterns GetPattern GetDocumentStatus ListDocuments SearchDocuments
    ListWorkflows GetWorkflow
""".split()
# Likewise about the caller's data, whose names are per user and may well be the same as another's.
ABOUT_OWN_NAMES = """
    CreateEntity GetEntity UpdateEntity ListEntities DeleteEntity Relate Unrelate Neighbors Remember
    Recall Forget Supersede Consolidate ContextFor GetGraphStats
    ListMemories SearchMemories AddMemory GetProfile SetProfile
    CreateTask GetTask UpdateTask DeleteTask ListTasks ClaimTask ReleaseTask CloseTask TransitionTask
    AddDependency RemoveDependency GetReadyFront GetBlockedTasks CreateBoard GetBoard ListBoards
    DecomposeTask GetTaskContext StreamTaskUpdates
    ExecuteWorkflow StreamWorkflow GetWorkflowExecution ListWorkflowExecutions
    StartRun RetryRun GetRun ListRuns Interject ListSchedules GetSchedule
    ScheduleWorkflow UpdateScheduledWorkflow GetScheduledWorkflow ListScheduledWorkflows
    DeleteScheduledWorkflow TriggerScheduledWorkflow PauseSchedule ResumeSchedule GetScheduleHistory
    Publish Subscribe Unsubscribe ListTopics GetTopicStats SendAsync SendAndReceive PutSharedMemory
    GetSharedMemory DeleteSharedMemory WatchSharedMemory ListSharedMemoryKeys GetSharedMemoryStats
""".split()
METHODS = {method.name: method for service in SERVICES for method in service.methods}
TRANSPORTS = ("grpc", "http")
OTHER_ROUTES = {
    **dict.fromkeys(("GET /health", "GET /ready", "GET /treadle.js"), "anyone"),
    **dict.fromkeys(("GET /", "GET /console", "GET /console/{file}"), "anyone"),
    "GET /metrics": "operator",
    **dict.fromkeys(
        ("GET /openapi.json", "POST /v1/chat/completions", "GET /v1/models/{model}"), "caller"
    ),
    **dict.fromkeys(("POST /mcp", "GET /mcp", "DELETE /mcp", "POST /a2a/{agent}"), "caller"),
    **dict.fromkeys(
        ("GET /a2a/{agent}/.well-known/agent-card.json", "GET /.well-known/agent-card.json"),
        "caller",
    ),
}
SECRET = "canary"


@module_fixture
async def server(tmp_path_factory):
    files = agents(
        default={"tools": ["contact_human"]}, knowing={"tools": ["graph_memory", "task_board"]}
    )
    files |= workflows(relay=line("default"))
    files["treadle.yaml"] = "storage: {retention: {keep_deleted_days: 1}}"
    async with (
        team_server(tmp_path_factory.mktemp("table"), files, http=True) as server,
        httpx.AsyncClient(base_url=server.url, trust_env=False) as server.http,
    ):
        yield server


@dataclass
class Belongings:
    session: str
    deleted: str
    waiting: str  # a turn
    question: str
    artifact: str
    trace: str

    def request(self, method):
        """Names these wherever the request has a place for them, and asks for everyone's."""
        name = method.name
        session = self.deleted if name == "RestoreSession" else self.session
        if "Approval" in name or "Question" in name:
            session = self.waiting.partition("/")[0]
        wanted = {
            "session_id": session,
            "id": self.artifact
            if "Artifact" in name
            else self.waiting
            if "Turn" in name
            else self.question,
            "question_id": self.question,
            "trace_id": self.trace,
            "all_users": True,
            **dict.fromkeys(("query", "text", "prompt", "answer"), "word"),
            **dict.fromkeys(("server_name", "user"), "x" if name in FOR_OPERATORS else ""),
            **dict.fromkeys(("agent", "agent_id"), "default"),
            "message": 1 if name == "PinMessage" else None,
            "provider": "openai",
            "provider_names": ["openai/a", "openai/b"],
            "verdict": "VERDICT_ANSWERED",
        }
        fields = {
            key: value for key, value in wanted.items() if key in method.input_type.fields_by_name
        }
        return message_factory.GetMessageClass(method.input_type)(**fields)

    def blanked(self, text):
        for value in sorted(vars(self).values(), key=len, reverse=True):
            text = text.replace(value, "ID")
        return text


def nobodys():
    return Belongings(fresh(), fresh(), f"{fresh()}/1", f"apr_{fresh()}", fresh(), "ab" * 16)


async def adas(server):
    ada = server.clients["ada"]
    server.model.will(SECRET, SECRET, call("contact_human", {"question": SECRET}))
    done, deleted = [await ada.ask(f"word {SECRET}") for _ in range(2)]
    await ada.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id=deleted.session_id))
    turn = await ada.start(SECRET)

    async def asked():
        return (await ada.get_turn(turn.id)).approvals

    upload = artifact_pb2.UploadArtifactRequest(
        name=f"{SECRET}.txt", content=f"word {SECRET}".encode()
    )
    artifact = (await ada.loom.UploadArtifact(upload)).artifact
    trace = await ada.loom.GetTrace(trace_pb2.GetTraceRequest(trace_id=done.id))
    return Belongings(
        done.session_id,
        deleted.session_id,
        turn.id,
        (await eventually(asked))[0].id,
        artifact.id,
        trace.id,
    )


async def everything_of(server, user):
    pieces = server.clients["olga"].store.ExportUser(store_pb2.ExportUserRequest(user=user))
    return [(piece.path, piece.data) async for piece in pieces]


async def outcome(server, transport, method, request, token, *, first_only=False):
    """The status code's name, and all that was said."""
    metadata = [*(bearer(token) if token else ()), ("x-user-id", "ada")]
    if transport == "http":
        return await over_http(server, method, request, dict(metadata))
    kind = (
        server.client.channel.unary_stream
        if method.server_streaming
        else server.client.channel.unary_unary
    )
    reply_type = message_factory.GetMessageClass(method.output_type)
    rpc = kind(
        f"/{method.containing_service.full_name}/{method.name}",
        type(request).SerializeToString,
        reply_type.FromString,
    )(request, metadata=metadata)
    try:
        if not method.server_streaming:
            return "OK", str(await rpc)
        return "OK", str(await rpc.read() if first_only else [each async for each in rpc])
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.details()
    finally:
        rpc.cancel()


async def over_http(server, method, request, headers):
    verb, template = options_of(method).http.split()
    fields = MessageToDict(request, preserving_proto_field_name=True)
    path = re.sub(
        r"\{([\w.]+)\}", lambda found: quote(fields.pop(found[1], "x"), safe=""), template
    )
    carried = {"params": fields} if verb in ("GET", "DELETE") else {"json": fields}
    response = await server.http.request(verb, path, headers=headers, **carried)
    if response.is_success:
        return "OK", response.text
    status = response.json().get("error") or response.json()
    return code_pb2.Code.Name(status["code"]), status["message"]


def test_every_rpc_has_a_rule_and_a_place_in_this_table():
    expected = dict.fromkeys(FOR_OPERATORS, "operator") | dict.fromkeys(
        ABOUT_OWN_DATA + ABOUT_NOBODYS_DATA + ABOUT_OWN_NAMES, "caller"
    )
    assert {name: rule_of(method).role for name, method in METHODS.items()} == expected
    assert len(METHODS) == sum(len(service.methods) for service in SERVICES)
    assert len({options_of(method).http for method in METHODS.values()} - {""}) == len(METHODS)


def test_whatever_removes_or_decides_is_audited():
    verbs = ("Delete", "Remove", "Erase", "Prune", "Decide", "Answer", "Revoke")
    assert all(
        rule_of(method).is_audited for name, method in METHODS.items() if name.startswith(verbs)
    )


def test_no_service_of_the_protos_is_left_out():
    protos = (ROOT / "proto").rglob("*.proto")
    assert {
        name
        for file in protos
        for name in re.findall(r"^  rpc (\w+)", file.read_text(), re.MULTILINE)
    } == METHODS.keys()


def test_an_rpc_without_a_rule_is_refused_even_to_an_operator():
    unruled = rule_of(health_pb2.DESCRIPTOR.services_by_name["Health"].methods[0])
    with pytest.raises(TreadleError, match="No rule"):
        authorise(Caller("olga", "operator", "key"), unruled)


@shares_server
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_nobody_and_the_wrong_role_are_refused(server, transport):
    found, expected = {}, {}
    for name, method in METHODS.items():
        refusals = {"": "UNAUTHENTICATED", "tdl_guess": "UNAUTHENTICATED"}
        if name in FOR_OPERATORS:
            refusals |= {server.tokens[user]: "PERMISSION_DENIED" for user in ("ada", "pat")}
        for number, (token, code) in enumerate(refusals.items()):
            found[name, number] = (
                await outcome(server, transport, method, nobodys().request(method), token)
            )[0]
            expected[name, number] = code
    assert found == expected


@shares_server
@pytest.mark.parametrize("name", ABOUT_OWN_DATA)
async def test_another_users_data_looks_like_none(server, name):
    method, hers = METHODS[name], await adas(server)
    before, asked = await everything_of(server, "ada"), len(server.model.requests)
    server.model.otherwise = lambda request: str(request.texts)
    strangers = ["bob"] if "Approval" in name or "Question" in name else ["bob", "pat"]

    for transport in TRANSPORTS:
        for user in strangers:
            missing, token = nobodys(), server.tokens[user]
            code, said = await outcome(server, transport, method, hers.request(method), token)
            code_if_missing, said_if_missing = await outcome(
                server, transport, method, missing.request(method), token
            )
            assert code == code_if_missing and code in ("OK", "NOT_FOUND"), said
            assert code == "OK" or hers.blanked(said) == missing.blanked(said_if_missing)
            assert SECRET not in said and (code != "OK" or hers.deleted not in said)
    if name == "StartTurn":
        await eventually(lambda: len(server.model.requests) == asked + 8)
    assert SECRET not in str(server.model.requests[asked:])
    assert await everything_of(server, "ada") == before

    # The same request does reach the data for its owner, or this test would show nothing.
    own = await outcome(
        server,
        "grpc",
        method,
        hers.request(method),
        server.tokens["ada"],
        first_only=name in ("WatchTurn", "SubscribeToSession"),
    )
    assert own[0] == "OK", own
    other = await outcome(server, "grpc", method, hers.request(method), server.tokens["bob"])
    assert own != other
    if name == "StartTurn":
        await eventually(lambda: len(server.model.requests) == asked + 10)
    for user in ("ada", "bob", "pat"):
        for turn in await server.clients[user].list_turns(only_open=True):
            await server.clients[user].cancel(turn.id)


@shares_server
async def test_the_same_names_reach_nothing_of_another_users(server):
    ada, told = server.clients["ada"], f"word {SECRET}"
    entity = graph_memory_pb2.CreateEntityRequest(
        agent_id="knowing", name="word", entity_type=SECRET
    )
    await ada.graph.CreateEntity(entity)
    memory = await ada.graph.Remember(
        graph_memory_pb2.RememberRequest(agent_id="knowing", content=told)
    )
    await ada.memories.SetProfile(memories_pb2.SetProfileRequest(text=told))
    new = task_pb2.CreateTaskRequest(task=task_pb2.Task(title=told, owner_agent_id="knowing"))
    task = (await ada.tasks.CreateTask(new)).task
    server.model.will(SECRET)
    begun = runs_pb2.StartRunRequest(workflow="relay", variables={"input": told})
    run = (await ada.runs.StartRun(begun)).run
    await ada.wait(run.turn.id)
    names = {
        **dict.fromkeys(("id", "execution_id"), run.id),
        **dict.fromkeys(("agent", "agent_id"), "knowing"),
        "memory_id": memory.memory.id,
        "board_id": task.board_id,
        **dict.fromkeys(("task_id", "from_task_id", "to_task_id"), task.id),
        **dict.fromkeys(
            ("name", "query", "entity_name", "topic", "source_name", "target_name"), "word"
        ),
    }
    before, reached = await everything_of(server, "ada"), set()

    for name in ABOUT_OWN_NAMES:
        method = METHODS[name]
        fields = {
            key: value for key, value in names.items() if key in method.input_type.fields_by_name
        }
        request = message_factory.GetMessageClass(method.input_type)(**fields)
        if not method.server_streaming:  # the tests of each stream have two users
            for transport in TRANSPORTS:
                code, said = await outcome(server, transport, method, request, server.tokens["bob"])
                assert SECRET not in said and code not in ("INTERNAL", "UNKNOWN"), name
        if name.startswith(("Get", "List", "Search", "Recall", "ContextFor")):
            assert await everything_of(server, "ada") == before
            said = (await outcome(server, "grpc", method, request, server.tokens["ada"]))[1]
            reached |= {name} if SECRET in said else set()
            before = await everything_of(server, "ada")  # recalling counts as use

    assert await everything_of(server, "ada") == before
    assert {
        "GetEntity",
        "Recall",
        "GetProfile",
        "GetTask",
        "ListTasks",
        "GetRun",
        "ListRuns",
    } <= reached


@shares_server
@pytest.mark.parametrize(
    "name", [name for name in ABOUT_OWN_DATA if "user" in METHODS[name].input_type.fields_by_name]
)
async def test_only_an_operator_names_another_user(server, name):
    request = nobodys().request(METHODS[name])
    request.user = "ada"
    for transport in TRANSPORTS:
        for user in ("bob", "pat"):
            assert (await outcome(server, transport, METHODS[name], request, server.tokens[user]))[
                0
            ] == "PERMISSION_DENIED"


@shares_server
async def test_every_route_is_an_rpcs_or_has_a_place_here_and_keeps_to_it(server):
    def headers(user):
        return dict(bearer(server.tokens[user])) if user else {}

    paths = (await server.http.get("/openapi.json", headers=headers("ada"))).json()["paths"]
    served = {f"{verb.upper()} {path}" for path, verbs in paths.items() for verb in verbs}
    assert served - {options_of(method).http for method in METHODS.values()} == OTHER_ROUTES.keys()

    for route, role in (
        OTHER_ROUTES | {"GET /nowhere": "caller", "PATCH /health": "caller"}
    ).items():
        verb, path = re.sub(r"\{\w+\}", "default", route).split()
        for user in ("", "ada", "pat", "olga"):
            status = (await server.http.request(verb, path, headers=headers(user))).status_code
            if not user and role != "anyone":
                assert status == 401, route
            else:
                assert (status == 403) == (role == "operator" and user != "olga"), route
                assert status not in (401, 500), route


@shares_server
async def test_no_adapter_reaches_another_users_session(server):
    hers, headers = await adas(server), dict(bearer(server.tokens["bob"])) | {"x-user-id": "ada"}
    before = await everything_of(server, "ada")
    server.model.otherwise = lambda request: f"I was told {request.texts}"
    chat = {"model": "default", "messages": [{"role": "user", "content": "Hi"}]}
    tool = {"name": "default", "arguments": {"message": "Hi", "session_id": hers.session}}
    message = {"messageId": fresh(), "role": "ROLE_USER", "parts": [{"text": "Hi"}]}

    async def rpc(path, method, params):
        more = {"accept": "application/json, text/event-stream", "a2a-version": "1.0"}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return (await server.http.post(path, json=body, headers=headers | more)).text

    answers = [
        (
            await server.http.post(
                "/v1/chat/completions", json=chat, headers=headers | {"x-session-id": hers.session}
            )
        ).text,
        await rpc("/mcp", "tools/call", tool),
        await rpc(
            "/a2a/default", "SendMessage", {"message": message | {"contextId": hers.session}}
        ),
    ]
    refusals = [
        await rpc(
            "/a2a/default",
            "SendMessage",
            {"message": message | {"messageId": fresh(), "taskId": hers.waiting}},
        ),
        *[
            await rpc("/a2a/default", name, {"id": hers.waiting})
            for name in ("GetTask", "CancelTask", "SubscribeToTask")
        ],
    ]

    assert all("I was told" in each for each in answers) and all(
        "-32001" in each for each in refusals
    )
    assert SECRET not in str(answers) + await rpc("/a2a/default", "ListTasks", {})
    assert await everything_of(server, "ada") == before
