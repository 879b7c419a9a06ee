"""How far one turn has come, read from its entries."""

from dataclasses import dataclass, field

from treadle.core.checks import Checks
from treadle.core.entries import (
    Answered,
    Body,
    Briefed,
    Checked,
    Concluded,
    Ended,
    Entry,
    Failing,
    ModelCall,
    Notice,
    Question,
    Queued,
    Reply,
    Resumed,
    SideCall,
    Started,
    Stepped,
    Stopping,
    Suspended,
    cost_of,
)
from treadle.core.ledger import Ledger
from treadle.core.model import Usage
from treadle.core.steps import Steps


@dataclass(slots=True)
class Progress:
    turn: int
    agent_id: str = ""
    question: Question | None = None
    started: Started | None = None
    question_seq: int = 0
    last_reply: Reply | None = None
    tools: Ledger = field(default_factory=Ledger)
    steps: Steps = field(default_factory=Steps)
    notices: list[Notice] = field(default_factory=list)
    briefed: list[Briefed] = field(default_factory=list)
    model_calls: int = 0
    side_calls: int = 0
    cut_replies: int = 0  # in a row, that held calls
    crashes: int = 0
    is_suspended: bool = False
    guest_at: int = 0
    stopping: Ended | None = None
    usage: Usage = field(default_factory=Usage)
    cost: float = 0.0
    unpriced: set[str] = field(default_factory=set)  # models whose cost is not in that
    answer: str = ""
    answered: Answered | None = None  # while the answer waits for its checks
    checks: Checks | None = None
    failing: Ended | None = None
    ended: Ended | None = None
    began_at: float = 0.0
    updated_at: float = 0.0

    def apply(self, entry: Entry) -> None:
        body = entry.body
        self.cost += cost_of(body)
        self.began_at, self.updated_at = self.began_at or entry.at, entry.at
        self.tools.apply(entry)
        if isinstance(body, ModelCall):
            self.usage += body.usage
            if body.cost is None:
                self.unpriced.add(f"{body.provider}/{body.model}")
        match body:
            case Started():
                self.agent_id, self.question = body.agent_id, body.question
                self.started, self.question_seq, self.is_suspended = body, entry.seq, False
            case Reply():
                self.last_reply, self.answer = body, body.text
                self.model_calls += 1
                self.cut_replies = self.cut_replies + 1 if body.calls and body.stop != "end" else 0
            case Ended():
                self.ended = body
            case Queued():
                self.agent_id, self.question = body.agent_id, body.question
                self.guest_at = body.guest_at
            case Stopping():
                self.stopping = self.stopping or body.ending
            case SideCall():
                self.side_calls += 1
            case Notice():
                self.notices.append(body)
                self.answered = None
                self.answer = body.text if body.purpose == "no_answer" else self.answer
            case Briefed():
                self.briefed.append(body)
            case Answered():
                self.answered = body
            case Checked():
                self.answered, self.checks = None, body.checks
            case Failing():
                self.failing = body.ending
            case Resumed():
                self.crashes, self.is_suspended = self.crashes + body.after_crash, False
            case Suspended():
                self.is_suspended = True
            case _:
                self._apply_step(body)

    def _apply_step(self, body: Body) -> None:
        self.steps.apply(body)
        if isinstance(body, Stepped):
            self.usage += body.usage
            self.unpriced.update(body.unpriced)
        elif isinstance(body, Concluded):
            self.answer = body.text

    @property
    def all_model_calls(self) -> int:
        """With side jobs, and with those of its steps."""
        return self.model_calls + self.side_calls + self.steps.model_calls

    @property
    def all_tool_calls(self) -> int:
        return self.tools.executions + self.steps.tool_calls

    def noticed(self, purpose: str) -> list[str]:
        """The tool of each notice with that purpose."""
        return [notice.tool for notice in self.notices if notice.purpose == purpose]

    @property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.briefed for name in each.names("pattern")))

    @property
    def wrapping_up(self) -> bool:
        return bool(self.noticed("wrap_up"))

    @property
    def is_waiting_guest(self) -> bool:
        """Its caller waits at another replica, so it outlasts the session's holder."""
        return bool(self.guest_at) and not self.started

    @property
    def outlives_process(self) -> bool:
        return bool(self.failing or (self.question and self.question.key))
