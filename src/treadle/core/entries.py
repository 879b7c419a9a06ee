"""The journal: a session is an append-only list of these. Names and tags are a stored format."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from treadle.core.checks import Checks, Claim
from treadle.core.errors import Code
from treadle.core.model import Image, Stop, ToolCall, Usage

ModelRole = Literal["agent", "judge", "orchestrator", "classifier", "compressor"]


class Parent(Struct, frozen=True):
    """Who began a turn, if no caller did."""

    session: str
    turn: int  # that waits for it; 0 if none does
    step: str
    root: int  # the number of the outermost session, with which this one is deleted
    root_turn: int
    depth: int  # 1 for a turn that a caller's turn began
    tool_lists: tuple[tuple[str, ...], ...] = ()  # the `only_tools` of the turns above it


class RunTerms(Struct, frozen=True, omit_defaults=True):
    """Of a workflow's run that was asked for as such. Its variables are the question's context."""

    inline: str = ""  # the workflow's `spec` as YAML, unless it has a file
    keeps_sessions: bool = False  # steps go on in their sessions of this session's last run
    retry_of: int = 0  # an earlier turn, whose finished steps count


class Question(Struct, frozen=True, omit_defaults=True):
    """What a caller sent, verbatim."""

    text: str
    context: dict[str, str] | None = None
    occurred_at: float | None = None
    reset: bool = False
    max_rounds: int | None = None
    timeout_seconds: int | None = None
    images: tuple[Image, ...] = ()
    key: str = ""  # for idempotency: with one, the turn belongs to the server
    request: str = ""  # the hash of the request that used that key
    traceparent: str = ""  # the caller's, as W3C Trace Context spells it
    pattern: str = ""  # that the caller insists on
    parent: Parent | None = None
    run: RunTerms | None = None
    revision: str = ""  # in place of the live one
    only_tools: tuple[str, ...] | None = None  # of the agent's, by name or glob
    lent_tools: tuple[str, ...] = ()  # besides the agent's
    role: str = ""  # of the agent's `ephemeral_agents`, whose template takes the turn
    max_cost: float | None = None  # in dollars, as a budget for the turn

    @property
    def tool_lists(self) -> tuple[tuple[str, ...], ...]:
        """A tool has to be in each, so that handing work on gains no tool."""
        above = self.parent.tool_lists if self.parent else ()
        return above if self.only_tools in (None, *above) else (*above, self.only_tools or ())


class _Body(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class Queued(_Body, frozen=True, tag="queued"):
    """A turn waits behind another. The model does not see it yet."""

    agent_id: str
    question: Question
    guest_at: int = 0  # the replica where its caller is, if another is to run it


class Started(_Body, frozen=True, tag="started"):
    """A turn begins, on one revision. This is the user's message."""

    agent_id: str
    revision: str
    question: Question
    stub: str = ""  # shown in its place, if it is too large
    switches: dict[ModelRole, tuple[str, str]] = {}  # the session's, which the turn keeps


class Reply(_Body, frozen=True, tag="reply"):
    provider: str
    model: str
    frame: str  # the hash of what the model was sent besides the messages
    seen: int  # the messages were compiled from the entries up to this one
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "end"
    reasoning: str = ""
    opaque: dict[str, Any] | None = None
    usage: Usage = Usage()
    cost: float | None = None  # dollars; None if the price is unknown
    duration_ms: int = 0  # of the try that worked, which ended when this was stored
    first_text_ms: int | None = None  # None if no text was streamed


class ToolStarted(_Body, frozen=True, tag="tool_started"):
    call_id: str


class Judged(_Body, frozen=True, tag="judged"):
    """What policy said about a call. Absent where there is no policy."""

    call_id: str
    tool: str
    verdict: Literal["allow", "deny", "ask"]
    rule: str


AskKind = Literal["approval", "question", "unknown"]
Verdict = Literal["approved", "denied", "answered", "done", "failed", "retry", "expired", "closed"]


class Asked(_Body, frozen=True, tag="asked"):
    """The turn waits for a person: to approve, answer, say how a call ended, or be the model."""

    id: str
    about: AskKind
    call_id: str
    tool: str
    arguments: str  # as JSON: exactly what would run, or did
    question: str
    expires_at: float | None = None

    @property
    def is_for_caller(self) -> bool:
        """The agent's own question, which the turn's user may answer."""
        return self.about == "question" and self.tool == "contact_human"


