"""A client that has none of our code, and learns the API through reflection or from proto/."""

import asyncio
import json
import os
import shutil
from functools import partial

import pytest
from access_support import team_server
from support import ROOT, one_agent

from treadle._proto.loom.v1 import session_pb2

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


class GrpcurlFailed(Exception):
    pass


@pytest.fixture
def program():
    found = shutil.which("grpcurl") or shutil.which("grpcurl", path=ROOT / ".tools" / "bin")
    if not found:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs grpcurl on PATH, or in .tools/bin, where .ci/run installs it")
    return found


async def run(program, server, *words, data=None, flags=()):
    body = () if data is None else ("-d", json.dumps(data))
    process = await asyncio.create_subprocess_exec(
        *(program, "-plaintext", "-max-time", "30", *flags, *body, server.address, *words),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    output, errors = await process.communicate()
    if process.returncode:
        raise GrpcurlFailed(errors.decode())
    return output.decode()


@pytest.fixture
async def grpcurl(program, serve):
    return partial(run, program, await serve(one_agent()))


def json_documents(output):
    return json.loads("[{}]".format(output.replace("\n}\n{", "\n},{")))


async def test_it_lists_services_and_methods(grpcurl):
    services = (await grpcurl("list")).split()
    methods = (await grpcurl("list", "loom.v1.LoomService")).split()

    assert {"loom.v1.LoomService", "treadle.v1.AgentService", "grpc.health.v1.Health"} <= {
        *services
    }
    assert {"loom.v1.LoomService.Weave", "loom.v1.LoomService.StreamWeave"} <= {*methods}


async def test_it_describes_every_service_and_a_message(grpcurl):
    services = await grpcurl("describe")

    for name in (await grpcurl("list")).split():
        assert f"{name} is a service" in services
    assert "returns ( stream .loom.v1.WeaveProgress )" in services
    assert "string query = 1;" in await grpcurl("describe", "loom.v1.WeaveRequest")


async def test_it_holds_a_conversation(grpcurl, model):
    model.will("Hello, Ada.", "Your name is Ada.")

    opening = {"query": "I am Ada.", "session_id": "ada"}
    follow_up = {"query": "Who am I?", "session_id": "ada"}
    first = json.loads(await grpcurl("loom.v1.LoomService/Weave", data=opening))
    events = json_documents(await grpcurl("loom.v1.LoomService/StreamWeave", data=follow_up))

    assert (first["text"], first["sessionId"]) == ("Hello, Ada.", "ada")
    assert len(events) > 1
    assert events[-1]["stage"] == "EXECUTION_STAGE_COMPLETED"
    assert events[-1]["partialContent"] == "Your name is Ada."
    assert model.requests[-1].texts == ["I am Ada.", "Hello, Ada.", "Who am I?"]


async def test_it_shows_why_a_call_was_refused(grpcurl):
    with pytest.raises(GrpcurlFailed, match=r"Code: InvalidArgument\s+Message: query is empty"):
        await grpcurl("loom.v1.LoomService/Weave", data={"query": ""})


@pytest.mark.parametrize("service", ["", "loom.v1.LoomService"])
async def test_it_checks_health(grpcurl, service):
    reply = await grpcurl("grpc.health.v1.Health/Check", data={"service": service})

    assert json.loads(reply) == {"status": "SERVING"}


@pytest.mark.parametrize(
    "source",
    [(), ("-import-path", str(ROOT / "proto"), "-proto", "loom/v1/loom.proto")],
    ids=["reflection", "protos"],
)
async def test_it_needs_a_token_once_there_are_keys(program, tmp_path, source):
    async with team_server(tmp_path, one_agent()) as server:

        def weave(*flags):
            request = {"query": "Hello.", "session_id": "mine"}
            method = "loom.v1.LoomService/Weave"
            return run(program, server, method, data=request, flags=(*source, *flags))

        with pytest.raises(GrpcurlFailed, match=r"Unauthenticated\s.*This server needs a token"):
            await weave()
        with pytest.raises(GrpcurlFailed, match=r"Unauthenticated\s.*none of this server's"):
            await weave("-H", f"authorization: Bearer {server.tokens['ada'][:-4]}")
        assert server.model.requests == []

        reply = json.loads(await weave("-H", f"authorization: Bearer {server.tokens['ada']}"))

        assert (reply["text"], reply["sessionId"]) == ("Done.", "mine")
        listed = await server.clients["ada"].loom.ListSessions(session_pb2.ListSessionsRequest())
        assert [session.id for session in listed.sessions] == ["mine"]
