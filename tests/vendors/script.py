"""What a test tells a vendor to answer, and what the vendor's model saw, in no vendor's terms."""

import json
from dataclasses import dataclass, field
from typing import Literal

Trouble = Literal["auth", "quota", "rate_limit", "overflow", "bad_request", "no_model", "passing"]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict = field(default_factory=dict)
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class Say:
    text: str = ""
    calls: tuple[Call, ...] = ()
    thought: str = ""
    is_short: bool = False  # stopped by the limit on output
    # Halfway, the stream ends in good order, loses its connection, or reports an error.
    cut: Literal["", "closed", "dropped", "error"] = ""


@dataclass(frozen=True)
class Fail:
    trouble: Trouble
    wait: int = 0  # the seconds that the vendor asks for


@dataclass(frozen=True)
class Result:
    id: str
    text: str
    is_error: bool = False


@dataclass
class Turn:
    role: Literal["user", "assistant", "tool"]
    texts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)  # the vendor's own, sent back intact


@dataclass(frozen=True)
class Usage:
    input: int = 0  # the whole prompt
    output: int = 0  # thinking included
    read: int = 0
    written: int = 0
    thinking: int = 0

    @property
    def fresh(self):
        return self.input - self.read - self.written


@dataclass
class Seen:
    """One request that passed the vendor's rules."""

    body: dict
    is_streamed: bool = False
    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    tools: dict[str, dict] = field(default_factory=dict)
    may_call: bool = True
    schema: dict | None = None
    effort: object = None
    shows_thoughts: bool = True
    # The prompt in the order of caching, and after how many of these blocks each marker stands.
    blocks: list[str] = field(default_factory=list)
    markers: list[int] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    reply: Say | None = None

    def add(self, block):
        self.blocks.append(json.dumps(block, ensure_ascii=False))

    def mark(self):
        self.markers.append(len(self.blocks))

    def turn(self, role, *, merge=True):
        if not (merge and self.turns and self.turns[-1].role == role):
            self.turns.append(Turn(role))
        return self.turns[-1]

    def every(self, part):
        return [each for turn in self.turns for each in getattr(turn, part)]

    @property
    def text(self):
        """All that the model could read, but for tools and thoughts."""
        results = [result.text for result in self.every("results")]
        return "\n".join([self.system, *self.every("texts"), *results])


def tokens(blocks):
    return sum(len(block) // 4 + 1 for block in blocks)
