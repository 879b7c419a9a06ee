"""Coordinator workflows, and a caller of the messaging RPCs."""

import secrets

from support import caller, rows_of
from workflow_support import workflow_file

from treadle._proto.loom.v1 import messaging_pb2 as pb
from treadle.testing import call, eventually

GLOBAL, WORKFLOW = pb.SHARED_MEMORY_NAMESPACE_GLOBAL, pb.SHARED_MEMORY_NAMESPACE_WORKFLOW


def team(name, *roles, **spec):
    """Each role copies the agent of its name, and the first one leads."""
    agents = [{"name": role, "agent": role} for role in roles]
    spec = {"entrypoint": roles[0], "agents": agents, **spec}
    return {f"workflows/{name}.yaml": workflow_file(name, spec)}


def send(to, message, **more):
    return call("send_message", {"to_agent": to, "message": message, **more})


def count(server, rows):
    return rows_of(server, f"SELECT count(*) FROM {rows}")[0][0]


async def quiet(server):
    """Waits until no team has anything left to do."""
    query = (
        "SELECT 1 FROM letters WHERE body IS NOT NULL UNION SELECT 1 FROM turns t "
        "JOIN sessions s ON s.number = t.id >> 32 WHERE outcome IS NULL AND deleted_at IS NULL"
    )
    await eventually(lambda: not rows_of(server, query))


class User:
    def __init__(self, server):
        self.server, self.name = server, f"user-{secrets.token_hex(4)}"

    def __getattr__(self, rpc):
        def invoke(headers=(), **fields):
            request = getattr(pb, f"{rpc}Request")(**fields)
            stub = getattr(self.server.client.loom, rpc)
            return stub(request, metadata=[*caller(self.name), *headers])

        return invoke

    def publish(self, topic, text, sender="me", **fields):
        message = pb.BusMessage(from_agent=sender, payload={"value": text.encode()}, **fields)
        return self.Publish(topic=topic, message=message)

    async def subscribe(self, pattern, **fields):
        stream = self.Subscribe(agent_id="reader", topic_pattern=pattern, **fields)
        await stream.initial_metadata()
        return stream

    def put(self, key, text, namespace=GLOBAL, agent_id="me", **fields):
        return self.PutSharedMemory(
            namespace=namespace, key=key, value=text.encode(), agent_id=agent_id, **fields
        )

    async def get(self, key, namespace=GLOBAL, **fields):
        reply = await self.GetSharedMemory(namespace=namespace, key=key, **fields)
        return reply.value.value.decode() if reply.found else None
