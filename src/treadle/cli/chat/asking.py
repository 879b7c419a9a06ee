"""Putting a turn's questions to the person at the terminal, one at a time."""

import asyncio
import os
import re
import sys
import termios
from collections.abc import Callable

import grpc

from treadle import events
from treadle._proto.treadle.v1.access_pb2 import GetCallerRequest
from treadle._proto.treadle.v1.options_pb2 import ROLE_CALLER
from treadle.cli.approvals import commands_for, wording
from treadle.cli.chat.turn_view import is_told
from treadle.cli.output import note
from treadle.client import Approval, CallError, Client
from treadle.client.values import Decision
from treadle.core.tasks import cancel_and_wait
from treadle.core.tool_names import GATE_TOOL

_CHOICES: dict[str, dict[str, Decision]] = {
    "call": {"yes": "approved", "no": "denied"},
    "outcome": {"done": "done", "failed": "failed", "retry": "retry"},
}
_WORD_AND_REST = re.compile(r"([^\s:,]*)[:,]?\s*(.*)", re.DOTALL)


class Asker:
    """A question that is decided elsewhere, or expires, is taken back."""

    def __init__(self, client: Client) -> None:
        self._client, self._terminal = client, asyncio.Lock()
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._shown: Approval | None = None  # while its prompt waits for the user

    async def follow(self, event: events.Event, show: Callable[[events.Event], None]) -> None:
        """A line that comes between a question and its answer is followed by the question anew."""
        shown = self._shown if is_told(event) else None
        if shown:
            note()
        show(event)
        if shown and isinstance(event, events.Decided) and event.approval.id == shown.id:
            self._shown = None
        elif shown:
            _put(shown)
        match event:
            case events.Asked(approval):
                self._asking[approval.id] = asyncio.create_task(self._ask(approval))
            case events.Decided(approval) if approval.id in self._asking:
                await cancel_and_wait([self._asking.pop(approval.id)])

    async def aclose(self) -> None:
        await cancel_and_wait(self._asking.values())

    async def _ask(self, approval: Approval) -> None:
        async with self._terminal:
            try:
                if not await self._may_decide(approval):
                    note(f"{wording(approval)}\nWaiting for an approver ({approval.id}).")
                    return
                await self._client.decide(approval.id, *await self._decision(approval))
            except EOFError:
                note(f"\nThe turn waits for: {commands_for(approval, self._client.server)}")
                return
            except CallError as error:
                note(error.message, fg="red")
                return
            await asyncio.Event().wait()  # the next question comes after the news of this one

    async def _may_decide(self, approval: Approval) -> bool:
        if approval.kind == "question" and approval.tool == "contact_human":
            return True
        try:
            return (await self._client.access.GetCaller(GetCallerRequest())).role != ROLE_CALLER
        except grpc.aio.AioRpcError:
            return True  # the decision itself will tell

    async def _decision(self, approval: Approval) -> tuple[Decision, str]:
        """Raises EOFError."""
        self._shown = approval
        try:
            while True:
                termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed ahead answers nothing
                _put(approval)
                if decision := _understood(await _read(), _CHOICES.get(approval.kind)):
                    return decision
        except asyncio.CancelledError:
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
            if self._shown:
                note()
            raise
        finally:
            self._shown = None


def _put(approval: Approval) -> None:
    choices = _CHOICES.get(approval.kind)
    note(wording(approval), fg="yellow", bold=True)
    free = "yes, no, or what to change: " if approval.tool == GATE_TOOL else "Your answer: "
    note(f"{', '.join(choices)}? " if choices else free, end="", bold=True)


def _understood(line: str, choices: dict[str, Decision] | None) -> tuple[Decision, str] | None:
    if not choices:
        return ("answered", line) if line else None
    _, word, rest, _ = _WORD_AND_REST.split(line, maxsplit=1)
    for choice, verdict in choices.items():
        if word.lower() in (choice, choice[0]):
            return verdict, rest
    return None


async def _read() -> str:
    """Raises EOFError."""
    loop, terminal, ready = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    loop.add_reader(terminal, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(terminal)
    if not (typed := os.read(terminal, 65_536)):
        raise EOFError
    return typed.decode(errors="replace").strip()
