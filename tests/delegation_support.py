"""Agents that hand work on, and how to read what came of it."""

from workflow_support import members

from treadle.testing import Reply, call

SHOP = '''
import pathlib

import treadle


@treadle.tool
def lookup() -> str:
    """Find an order."""
    return "shipped"


@treadle.tool(requires_approval=True)
def refund() -> str:
    """Pay back."""
    with pathlib.Path(__file__).with_name("refunds.txt").open("a") as file:
        file.write("paid\\n")
    return "paid"
'''
TOOLS = {"custom": [{"implementation": f"tools/shop.py:{name}"} for name in ("lookup", "refund")]}
PRICED = {"price": {"input": 1_000, "output": 1_000}}  # a dollar for 1,000 tokens


def role(name, *, trigger=None, template=(), **limits):
    keys = {"system_prompt": name, "rom": "none", "llm": PRICED, **dict(template)}
    return {"role": name, "template": keys, **({"trigger": trigger} if trigger else {}), **limits}


def agent(name, **spec):
    return members(name, **{"llm": PRICED, **spec})


def task(to, prompt="Do it."):
    return call("task", {"agent": to, "prompt": prompt})


def manage(command, **arguments):
    return call("manage_ephemeral_agents", {"command": command, **arguments})


def costing(dollars, *calls, text="Done."):
    usage = {"prompt_tokens": round(dollars * 1_000), "completion_tokens": 0}
    return Reply("" if calls else text, calls, usage=usage)


def results(request):
    """As an answer: the results of the last reply's calls, a line each."""
    count = next(n for n, each in enumerate(reversed(request.messages)) if each["role"] != "tool")
    return "\n".join(request.texts[-count:])


async def outcome(server, name, *calls, session=None):
    """What the agent is told when it makes these calls in one reply."""
    server.cast.will(name, Reply(calls=calls), results)
    return (await server.client.ask("Go.", agent=name, session=session)).text
