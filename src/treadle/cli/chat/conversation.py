"""One chat: its agent, its session and its turns."""

import asyncio
import shlex
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

import grpc

from treadle._proto.loom.v1.agent_pb2 import AgentInfo, GetAgentRequest
from treadle._proto.loom.v1.session_pb2 import GetSessionRequest, Session
from treadle.cli.agents import all_agents, rejection_heading
from treadle.cli.chat.following import follow
from treadle.cli.json_output import say_json
from treadle.cli.output import CommandError, counted, note
from treadle.cli.remote import CallFailed, Remote, aimed_at
from treadle.client import CallError, Client, Turn
from treadle.connection.channel import LOST


class Conversation:
    """Each turn connects anew, so a chat outlives a restart of the server."""

    def __init__(
        self, remote: Remote, session: str, *, project: Path | None, timeout: int, streams: bool
    ) -> None:
        """`project` is the folder of the chat's own server, whose log nobody else sees."""
        self.agent, self.session = AgentInfo(), session
        self._remote, self._project = remote, project
        self._timeout, self._streams = timeout, streams and not remote.as_json
        self.images: Sequence[bytes] = ()  # for the next message
        self._record: dict[str, Any] = {}  # of the last turn, for --json
        self._announced_session = ""
        self._errors: dict[str, str] = {}

    def open(self, agent: str) -> None:
        self._remote.run_client(lambda client: self._open(client, agent))

    def ask(self, text: str) -> None:
        """Raises CallFailed if the turn fails."""
        self._record = {"session_id": self.session, "agent": self.agent.name, "text": ""}
        record = self._record
        try:
            self._remote.run_client(lambda client: self._take_turn(client, text))
        except CallFailed as failure:
            record["error"] = failure.error
            raise
        except KeyboardInterrupt:
            record["error"] = CallError("CANCELLED", "The turn was cancelled.", "cancelled", True)
            raise
        finally:
            if self._remote.as_json:
                say_json(record, indent=None)

    async def _open(self, client: Client, wanted: str) -> None:
        listed, resumed = await all_agents(client), await _find_session(client, self.session)
        if wanted:
            self.agent = await client.loom.GetAgent(GetAgentRequest(agent_id=wanted))
        else:
            self.agent = _usual_agent(listed, resumed)
        if self._project and (source := self.agent.metadata["source"]) not in ("", "rpc"):
            note(f"To change the agent, edit {self._project / source}. Saving makes it live.")
        if resumed:
            so_far = counted(resumed.conversation_count, "message")
            note(f"Resuming session {resumed.id} with {self.agent.name} ({so_far} so far).")
            self._announced_session = resumed.id
        self._tell_changes(listed)

    async def _take_turn(self, client: Client, text: str) -> None:
        if self._project:
            self._tell_changes(await all_agents(client))
        else:
            request = GetAgentRequest(agent_id=self.agent.name)
            self._tell_changes([await client.loom.GetAgent(request)])
        try:
            turn = await self._take_and_show(client, text)
        except asyncio.CancelledError as stop:
            if doubts := getattr(stop, "__notes__", None):  # Ctrl-C did not reach the server
                raise CallError("UNAVAILABLE", f"{doubts[0]} {self._how_to_find()}", LOST) from None
            raise
        except CallError as error:
            if error.key:
                error.message += f" {self._how_to_find()}"
            raise
        self._record |= vars(turn)
        if turn.error:
            raise turn.error

    def _how_to_find(self) -> str:
        """The turn that the chat has lost sight of."""
        words = ["--as", self._remote.user] if self._remote.user else []
        if name := self._record.get("id"):
            rest = shlex.join([*words, "--", name] if name.startswith("-") else [*words, name])
            how = f"`treadle turns watch {rest}` shows the turn"
            how += f", and `treadle turns cancel {rest}` ends it"
        else:
            how = f"`treadle turns list {shlex.join([*words, '--open'])}` shows any open turn"
        return aimed_at(self._remote.address, f"When the server is back, {how}.")

    async def _take_and_show(self, client: Client, text: str) -> Turn:
        async with client.taking(
            text,
            agent=self.agent.name,
            session=self.session,
            images=self.images,
            timeout_seconds=self._timeout,
        ) as turn:
            self.session, self.images = turn.session_id, ()
            self._record |= vars(turn)
            if self.session != self._announced_session:
                self._announced_session = self.session
                note(f"Session: {self.session}")
            return await self._show(client, turn)

    async def _show(self, client: Client, turn: Turn) -> Turn:
        results = self._record["tool_results"] = []
        answers = not self._remote.as_json
        return await follow(
            client, turn.id, streams=self._streams, answers=answers, on_tool=results.append
        )

    def _tell_changes(self, listed: Sequence[AgentInfo]) -> None:
        for agent in listed:
            is_ours = agent.name == self.agent.name
            is_news = agent.error and agent.error != self._errors.get(agent.name)
            if is_news and (is_ours or self._project):
                note(f"{rejection_heading(agent)}\n{indent(agent.error, '  ')}", fg="red")
            if is_ours:
                if (revision := agent.metadata["revision"]) != self.agent.metadata["revision"]:
                    note(f"{agent.name} was changed, and now runs revision {revision[:12]}.")
                self.agent = agent
        self._errors = {agent.name: agent.error for agent in listed}


async def _find_session(client: Client, session_id: str) -> Session | None:
    if not session_id:
        return None
    try:
        return await client.loom.GetSession(GetSessionRequest(session_id=session_id))
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise
        return None


def _usual_agent(listed: Sequence[AgentInfo], session: Session | None) -> AgentInfo:
    """As the server would choose, except that a session whose agent is gone can go on."""
    by_name = {agent.name: agent for agent in listed}
    if usual := by_name.get(session.agent_name if session else "") or by_name.get("default"):
        return usual
    working = [agent for agent in listed if agent.status in ("running", "stopped")] or listed
    if len(working) == 1:
        return working[0]
    if not working:
        raise CommandError("The server has no agents. `treadle init` makes some in its folder.")
    names = ", ".join(agent.name for agent in working)
    raise CommandError(f"Name an agent, as in `treadle chat AGENT`. The agents are: {names}.")
