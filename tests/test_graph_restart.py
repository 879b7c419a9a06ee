"""Graph memory on servers of their own."""

import asyncio
import signal

import pytest
from graph_support import minded, noting
from support import agent_file, refused

from treadle._proto.loom.v1 import graph_memory_pb2 as pb
from treadle._proto.treadle.v1 import access_pb2
from treadle.testing import Reply, eventually

pytestmark = pytest.mark.slow


async def test_what_a_crash_left_unread_is_extracted_once(tmp_path):
    async with minded(tmp_path) as mind:
        mind.extractor = lambda material: Reply(noting(material), hold=asyncio.Event())
        await mind.say("ann", "Note: The user lives in Oslo", "a")
        await mind.say("ann", "Note: The user works in Lund", "b", "patient")
        await eventually(lambda: mind.materials)
        mind.extractor = noting

        await mind.server.restart(signal.SIGKILL)

        await eventually(lambda: not mind.unread("ann"))
        await mind.server.restart(signal.SIGKILL)
        assert "Oslo" in await mind.tell("ann", "Where do I live?")
        assert await mind.facts("ann", "patient") == ["The user works in Lund"]
        assert len(mind.materials) == 4


async def test_the_servers_block_applies_from_when_an_agent_stops_refusing_it(tmp_path):
    refusing = agent_file(memory={"graph_memory": {"enabled": False}})
    files = {"treadle.yaml": "graph_memory: {}", "agents/support.yaml": refusing}
    async with minded(tmp_path, files) as mind:
        await mind.say("ann", "Note: The user lived in Oslo", "a")
        await mind.server.save("agents/support.yaml", agent_file())
        await mind.tell("ann", "Note: The user lives in Rome", "a")
        assert await mind.facts("ann") == ["The user lives in Rome"]


async def test_a_callers_key_cannot_name_another_owner(tmp_path):
    async with minded(tmp_path) as mind:
        client = mind.server.client
        made = await client.access.CreateKey(access_pb2.CreateKeyRequest(user="ann", role=1))
        token = (("authorization", f"Bearer {made.token}"), ("x-user-id", "bob"))
        with refused("PERMISSION_DENIED"):
            await client.graph.Remember(
                pb.RememberRequest(content="x", owner="bob"), metadata=token
            )
        with refused("PERMISSION_DENIED"):
            await client.graph.CreateEntity(
                pb.CreateEntityRequest(name="x", owner="bob"), metadata=token
            )
        own = await client.graph.Remember(pb.RememberRequest(content="x"), metadata=token[:1])
        assert own.memory.owner == "ann"
