"""The soak's project, its model, and all that its users and its author do."""

import asyncio
import itertools
import random
import secrets
import sys
from collections.abc import Awaitable, Callable

import yaml

from bench.harness import dialogue, machine
from bench.harness.calls import stream_weave, weave
from bench.harness.contenders import agent_file
from treadle._proto.loom.v1 import agent_pb2, session_pb2, weave_pb2, workflow_pb2
from treadle._proto.treadle.v1.sessions_pb2 import SearchSessionsRequest
from treadle.testing import RecordedRequest, Reply, Server, call, eventually

CACHED_SESSIONS = 200
WINDOW = 4_000

_ANSWER = "The weaver throws the shuttle, and the cloth grows by one more thread."
_TURNS_A_SESSION, _TURNS_A_LONG_SESSION = 3, 100
_TOOLS = '''\
import asyncio

import treadle


@treadle.tool
def in_thread(text: str) -> str:
    """Say it back. Edition {edition}."""
    return text


@treadle.tool
async def on_loop(text: str) -> str:
    """Say it back."""
    return text


@treadle.tool
async def count_tasks(text: str) -> int:
    """Count the server's tasks."""
    return len(asyncio.all_tasks())
'''


def respond(request: RecordedRequest) -> Reply:
    """The model. It calls the tools that a question names, and repeats their results."""
    last = request.texts[-1]
    if request.messages[-1]["role"] == "tool":
        return Reply(last)
    if "Edition" not in request.system:  # a summary is wanted
        return Reply(_ANSWER)
    if last.endswith("Hold on."):
        return Reply(_ANSWER, hold=asyncio.Event())
    if names := last.partition("Call: ")[2].split():
        full = [tool for tool in request.tools if tool.endswith(tuple(names))]
        return Reply(calls=[call(name, {"text": _ANSWER}) for name in full])
    return Reply(_ANSWER)


