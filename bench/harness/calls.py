"""Turns as Loom's clients take them: one call, without a key."""

from treadle._proto.loom.v1 import weave_pb2
from treadle.client import Client


async def weave(client: Client, text: str, *, session: str = "", agent: str = "") -> str:
    request = weave_pb2.WeaveRequest(query=text, session_id=session, agent_id=agent)
    return (await client.loom.Weave(request)).text


async def stream_weave(client: Client, text: str, *, session: str = "", agent: str = "") -> str:
    request, answer = weave_pb2.WeaveRequest(query=text, session_id=session, agent_id=agent), ""
    async for event in client.loom.StreamWeave(request):
        answer = event.partial_content or answer
    return answer
