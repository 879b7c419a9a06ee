"""An authenticated server with agents for the OpenAI, MCP and A2A tests."""

from contextlib import asynccontextmanager

from access_support import make_key, team_server
from support import agent_file

from treadle._proto.treadle.v1 import approvals_pb2, turns_pb2
from treadle.testing import eventually

SHOP = '''
import pathlib
import treadle

@treadle.tool
def refund(euros: int) -> str:
    """Pay back."""
    with pathlib.Path(__file__).parents[2].joinpath("refunds").open("a") as file:
        file.write(f"{euros}\\n")
    return "Refunded."
'''
TOOLS = {
    "builtin": ["contact_human"],
    "custom": [{"implementation": "tools/shop.py:refund"}],
    "hooks": [
        {
            "kind": "ask",
            "scope": "refund",
            "matcher": {"param_path": "euros", "op": "above", "value": 20},
        }
    ],
}
FILES = {
    "treadle.yaml": "server: {heartbeat_seconds: 0.1}",
    "tools/shop.py": SHOP,
    "agents/support.yaml": agent_file(tools=TOOLS),
    "agents/sales.yaml": agent_file("sales/EU é"),
    "agents/small.yaml": agent_file("small", llm={"max_context_tokens": 4000, "max_tokens": 200}),
    "agents/forms.yaml": agent_file("forms", llm={"output_schema": {"type": "object"}}),
}


@asynccontextmanager
async def adapter_server(folder):
    """Lim's key allows only the agent `support`."""
    async with team_server(folder, FILES, http=True) as server:
        server.tokens["lim"] = (await make_key(server, "lim", agents=["support"])).token
        yield server


def auth(server, user="ada"):
    return {"authorization": f"Bearer {server.tokens[user]}"}


def refunds(server):
    path = server.root.parent / "refunds"
    return path.read_text().split() if path.exists() else []


async def decide(server, verdict="VERDICT_APPROVED"):
    approvals = server.clients["pat"].approvals

    async def waiting():
        request = approvals_pb2.ListApprovalsRequest(all_users=True)
        return (await approvals.ListApprovals(request)).approvals

    (approval,) = await eventually(waiting)
    request = approvals_pb2.DecideApprovalRequest(id=approval.id, verdict=verdict, all_users=True)
    await approvals.DecideApproval(request)


async def turn_comes_to(server, session, state):
    async def has_come():
        request = turns_pb2.ListTurnsRequest(session_id=session)
        turns = (await server.clients["ada"].turns.ListTurns(request)).turns
        return turns[0].state == turns_pb2.TurnState.Value(f"TURN_STATE_{state}")

    await eventually(has_come)