class Mixture:
    def __init__(self, server: Server) -> None:
        self._server, self._chance = server, random.Random(0)
        self._editions = itertools.count()
        self._unfinished: dict[str, list[tuple[str, int]]] = {}  # by agent: session, turns taken
        self._finished: list[str] = []
        self.actions: dict[Callable[[], Awaitable[None]], int] = {  # with their shares
            self.unary: 25,
            self.streamed: 20,
            self.long_session: 10,
            self.python_tools: 10,
            self.mcp_tool: 5,
            self.keyed: 10,
            self.hang_up: 4,
            self.cancel: 4,
            self.workflow: 4,
            self.search: 4,
            self.delete: 4,
        }
        self.edits = [self.edit_prompts, self.edit_tools, self.break_and_mend, self.edit_workflow]

    def write_project(self) -> None:
        self._write_settings()
        self._write_workflow()
        self._server.write("tools/echo.py", _TOOLS.format(edition=next(self._editions)))
        for name in ("plain", "long", "handy", "remote"):
            self._server.write(f"agents/{name}.yaml", self._agent(name))

    async def count_tasks(self) -> int:
        return int(await weave(self._server.client, "Call: count_tasks", agent="handy"))

    async def unary(self) -> None:
        await self._converse("plain", self._question())

    async def streamed(self) -> None:
        await self._converse("plain", self._question(), stream_weave)

    async def long_session(self) -> None:
        await self._converse("long", dialogue.prose(self._chance, 150))

    async def python_tools(self) -> None:
        await self._converse("handy", "Call: in_thread on_loop")

    async def mcp_tool(self) -> None:
        await self._converse("remote", "Call: echo")

    async def keyed(self) -> None:
        text, key = self._question(), secrets.token_hex(8)
        first = await self._server.client.ask(text, agent="plain", key=key)
        again = await self._server.client.ask(text, agent="plain", key=key)
        _expect((again.id, again.text), (first.id, _ANSWER))

    async def hang_up(self) -> None:
        request = weave_pb2.WeaveRequest(query="Hold on.", agent_id="plain")
        stream = self._server.client.loom.StreamWeave(request)
        async for event in stream:
            if event.partial_content:
                break
        _expect(stream.cancel(), True)

    async def cancel(self) -> None:
        turn = await self._server.client.start("Hold on.", agent="plain")
        await asyncio.sleep(self._chance.uniform(0, 0.05))
        _expect((await self._server.client.cancel(turn.id)).state, "cancelled")

    async def workflow(self) -> None:
        request = workflow_pb2.ExecuteWorkflowRequest(workflow_ref="panel")
        result = (await self._server.client.loom.ExecuteWorkflow(request)).result
        _expect([each.output for each in result.agent_results], [_ANSWER] * 3)

    async def search(self) -> None:
        if self._finished:
            request = SearchSessionsRequest(query="shuttle", session_id=self._finished.pop())
            _expect(bool((await self._server.client.sessions.SearchSessions(request)).hits), True)

    async def delete(self) -> None:
        """Of any age, so some are in the server's cache and some are not."""
        if self._finished:
            session = self._finished.pop(self._chance.randrange(len(self._finished)))
            request = session_pb2.DeleteSessionRequest(session_id=session)
            _expect((await self._server.client.loom.DeleteSession(request)).success, True)

    async def edit_prompts(self) -> None:
        for name in ("plain", "long", "remote"):
            await self._save(name, f"agents/{name}.yaml", self._agent(name))

    async def edit_tools(self) -> None:
        await self._save("handy", "tools/echo.py", _TOOLS.format(edition=next(self._editions)))

    async def break_and_mend(self) -> None:
        await self._save("plain", "agents/plain.yaml", self._agent("plain") + "  sytem_prompt: x\n")
        await self._save("plain", "agents/plain.yaml", self._agent("plain"))

    async def edit_workflow(self) -> None:
        self._write_workflow()

    async def replace_mcp_child(self) -> None:
        before = self._mcp_children()
        self._write_settings()
        await eventually(lambda: (now := self._mcp_children()) and now.isdisjoint(before), 30)
        await self.mcp_tool()

    async def _converse(
        self, agent: str, text: str, ask: Callable[..., Awaitable[str]] = weave
    ) -> None:
        waiting = self._unfinished.setdefault(agent, [])
        session, turns = waiting.pop() if waiting else (secrets.token_hex(8), 0)
        _expect(await ask(self._server.client, text, session=session, agent=agent), _ANSWER)
        if turns + 1 < (_TURNS_A_LONG_SESSION if agent == "long" else _TURNS_A_SESSION):
            waiting.append((session, turns + 1))
        else:
            self._finished.append(session)

    async def _save(self, agent: str, path: str, text: str) -> None:
        async def state() -> tuple[str, str]:
            found = await self._server.client.loom.GetAgent(request)
            return found.metadata["revision"], found.error

        request = agent_pb2.GetAgentRequest(agent_id=agent)
        before = await state()
        self._server.write(path, text)
        async with asyncio.timeout(15):
            while await state() == before:
                await asyncio.sleep(0.2)

    def _mcp_children(self) -> set[int]:
        return {child.pid for child in machine.children(self._server.process.pid)}

    def _question(self) -> str:
        return dialogue.prose(self._chance, 30)

    def _agent(self, name: str) -> str:
        functions = ("in_thread", "on_loop", "count_tasks")
        more = {
            "long": {"llm": {"provider": "openai", "max_context_tokens": WINDOW}},
            "handy": {
                "tools": {"custom": [{"implementation": f"tools/echo.py:{f}"} for f in functions]}
            },
            "remote": {"tools": {"mcp": [{"server": "child"}]}},
        }
        return agent_file(name, f"Edition {next(self._editions)}.", **more.get(name, {}))

    def _write_settings(self) -> None:
        child = {
            "command": sys.executable,
            "args": [str(machine.CHECKOUT / "bench/harness/mcp_child.py")],
            "env": {"EDITION": str(next(self._editions))},
        }
        limits = {"cached_sessions": CACHED_SESSIONS}
        self._server.write(
            "treadle.yaml", yaml.safe_dump({"limits": limits, "mcp": {"servers": {"child": child}}})
        )

    def _write_workflow(self) -> None:
        prompt = f"Question {next(self._editions)}."
        spec = {"type": "fork-join", "prompt": prompt, "agent_ids": ["plain"] * 3}
        workflow = {"kind": "Workflow", "metadata": {"name": "panel"}, "spec": spec}
        self._server.write("workflows/panel.yaml", yaml.safe_dump(workflow))


def _expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise RuntimeError(f"got {got!r} in place of {wanted!r}")
