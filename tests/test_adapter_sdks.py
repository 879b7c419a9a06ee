"""The OpenAI, MCP and A2A routes, with each protocol's own SDK, which is slow to import."""

import asyncio
import secrets
import signal
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
import pytest_asyncio
from adapter_support import adapter_server, auth, decide, refunds, turn_comes_to
from aiohttp import web
from support import ROOT, agent_file
from test_docs import examples

from treadle.api.http.adapters.openai.transcript import BEGINS_AGAIN
from treadle.testing import Failure, Reply, Server, call

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
HI = [{"role": "user", "content": "Hi"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with adapter_server(tmp_path_factory.mktemp("sdks")) as server:
        yield server
        assert "Traceback" not in server.log and "call failed" not in server.log


def openai_client(server, token):
    import openai

    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=token)


@asynccontextmanager
async def mcp_client(server, user, mode):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async with httpx2.AsyncClient(headers=auth(server, user), trust_env=False) as http:
        transport = streamable_http_client(f"{server.url}/mcp", http_client=http)
        async with Client(transport, mode=mode) as client:
            yield client


@asynccontextmanager
async def a2a_client(server, user="ada", **config):
    from a2a.client import ClientConfig, create_client

    async with httpx.AsyncClient(headers=auth(server, user), trust_env=False, timeout=30) as http:
        config = ClientConfig(httpx_client=http, **config)
        yield await create_client(f"{server.url}/a2a/support", config)


async def send(client, text, **fields):
    from a2a.types import Message, Part, SendMessageRequest

    parts = [Part(text=text)]
    message = Message(message_id=secrets.token_hex(4), role="ROLE_USER", parts=parts, **fields)
    return [each async for each in client.send_message(SendMessageRequest(message=message))]


async def test_openai_plain_streamed_and_listed(server):
    async with openai_client(server, server.tokens["ada"]) as client:
        server.model.will(Reply("Cut", finish_reason="length"), "Hello there.")
        plain = await client.chat.completions.create(model="support", messages=HI, temperature=1)
        assert (plain.choices[0].message.content, plain.choices[0].finish_reason) == (
            "Cut",
            "length",
        )
        options = {"include_usage": True}
        async with client.chat.completions.stream(
            model="support", messages=HI, stream_options=options
        ) as stream:
            final = await stream.get_final_completion()
        assert final.choices[0].message.content == "Hello there." and final.usage.total_tokens > 0
        names = [model.id async for model in client.models.list()]
        assert names == ["forms", "sales/EU é", "small", "support"]
        assert [(await client.models.retrieve(name)).id for name in names] == names


async def test_openai_refusals_and_no_retry_of_a_turn_that_acted(server):
    import openai

    async with openai_client(server, "wrong") as client:
        with pytest.raises(openai.AuthenticationError, match="none of this server's"):
            await client.chat.completions.create(model="support", messages=HI)
    async with openai_client(server, server.tokens["lim"]) as client:
        assert [model.id async for model in client.models.list()] == ["support"]
        with pytest.raises(openai.PermissionDeniedError):
            await client.chat.completions.create(model="small", messages=HI)
        quota = Failure(429, "You exceeded your current quota: insufficient_quota")
        server.model.otherwise = lambda request: (
            quota if request.messages[-1]["role"] == "tool" else call("refund", {"euros": 5})
        )
        with pytest.raises(openai.RateLimitError):
            await client.chat.completions.create(model="support", messages=HI)
        server.model.otherwise = Failure(401)
        with pytest.raises(openai.APIError):
            [
                _
                async for _ in await client.chat.completions.create(
                    model="support", messages=HI, stream=True
                )
            ]
        server.model.otherwise = "Done."
    assert refunds(server).count("5") == 1


async def test_openai_marks_what_a_broken_model_stream_left(tmp_path):
    seen, texts = asyncio.Event(), ["It is", "Four."]

    async def complete(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(
            b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % texts.pop(0).encode()
        )
        await seen.wait()
        if texts:
            request.transport.abort()
        else:
            await response.write(
                b'data: {"choices": [{"finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
            )
        return response

    runner = web.ServerRunner(web.Server(complete))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    env = {
        "OPENAI_BASE_URL": f"http://127.0.0.1:{runner.addresses[0][1]}/v1",
        "TREADLE_LLM_PROVIDER": "openai",
    }
    server, text = Server(tmp_path / "project", scratch=tmp_path, env=env, http=True), ""
    server.write("agents/support.yaml", agent_file())
    try:
        async with server, openai_client(server, "any") as client:
            async for chunk in await client.chat.completions.create(
                model="support", messages=HI, stream=True
            ):
                if text := text + (chunk.choices[0].delta.content or ""):
                    seen.set()
    finally:
        await runner.cleanup()
    assert text == f"It is{BEGINS_AGAIN}Four."


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_mcp_lists_calls_waits_and_cancels(server, mode):
    notes = asyncio.Queue()

    async def note(progress, total, message):
        notes.put_nowait(message)

    async def told(phrase):
        while phrase not in await notes.get():
            pass

    async with mcp_client(server, "lim", mode) as client:
        assert (client.protocol_version == "2026-07-28") == (mode == "auto")
        assert [tool.name for tool in (await client.list_tools()).tools] == ["support"]
    async with mcp_client(server, "ada", mode) as client:
        arguments = {"message": "Pay", "session_id": mode}
        server.model.will(call("refund", {"euros": 30}), "Paid.")
        paying = asyncio.create_task(client.call_tool("support", arguments, progress_callback=note))
        await told("to approve refund")
        await decide(server)
        assert (await paying).structured_content == {"answer": "Paid.", "session_id": mode}

        server.model.will(Failure(401), call("contact_human", {"question": "Sure?"}))
        failed = await client.call_tool("support", arguments)
        assert failed.is_error and failed.meta["treadle/error"]["cause"] == "model_auth"

        asking = asyncio.create_task(client.call_tool("support", arguments, progress_callback=note))
        await told("Sure?")
        asking.cancel()
        await turn_comes_to(server, mode, "CANCELLED")
    async with mcp_client(server, "bob", mode) as client:
        await client.call_tool("support", arguments)
        assert server.model.requests[-1].texts == ["Pay"]


async def test_a2a_streams_lists_subscribes_and_cancels(server):
    from a2a import types
    from a2a.utils.errors import TaskNotFoundError

    async with a2a_client(server) as client:
        first, *middle, last = await send(client, "Hi")
        assert (
            "".join(p.text for each in middle for p in each.artifact_update.artifact.parts)
            == "Done."
        )
        assert last.status_update.status.state == types.TaskState.TASK_STATE_COMPLETED
        listed = await client.list_tasks(types.ListTasksRequest(context_id=first.task.context_id))
        assert [task.id for task in listed.tasks] == [first.task.id]
    async with a2a_client(server, "bob") as client:
        with pytest.raises(TaskNotFoundError):
            await client.get_task(types.GetTaskRequest(id=first.task.id))
    async with a2a_client(server) as client:
        server.model.will(call("contact_human", {"question": "Sure?"}))
        task_id = (await send(client, "Hi"))[0].task.id
        updates = client.subscribe(types.SubscribeToTaskRequest(id=task_id))
        assert (await anext(updates)).task.status.state == types.TaskState.TASK_STATE_INPUT_REQUIRED
        await client.cancel_task(types.CancelTaskRequest(id=task_id))
        *_, last = [each async for each in updates]
        assert last.status_update.status.state == types.TaskState.TASK_STATE_CANCELED


async def test_the_examples_of_the_manual_run(server):
    files, _ = examples(ROOT / "docs" / "adapters.md")
    env = server.env | {"URL": server.url, "TREADLE_TOKEN": server.tokens["ada"], "NO_PROXY": "*"}
    for name in ("ask_openai.py", "ask_mcp.py", "ask_a2a.py"):
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", files[name], env=env, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await process.communicate()
        assert process.returncode == 0 and output.startswith(b"Done."), name


async def test_an_a2a_task_waits_for_its_answer_across_a_crash(server):
    server.model.will(call("contact_human", {"question": "Which order?"}), "Order 7 is here.")
    async with a2a_client(server, streaming=False) as client:
        (asked,) = await send(client, "Where is it?")
    assert asked.task.status.message.parts[0].text == "Which order?"

    await server.restart(signal.SIGKILL)
    async with a2a_client(server, streaming=False) as client:
        (done,) = await send(client, "Seven", task_id=asked.task.id)
    assert done.task.artifacts[0].parts[0].text == "Order 7 is here."
