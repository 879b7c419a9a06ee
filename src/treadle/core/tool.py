"""What the turn loop needs of a tool."""

import json
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, runtime_checkable

import msgspec

from treadle.core.entries import RETRIEVAL_TOOLS, Briefed
from treadle.core.model import Image, ToolCall, ToolSchema

# A check or a replay runs these again, as what they do to the session counts.
OF_THE_SESSION = (*RETRIEVAL_TOOLS, "manage_skills", "tool_search", "final_answer", "present_plan")
_OBJECT = msgspec.json.Decoder(dict[str, Any] | None)


class ToolError(Exception):
    """Raise this in a tool to give the model exactly this message."""


class ToolFault(ToolError):
    """The service behind a tool failed, through no fault of the call. Nothing took effect."""


class OutcomeUnknown(ToolFault):
    """The call was under way when it failed, and may have taken effect."""


@dataclass(frozen=True)
class Contract:
    """What a tool promises, and how it must be run."""

    read_only: bool = False
    idempotent: bool = False
    requires_approval: bool = False
    sequential: bool = False
    lazy: bool = False  # its schema is shown only once tool_search has found it
    hidden: bool = False  # from the model: it only compensates
    retries: int | None = None  # None for the server's
    timeout: float | None = None  # in seconds; None for the server's
    cost: float = 0.0  # in dollars, for each try
    max_cost: float | None = None  # in dollars, in one turn
    output_schema: dict[str, Any] | None = None
    compensate: "str | Tool | None" = None
    on_unknown: Literal["report", "ask"] = "report"

    @property
    def is_repeatable(self) -> bool:
        return self.read_only or self.idempotent


@dataclass(frozen=True)
class ToolContext:
    """Who is calling. It comes from the server, and the model cannot set it."""

    user: str
    session_id: str
    call_id: str
    agent: str
    idempotency_key: str = ""  # of this call alone, and the same each time that it is tried
    _charge: Callable[[float], None] = field(default=lambda _: None, repr=False, compare=False)
    _look: Callable[[Image, str], Awaitable[str]] | None = field(
        default=None, repr=False, compare=False
    )

    def charge(self, dollars: float) -> None:
        """Count what the call is about to spend. Raises ToolError if that is past `max_cost`."""
        self._charge(dollars)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> NoReturn:
        # Inside a list or a class, it would become something that the model fills in.
        raise TypeError("a ToolContext must be an argument of its own")


class Output(NamedTuple):
    text: str
    found: tuple[str, ...] = ()  # deferred tools, offered for as long as this is in view
    briefed: Briefed | None = None  # committed with the result


class Action(NamedTuple):
    """A call whose arguments were checked. Policy judges `arguments`, and they are what runs."""

    arguments: dict[str, Any]  # JSON values, with the defaults filled in
    run: Callable[[ToolContext], Awaitable[str | Output]]  # any exception goes to the model
    secrets: Collection[str] = ()  # the arguments that an approver is not shown


@runtime_checkable
class Tool(Protocol):
    @property
    def schema(self) -> ToolSchema: ...

    @property
    def contract(self) -> Contract: ...

    @property
    def aliases(self) -> Sequence[str]:
        """Other names by which rules and contracts may refer to it, such as server:tool."""

    def prepare(self, arguments: dict[str, Any]) -> Action:
        """Has no effect and does not block. Raises ToolError."""


class ToolSource(Protocol):
    """Tools that can change while their agent lives. Used on the event loop."""

    def tools(self) -> Sequence[Tool]:
        """As they are now. Quick, and the same Tool objects for as long as they are unchanged."""

    def problems(self) -> Sequence[str]:
        """Why tools are missing now. Shown in the agent's status, so with no secret."""

    async def ready(self) -> None:
        """Before each turn. May wait, briefly, for a first connection.

        Raises TreadleError only if the agent must not run without these tools.
        """


def parse_arguments(text: str) -> dict[str, Any]:
    """Blank text and null mean no arguments."""
    try:
        return (_OBJECT.decode(text) or {}) if text.strip() else {}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ToolError(
            f"invalid_arguments: the arguments must be one JSON object ({error}). "
            "The tool did not run."
        ) from None


def identity_of(call: ToolCall) -> tuple[str, str]:
    """The same for calls that differ only in spacing or in the order of their keys."""
    try:
        return call.name, json.dumps(parse_arguments(call.arguments), sort_keys=True)
    except (ToolError, RecursionError):
        return call.name, call.arguments
