"""Turns as Loom's clients take them: one Weave call, without a key."""

from treadle._proto.loom.v1 import weave_pb2
from treadle.testing import Server


async def weave(server: Server, text: str, *, session: str = "", agent: str = "") -> str:
    request = weave_pb2.WeaveRequest(query=text, session_id=session, agent_id=agent)
    return (await server.client.loom.Weave(request)).text


async def stream_weave(server: Server, text: str, *, session: str = "", agent: str = "") -> str:
    request = weave_pb2.WeaveRequest(query=text, session_id=session, agent_id=agent)
    events = [event async for event in server.client.loom.StreamWeave(request)]
    return events[-1].partial_content
