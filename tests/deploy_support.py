"""Agents with checks and canaries, and a model that answers as its prompt says."""

import asyncio
import secrets
from contextlib import asynccontextmanager

from support import agent_file

from treadle._proto.loom.v1 import agent_pb2
from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.testing import Failure, ScriptedModel, Server, call, eventually

SHOP = '''
import os
import pathlib
import treadle

def ran(name):
    with pathlib.Path(os.environ["RAN_FILE"]).open("a") as file:
        file.write(name + "\\n")

@treadle.tool(read_only=True)
def lookup(order: int) -> str:
    """Find an order."""
    return f"real order {order}"

@treadle.tool
def refund(order: int) -> str:
    """Pay an order back."""
    ran(f"refund {order}")
    return "really refunded"

@treadle.tool(read_only=True, requires_approval=True)
def audit() -> str:
    """Read the books."""
    ran("audit")
    return "the books"
'''
TOOLS = {
    "custom": [{"implementation": f"tools/shop.py:{n}"} for n in ("lookup", "refund", "audit")]
}
PRICED = {"price": {"input": 1000, "output": 1000}}


def case(name="greets", text="check", **more):
    return {"name": name, "input": text, "expect": {"contains": "good"}} | more


def saying(name, words, *checks, **spec):
    return agent_file(
        name, words, rom="none", **({"checks": list(checks)} if checks else {}), **spec
    )


class Parrot:
    """Answers with its prompt. "call TOOL N" makes it call, and then repeat the result."""

    def __init__(self):
        self.holds, self.failing = {}, {}

    def hold(self, prompt):
        """Checks of that prompt wait until the event is set."""
        return self.holds.setdefault(prompt, asyncio.Event())

    async def __call__(self, request):
        prompt, last = request.system.strip(), request.texts[-1]
        if "The rubric:" in prompt:
            if "Garble" in prompt:
                return "Well, it depends."
            verdict = "pass" if prompt.split("The rubric:")[1].split()[0] in last else "fail"
            return f'{{"verdict": "{verdict}", "reason": "As I read it."}}'
        if last == "check" and prompt in self.holds:
            await self.holds[prompt].wait()
        if request.body["model"] == "dead":
            return Failure(503)
        if prompt in self.failing:
            return Failure(self.failing[prompt])
        if request.messages[-1]["role"] == "tool":
            return f"{prompt}: {last}"
        if last.startswith("call ") and "no tools" not in prompt:
            _, tool, *order = last.split()
            return call(tool, {"order": int(order[0])} if order else {})
        return prompt


@asynccontextmanager
async def deploying(folder, files=(), **options):
    async with ScriptedModel() as model:
        (folder / "project").mkdir()
        server = Server(folder / "project", model, scratch=folder, **options)
        server.env["RAN_FILE"] = str(server.root / "ran.txt")
        server.model, server.parrot = model, Parrot()
        model.otherwise = server.parrot
        for path, content in {"tools/shop.py": SHOP, **dict(files)}.items():
            server.write(path, content)
        async with server:
            yield server


def new_name():
    return f"a{secrets.token_hex(4)}"


async def state(server, name):
    request = pb.GetDeploymentRequest(agent=name)
    return (await server.client.deployments.GetDeployment(request)).deployment


async def reaching(server, name, is_there, seconds=15):
    async def reached():
        return is_there(found := await state(server, name)) and found

    return await eventually(reached, seconds)


async def saved(server, name, *file, **spec):
    """Saves it, and waits until the server has taken it in."""

    async def on_disk():
        listed = await server.client.loom.ListAgents(agent_pb2.ListAgentsRequest())
        known = name in {each.name for each in listed.agents}
        return (
            (found := await state(server, name)) and (found.disk, *found.errors) if known else None
        )

    before = await on_disk()
    server.write(f"agents/{name}.yaml", saying(name, *file, **spec))

    async def has_changed():
        return await on_disk() not in (before, ("",))

    await eventually(has_changed)
    return await state(server, name)


async def settled(server, name, *file, **spec):
    await saved(server, name, *file, **spec)
    return await reaching(server, name, lambda found: found.stage != "checking")


async def events(server, name):
    reply = await server.client.deployments.ListRevisions(pb.ListRevisionsRequest(agent=name))
    return [each.event for each in reversed(reply.events)]


async def answer(server, name, text="hello", session=""):
    return (await server.client.ask(text, agent=name, session=session)).text


def ran(server):
    file = server.root / "ran.txt"
    return file.read_text().splitlines() if file.exists() else []


def sent(name, text, **others):
    files = {f"agents/{name}.yaml": text, **others}
    return [pb.AgentFile(path=path, content=each.encode()) for path, each in files.items()]