class Decided(_Body, frozen=True, tag="decided"):
    id: str
    verdict: Verdict
    by: str = ""
    text: str = ""  # an answer, a reason, or the result of a call


# An invalid result broke the tool's contract, but the call did run.
Outcome = Literal["ok", "error", "invalid", "denied", "skipped", "cancelled", "unknown"]


class ToolResult(_Body, frozen=True, tag="tool_result"):
    call_id: str
    name: str
    outcome: Outcome
    text: str
    duration_ms: int = 0
    stub: str = ""  # shown in its place, if it is too large
    found: tuple[str, ...] = ()  # deferred tools, offered for as long as this is in view
    cost: float = 0.0
    retries: int = 0


class Notice(_Body, frozen=True, tag="notice"):
    """The server speaks: to the model, or to the user if a wrap-up gives no answer."""

    purpose: Literal[
        "wrap_up",
        "nudge",
        "no_answer",
        "required",
        "reminder",
        "escalation",
        "withdrawn",
        "undone",
        "format",
        "unknown_ids",
    ]
    text: str
    tool: str = ""  # that it is about


Topic = Literal["skill", "pattern", "profile", "memory", "tasks"]


class Briefing(Struct, frozen=True, omit_defaults=True):
    about: Topic
    text: str  # as it is shown; empty if a tool's result shows it
    name: str = ""  # of the skill that is active from here on, or of the pattern
    ids: tuple[str, ...] = ()  # of what it tells, which need not be told again while it is in view


class Briefed(_Body, frozen=True, tag="briefed"):
    """The server tells the model what its agent knows. No part of the history, or of a summary."""

    briefings: tuple[Briefing, ...]
    dropped: tuple[str, ...] = ()  # skills that are active no longer

    @property
    def text(self) -> str:
        return "\n\n".join(each.text for each in self.briefings if each.text)

    def names(self, about: Topic) -> list[str]:
        return [each.name for each in self.briefings if each.about == about and each.name]

    @property
    def note(self) -> str:
        """For watchers: what it is about, and none of its text."""
        topics = [each.about for each in self.briefings]
        memories = sum(len(each.ids) or 1 for each in self.briefings if each.about == "memory")
        parts = [f"Skill {name} is active" for name in self.names("skill")]
        parts += [f"Skill {name} is no longer active" for name in self.dropped]
        parts += ["Notes on skills"] * ("skill" in topics and not parts)
        parts += [f"Pattern {name}" for name in self.names("pattern")]
        parts += ["Notes on patterns"] * ("pattern" in topics and not self.names("pattern"))
        parts += ["The user's profile"] * ("profile" in topics)
        parts += [f"{memories} {'memory' if memories == 1 else 'memories'}"] * bool(memories)
        parts += ["The task board"] * ("tasks" in topics)
        return "; ".join(parts)


class Answered(_Body, frozen=True, tag="answered"):
    """The reply before this is the answer. The turn completes once that has been checked."""

    claims: tuple[Claim, ...] = ()


class Checked(_Body, frozen=True, tag="checked"):
    """What the checks of the answer found. The model never sees it."""

    checks: Checks


class Evicted(_Body, frozen=True, tag="evicted"):
    """From here on, the model sees these texts in place of those messages."""

    stubs: dict[int, str]


class Folded(_Body, frozen=True, tag="folded"):
    """The messages `first` to `last` leave the view, and one summary stands for them all."""

    version: int  # made from the summary of the version before
    first: int
    last: int
    summary: str  # by a model
    extract: str = ""  # of the messages that no model has summarised
    kept: tuple[int, ...] = ()  # stay in view: the question of a turn that was running
    pins: dict[int, str] = {}  # repeated, so that restoring need not read further back
    skills: dict[str, str] = {}  # the active ones, likewise


class Pinned(_Body, frozen=True, tag="pinned"):
    """All the messages that stay in view whatever is folded, as they are shown."""

    pins: dict[int, str]


Purpose = Literal[
    "reply",
    "summary",
    "image",
    "comparison",
    "judging",
    "selection",
    "extraction",
    "planning",
    "merging",
    "ranking",
]


class SideCall(_Body, frozen=True, tag="side_call"):
    """A model call that is no part of the conversation, recorded for its cost."""

    purpose: Purpose
    provider: str
    model: str
    usage: Usage
    cost: float | None
    duration_ms: int = 0


