"""Small builders that many tests share."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import pytest
import sqlcipher3
import yaml

from treadle._proto.loom.v1 import session_pb2, weave_pb2
from treadle._proto.treadle.v1 import sessions_pb2

ROOT = Path(__file__).parents[1]
POSTGRES_URL = "TEST_POSTGRES_URL"  # the variable, which `pytest --postgres` sets


def agent_file(name="support", prompt="Be brief.", **spec):
    document = {
        "apiVersion": "loom/v1",
        "kind": "Agent",
        "metadata": {"name": name},
        "spec": {"system_prompt": prompt, **spec},
    }
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def one_agent(**spec):
    return {"agents/support.yaml": agent_file(**spec)}


def with_tools(source, *names, **spec):
    custom = [{"implementation": f"tools/shop.py:{name}"} for name in names]
    return {"tools/shop.py": source, **one_agent(tools={"custom": custom}, **spec)}


def outside_folder(*parts):
    """Real files of other projects, which are kept beside the checkout and not in it."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"needs ../shared/{'/'.join(parts)}, which is not part of the project")
    return path


@contextmanager
def refused(code, *phrases):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    for phrase in phrases:
        assert phrase in caught.value.details()


def caller(user="", key=""):
    return [pair for pair in (("x-user-id", user), ("idempotency-key", key)) if pair[1]]


def weave(server, query, *, user="", key="", **fields):
    request = weave_pb2.WeaveRequest(query=query, **fields)
    return server.client.loom.Weave(request, metadata=caller(user, key))


async def ask(server, query, *, agent="", session=""):
    return await weave(server, query, agent_id=agent, session_id=session)


def stream(server, query, *, user="", key="", **fields):
    request = weave_pb2.WeaveRequest(query=query, **fields)
    return server.client.loom.StreamWeave(request, metadata=caller(user, key))


async def history(server, session, **fields):
    request = session_pb2.GetConversationHistoryRequest(session_id=session, **fields)
    reply = await server.client.loom.GetConversationHistory(request)
    return [(message.role, message.content) for message in reply.messages]


async def journal(server, session):
    pieces = server.client.sessions.ExportSession(
        sessions_pb2.ExportSessionRequest(session_id=session)
    )
    return list(map(json.loads, b"".join([piece.data async for piece in pieces]).splitlines()))


def rows_of(server, statement):
    if "TREADLE_DATABASE" in server.env:
        from replica_support import query

        return query(server, statement)
    with open_store(server) as db:
        return db.execute(statement).fetchall()


def open_store(server):
    if "TREADLE_DATABASE" in server.env:
        pytest.skip("opens the SQLite file")
    database = sqlcipher3.connect(server.data / "treadle.db", isolation_level=None)
    database.execute(f"PRAGMA key = \"x'{server.env['TREADLE_DB_KEY']}'\"")
    return closing(database)
