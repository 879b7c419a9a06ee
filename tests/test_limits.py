"""Each limit at its default, just within it and just past it, on a server with capped memory.

`pytest -m slow -rP tests/test_limits.py` shows the peak memory of each.
"""

import asyncio
import io
import re
import resource
import sys
import zipfile
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import pytest
from delegation_support import results, task
from messaging_support import send, team
from sharing_support import module_fixture, serving, shares_server
from support import agent_file, history, journal, refused, stream, weave
from turn_support import cancel, ended, get, listing, of_kind, start, state
from workflow_support import Cast, members

from treadle._proto.loom.v1 import agent_pb2, artifact_pb2, session_pb2, trace_pb2, weave_pb2
from treadle._proto.treadle.v1 import approvals_pb2, deployments_pb2, status_pb2
from treadle.client import CallError
from treadle.testing import Reply, call, eventually

pytestmark = [
    shares_server,
    pytest.mark.slow,
    pytest.mark.timeout(180),
    pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc"),
]
MIB = 2**20
MEMORY_CAP = 1536 * MIB  # of private mappings, so the untouched stacks of threads count too
REFUSAL_SECONDS = 20  # far more than one needs: this only tells a refusal from a hang
TOOLS = """
import treadle

@treadle.tool
def dump(size: int) -> str:
    return ("word " * (size // 5 + 1))[:size]

@treadle.tool(requires_approval=True)
def post(text: str) -> str:
    return "Posted."
"""
READERS = ("ann", "bob", "cy", "dee")
FILES = {
    "tools/shop.py": TOOLS,
    **members("default", *READERS),
    **members("lead", delegates=["worker"]),
    **members("deep", delegates=["deep"]),
    **members(
        "worker",
        tools={"custom": [{"implementation": f"tools/shop.py:{n}"} for n in ("dump", "post")]},
    ),
    **members("crier", config={"max_iterations": 300, "max_tool_executions": 300}),
    **team("crew", "crier", *READERS),
}


@contextmanager
def open_files(soft):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@asynccontextmanager
async def capped(folder, files=FILES, env=None):
    async with serving(folder, files, env) as (server, model):
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        server.model = model
        yield server


@asynccontextmanager
async def watched(server):
    """Prints its peak memory, and sees that it serves on."""

    def megabytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", (process / "status").read_text())[1]) // 1024

    process, server.cast = Path(f"/proc/{server.process.pid}"), Cast(server.model)
    (process / "clear_refs").write_text("5")  # starts the peak afresh
    before = megabytes("VmRSS")
    yield server
    print(f"Memory: {before} MiB before, {megabytes('VmHWM')} MiB at the peak")
    server.cast = Cast(server.model)
    assert (await weave(server, "Hi")).text == "default(Hi)"
    assert " at=[" not in server.log and "Traceback" not in server.log
    server.model.requests.clear()


@module_fixture
async def shared(tmp_path_factory):
    async with capped(tmp_path_factory.mktemp("limits")) as server:
        yield server


@pytest.fixture
def watching(shared):
    return watched(shared)


@asynccontextmanager
async def refused_at_once(*phrases):
    async with asyncio.timeout(REFUSAL_SECONDS):
        with refused("RESOURCE_EXHAUSTED", *phrases):
            yield


def of_size(name, size):
    text = agent_file(name)
    return text + "#" * (size - len(text))


def of_depth(name, depth):
    return agent_file(name) + f"notes: {'[' * (depth - 1)}{']' * (depth - 1)}\n"


def of_nodes(name, nodes):
    """The agent has 13 nodes, and the key, its list and the anchored row 1,002."""
    rows, rest = divmod(nodes - 1_015, 1_000)
    return agent_file(name) + f"notes: [&row [{'x,' * 999}], {'*row,' * rows}{'x,' * rest}]\n"


def of_plain_nodes(name, nodes):
    return agent_file(name) + f"notes: [{'x,' * (nodes - 15)}]\n"


@pytest.mark.parametrize(
    ("make", "most", "limit"),
    [
        (of_size, 2 * MIB, "limits.file_bytes"),
        (of_depth, 64, "limits.yaml_nesting"),
        (of_nodes, 200_000, "limits.yaml_nodes"),
        (of_plain_nodes, 200_000, "limits.yaml_nodes"),
    ],
)
async def test_a_yaml_file(watching, make, most, limit):
    name = make.__name__
    async with watching as server:
        await server.save(f"agents/{name}.yaml", make(name, most))
        assert (await server.agents())[name].error == ""

        await server.save(f"agents/{name}.yaml", make(name, most + 1))
        error = (await server.agents())[name].error
        assert limit in error and f"{most:,}" in error
        assert (await weave(server, "Hi", agent_id=name)).text