class FailedCall(_Body, frozen=True, tag="failed_call"):
    """One try of a model call that gave no reply. Its usage is our estimate of what is billed."""

    purpose: Purpose
    provider: str
    model: str
    cause: str  # "model_" and a Fault, or "cancelled"
    error: str  # in our words, so it quotes no conversation
    usage: Usage = Usage()
    cost: float | None = None
    duration_ms: int = 0


class Switched(_Body, frozen=True, tag="switched"):
    """From the next turn on, this model has that role of one agent in this session."""

    agent_id: str
    role: ModelRole
    provider: str  # or an entry of the pool; empty for the agent's own again
    model: str


class RunBegun(_Body, frozen=True, tag="run_begun"):
    """The turn is the run of a workflow."""

    workflow: str
    type: str
    cast: dict[str, tuple[str, str]]  # by the name in the workflow, an agent's id and revision


class Stepping(_Body, frozen=True, tag="stepping"):
    """The turn hands a step to another agent, which takes a turn in a session of its own."""

    step: str
    agent: str
    session: str
    call_id: str = ""  # if a tool does it


class Stepped(_Body, frozen=True, tag="stepped"):
    """That turn has ended. What it and the turns under it spent counts for this one too."""

    step: str
    agent: str
    turn_id: str = ""  # empty if it was refused
    asked: str = ""  # the hash of its prompt
    text: str = ""
    error: "Ended | None" = None
    is_capped: bool = False  # it answered only because it had reached a limit
    lent_calls: dict[str, str] = {}  # by a lent tool, the arguments of its last call
    provider: str = ""
    model: str = ""
    usage: Usage = Usage()
    cost: float = 0.0
    unpriced: tuple[str, ...] = ()
    model_calls: int = 0
    tool_calls: int = 0
    duration_ms: int = 0


class Spawned(_Body, frozen=True, tag="spawned"):
    """From here on, the session's turns can go on talking to this agent."""

    id: str
    name: str  # of a delegate or a role
    by: str  # the idempotency key of the call


class Despawned(_Body, frozen=True, tag="despawned"):
    id: str
    reason: str = ""


class Noted(_Body, frozen=True, tag="noted"):
    """Whatever else a run must find the same when it is run again from the top."""

    step: str
    value: Any


class Concluded(_Body, frozen=True, tag="concluded"):
    """The answer of a run."""

    text: str
    result: dict[str, Any] = {}  # with the keys of Loom's WorkflowResult


class Reset(_Body, frozen=True, tag="reset"):
    """Nothing before this is in view."""


class Ended(_Body, frozen=True, tag="ended"):
    outcome: Literal["completed", "failed", "cancelled", "interrupted"]
    code: Code | None = None
    error: str = ""
    cause: str = ""  # finer than the code


class Failing(_Body, frozen=True, tag="failing"):
    """The turn will end so, once its completed steps are compensated."""

    ending: Ended


class Compensation(_Body, frozen=True, tag="compensation"):
    """Of one step: written without an outcome before it runs, and with one after."""

    step: int  # the seq of that step's result
    tool: str
    outcome: Outcome | None = None
    text: str = ""


class Stopping(_Body, frozen=True, tag="stopping"):
    """Asks the replica that runs the turn to end it so."""

    ending: Ended


class Suspended(_Body, frozen=True, tag="suspended"):
    """The server stopped in good order, and left the turn to its next start."""


class Resumed(_Body, frozen=True, tag="resumed"):
    """A new process takes the turn up."""

    after_crash: bool = False  # in which it was at work, and which it may have caused


Body: TypeAlias = (
    Queued
    | Started
    | Reply
    | ToolStarted
    | ToolResult
    | Notice
    | Briefed
    | Answered
    | Checked
    | Ended
    | Evicted
    | Folded
    | Pinned
    | Reset
    | RunBegun
    | Stepping
    | Stepped
    | Spawned
    | Despawned
    | Noted
    | Concluded
    | SideCall
    | FailedCall
    | Switched
    | Judged
    | Asked
    | Decided
    | Failing
    | Compensation
    | Stopping
    | Suspended
    | Resumed
)
ModelCall: TypeAlias = Reply | SideCall | FailedCall
RETRIEVAL_TOOLS = ("query_tool_result", "recall")
MESSAGE_TYPES = (Started, Reply, ToolResult, Notice, Concluded)


class Entry(Struct, frozen=True):
    seq: int  # from 1 in each session
    turn: int  # the seq of the turn's first entry; 0 outside a turn
    at: float
    body: Body


def cost_of(body: Body) -> float:
    return (body.cost or 0.0) if isinstance(body, ModelCall | ToolResult | Stepped) else 0.0