async def test_a_request(watching):
    def text_for(size):
        return ("word " * (size // 5))[: size - 5].ljust(size - 5, "s")  # a tag and a length

    async with watching as server:
        assert weave_pb2.WeaveRequest(query=text_for(16 * MIB)).ByteSize() == 16 * MIB
        server.cast.will("default", "Read.")
        assert (await weave(server, text_for(16 * MIB))).text == "Read."

        async with refused_at_once(str(16 * MIB)):
            await weave(server, text_for(16 * MIB + 1))
        with pytest.raises(CallError, match=r"limits\.request_bytes"):
            await server.client.ask(text_for(16 * MIB + 1))


@pytest.mark.parametrize("excess", [0, 1])
async def test_a_tool_result(watching, excess):
    async with watching as server:
        server.cast.will("worker", call("dump", {"size": 64 * MIB + excess}), "Done.")
        reply = await weave(server, "Go", agent_id="worker")

        (result,) = of_kind(await journal(server, reply.session_id), "tool_result")
        kept, _, note = result["text"].partition("\n")
        assert (reply.text, len(kept)) == ("Done.", 64 * MIB)
        assert ("limits.tool_result_bytes" in note) == bool(excess)
        assert len(server.cast.prompts("worker")[-1]) < 10_000
        await server.client.loom.DeleteSession(
            session_pb2.DeleteSessionRequest(session_id=reply.session_id)
        )


def upload(server, name, content):
    request = artifact_pb2.UploadArtifactRequest(name=name, content=content)
    return server.client.loom.UploadArtifact(request)


async def test_an_artifact(tmp_path):
    """No request is large enough for one by default, but an archive's content can be."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("zeros", bytes(100 * MIB + 1))

    roomy = {"TREADLE_LIMITS_REQUEST_BYTES": str(128 * MIB)}
    async with capped(tmp_path, env=roomy) as server, watched(server):
        assert (await upload(server, "a", bytes(100 * MIB))).artifact.size_bytes == 100 * MIB

        async with refused_at_once("artifacts.max_bytes"):
            await upload(server, "b", bytes(100 * MIB + 1))
        warnings = await upload(server, "c.zip", packed.getvalue()).trailing_metadata()
        assert "artifacts.max_bytes" in warnings["warning"]


async def test_replies_about_a_long_conversation(watching):
    """Our client is a default one in this: it refuses a reply of more than 4 MiB."""
    question, answer = "é " * MIB * 2, "ü" * MIB * 3
    async with watching as server:
        server.cast.will("default", answer, answer, *["Short."] * 9)
        server.cast.will("You", *["The gist."] * 9)
        reply = await weave(server, question, session_id="long")
        *_, last = [event async for event in stream(server, question, session_id="long")]
        assert reply.text.startswith("üü") and last.partial_content.startswith("üü")

        pages = [await history(server, "long", offset=offset) for offset in range(4)]
        assert [page[0][1][0] for page in pages] == ["é", "ü", "é", "ü"]
        assert (await ended(server, "long/1")).answer.startswith("üü")
        assert len((await listing(server, session_id="long")).turns) == 2
        trace = await server.client.loom.GetTrace(trace_pb2.GetTraceRequest(trace_id="long/1"))
        assert trace.spans


async def test_replies_about_many_sessions(watching):
    async with watching as server:
        loom, user = server.client.loom, [("x-user-id", "hoarder")]
        made = session_pb2.CreateSessionRequest(metadata={"notes": "x" * 60_000})
        await asyncio.gather(*(loom.CreateSession(made, metadata=user) for _ in range(80)))

        first = await loom.ListSessions(session_pb2.ListSessionsRequest(limit=80), metadata=user)
        following = session_pb2.ListSessionsRequest(offset=len(first.sessions))
        rest = await loom.ListSessions(following, metadata=user)
        assert rest.sessions and len({s.id for s in (*first.sessions, *rest.sessions)}) == 80


async def test_replies_about_a_turn_with_many_long_approvals(watching):
    async with watching as server:
        posts = [call("post", {"text": f"{n}" + " information" * 23_000}) for n in range(10)]
        server.cast.will("lead", Reply(calls=[task("worker", "One."), task("worker", "Two.")]))
        server.cast.will("worker", *[Reply(calls=posts)] * 2)
        turn = await start(server, "Go", agent="lead")

        async def asked():
            request = approvals_pb2.CountApprovalsRequest()
            return (await server.client.approvals.CountApprovals(request)).open == 20

        await eventually(asked, 60)
        assert (await get(server, turn.id)).approvals
        assert (await listing(server, only_open=True)).turns
        assert state(await cancel(server, turn.id)) == "cancelled"


async def test_replies_about_a_large_agent(watching):
    head = "apiVersion: loom/v1\nkind: Agent\nmetadata: {name: large}\nspec:\n  description: "
    async with watching as server:
        await server.save("agents/large.yaml", head.ljust(2 * MIB, "w"))

        agent = await server.client.loom.GetAgent(agent_pb2.GetAgentRequest(agent_id="large"))
        assert agent.status == "running" and agent.metadata["description"].startswith("www")


async def test_replies_about_a_file_full_of_mistakes(watching):
    path = f"agents/{'/'.join(['x' * 250] * 14)}.yaml"  # which each problem repeats
    text = agent_file("sloppy", tools={"custom": [{"q": n} for n in range(1_400)]})
    async with watching as server:
        await server.save(path, text)
        files, deployments = [{"path": path, "content": text.encode()}], server.client.deployments

        plan = await deployments.PlanAgent(deployments_pb2.PlanAgentRequest(files=files))
        status = await server.client.status.GetStatus(status_pb2.GetStatusRequest())
        assert plan.warnings[-1].endswith("more are left out.") and status.problems


async def test_turns_waiting_on_one_session(watching):
    async with watching as server:
        hold = asyncio.Event()
        server.cast.will("default", Reply("First.", hold=hold))
        turns = [await start(server, f"{n}", session_id="queue") for n in range(1 + 64)]

        async with refused_at_once("64", "limits.waiting_turns"):
            await start(server, "One more", session_id="queue")
        hold.set()
        assert (await ended(server, turns[-1].id)).answer == "default(64)"


async def test_the_depth_of_sub_agents(watching):
    async with watching as server:
        server.cast.will("deep", *[task("deep")] * 5, *[results] * 5)
        answer = (await weave(server, "Go.", agent_id="deep")).text

        assert server.cast.prompts("deep").count("Do it.") == 4
        assert "4 deep" in answer and "limits.agent_depth" in answer


async def test_messages_between_agents(watching):
    """Answers count too, so the readers give none."""
    letters = [send(name, f"Letter {n}") for name in READERS for n in range(50)]
    async with watching as server:
        server.cast.will("crier", Reply(calls=letters), send("ann", "One more"), results)
        for name in READERS:
            server.cast.will(name, Reply("Some day.", hold=asyncio.Event()))
        reply = await weave(server, "Go.", agent_id="crew")

        told = of_kind(await journal(server, reply.session_id), "tool_result")
        assert sum(each["text"].startswith("Sent to") for each in told) == 200
        assert "200 messages" in reply.text and "communication.messages_per_turn" in reply.text
        await server.client.loom.DeleteSession(
            session_pb2.DeleteSessionRequest(session_id=reply.session_id)
        )


@asynccontextmanager
async def silent_model():
    """Yields its address and its open connections. A scripted one would cost more than the server."""
    connections = set()

    class Silence(asyncio.Protocol):
        def connection_made(self, transport):
            connections.add(transport)
            self.transport = transport

        def connection_lost(self, error):
            connections.discard(self.transport)

    loop = asyncio.get_running_loop()
    with closing(await loop.create_server(Silence, "127.0.0.1", backlog=4_096)) as listener:
        try:
            yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1", connections
        finally:
            for each in list(connections):
                each.abort()


@pytest.mark.timeout(600)
async def test_turns_running(tmp_path):
    """Each holds a connection to the model, though the server starts with the usual 1,024 files."""
    if (most_files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < 11_000:
        pytest.skip("needs a hard limit of 11,000 open files")
    async with silent_model() as (url, connections):
        patience = {"timeout_seconds": 3_600}
        files = {
            "treadle.yaml": f"providers: [{{name: silent, provider: openai, base_url: '{url}'}}]",
            **members("default"),
            **members("patient", llm={"provider": "silent", **patience}, config=patience),
        }
        with open_files(1_024):
            async with capped(tmp_path, files) as server, watched(server):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
                for _ in range(40):
                    batch = (start(server, "Hi", agent="patient") for _ in range(250))
                    *_, last = await asyncio.gather(*batch)
                await eventually(lambda: len(connections) == 10_000, 60)

                async with refused_at_once("10000", "limits.running_turns"):
                    await start(server, "One more")
                assert state(await cancel(server, last.id)) == "cancelled"
