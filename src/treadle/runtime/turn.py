"""A turn as its caller sees it: something to wait for, watch or stop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from treadle.core.entries import (
    Asked,
    Body,
    Decided,
    Ended,
    Entry,
    Question,
    Reply,
    Stepped,
    Stopping,
    ToolResult,
)
from treadle.core.errors import Code, TreadleError
from treadle.core.identity import TRIAL_USER
from treadle.core.model import Waiting
from treadle.core.progress import Progress
from treadle.core.records import SessionKey
from treadle.core.signal import Signal
from treadle.runtime.building.agent import Agent
from treadle.runtime.clock import Clock
from treadle.runtime.endings import INTERRUPTED

if TYPE_CHECKING:
    from treadle.runtime.releasing.trial import Trial
    from treadle.runtime.session import Session

_DRAFT_SECONDS = 0.05
_WATCHED_CHARACTERS = 300_000


class Calling(Struct, frozen=True):
    """A model call begins."""

    number: int


class Draft(Struct, frozen=True):
    """The text so far of the reply that is being written. It is not stored."""

    text: str
    pieces: int


class Heartbeat(Struct, frozen=True):
    """Nothing has happened for a while."""


class Relayed(Struct, frozen=True):
    """A turn under this one asks a person, or has been answered."""

    turn: "Turn"
    asked: Asked
    decided: Decided | None = None


Event = Entry | Calling | Waiting | Draft | Heartbeat | Relayed


class Turn:
    def __init__(
        self, session: SessionKey, wanted_agent: str, question: Question, *, watched: bool
    ) -> None:
        self.session, self.question = session, question
        self.watched = watched  # if not, a provider may skip the deltas
        self.number = 0  # the seq of its first entry, once that is stored
        self.last_seq = 0
        self.wanted_agent = wanted_agent
        self.agent_id = ""
        self.agent: Agent | None = None
        self.progress = Progress(0)
        self.tokens_in_use = 0  # of the window, once it has ended
        self.tools: Sequence[str] = ()  # that its next turn would have
        self.clock = Clock()
        self.may_run = asyncio.Event()
        self.stopped_by: Ended | None = None
        self.failure: TreadleError | None = None  # if it ended with no entry to say why
        self.task: asyncio.Task[None] | None = None  # set while stopping may cancel it
        self.parent: Turn | None = None  # that waits for it
        self.children: dict[str, Turn] = {}  # by step, until their ends are in this one's journal
        self.unwritten: list[Body] = []
        self.home: Session | None = None  # while it runs
        self.is_lost = False  # to another replica, so it writes no more
        # Set if another replica runs it. This is then a mirror, which the journal keeps current.
        self.ask_to_stop: Callable[[Turn, Ended], None] | None = None
        self.trial: Trial | None = None
        self.has_fallen_back = False  # to another model
        self._done = asyncio.Event()
        self._events: list[Event] = []
        self._pieces: list[str] = []
        self._changed = Signal()
        self._announced = Signal()  # the same, but for text

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    @property
    def draft(self) -> str:
        return "".join(self._pieces)

    @property
    def is_mirror(self) -> bool:
        return self.ask_to_stop is not None

    @property
    def is_held_here(self) -> bool:
        """It is open in the journal, and it is this process that writes it."""
        return bool(self.number) and not (self.is_mirror or self.is_lost or self.progress.ended)

    @property
    def is_trial(self) -> bool:
        """Of a check or a replay. It still is after a restart, which loses `trial`."""
        return self.session.owner == TRIAL_USER

    @property
    def only_waits(self) -> bool:
        """For people."""
        tools, children = self.progress.tools, self.children.values()
        if not children:
            return tools.only_waits
        handing_on = {begun.call_id for begun in self.progress.steps.open.values()}
        return tools.running <= handing_on and all(child.only_waits for child in children)

    @property
    def spent_below(self) -> tuple[int, float]:
        """The tokens and dollars of the turns under it, which are not in its progress yet."""
        below = [each.progress for each in self.descendants()]
        return sum(each.usage.total for each in below), sum(each.cost for each in below)

    def is_patient(self) -> bool:
        """The server's own turns wait for a database that is away. Any other fails at once."""
        is_wanted = not (self.stopped_by or self.is_done)
        return is_wanted and bool(self.question.key and (self.number or self.question.parent))

    def ancestors(self) -> Iterator["Turn"]:
        turn = self
        while turn.parent:
            yield (turn := turn.parent)

    def descendants(self) -> Iterator["Turn"]:
        for child in self.children.values():
            yield child
            yield from child.descendants()

    def adopt(self, step: str, child: "Turn") -> None:
        child.parent, child.trial, self.children[step] = self, self.trial, child
        for asked in child.progress.tools.undecided.values():
            child._relay(Relayed(child, asked))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Its time limit, and those of the turns that wait for it."""
        with ExitStack() as pauses:
            for turn in (self, *self.ancestors()):
                pauses.enter_context(turn.clock.paused())
            yield

    def stop(self, ending: Ended) -> None:
        """Only the server's own end cuts compensation short."""
        may_stop = ending.outcome == "interrupted" if self.progress.failing else not self.stopped_by
        if may_stop:
            self.stopped_by, task, self.task = ending, self.task, None
            if task:
                task.cancel()
            if self.ask_to_stop and ending is not INTERRUPTED:
                self.ask_to_stop(self, ending)

    def lose(self, why: TreadleError) -> None:
        self.is_lost, self.failure = True, why
        self.stop(INTERRUPTED)

    async def wait(self) -> None:
        await self._done.wait()

    async def wait_until_stored(self) -> None:
        while not (self.number or self.is_done):
            await self._changed.next().wait()

    async def require_stored(self) -> None:
        """Waits for that. Raises TreadleError if the turn was refused first."""
        await self.wait_until_stored()
        if not self.number and self.failure:
            raise self.failure

    def raise_if_failed(self) -> None:
        if error := self.error:
            raise TreadleError(error.code, error.message, error.cause)  # each caller's own

    @property
    def error(self) -> TreadleError | None:
        if ended := self.progress.ended:
            return None if ended.outcome == "completed" else error_of(ended)
        return self.failure

    async def watch(self, heartbeat_seconds: float) -> AsyncIterator[Event]:
        """Everything from the start. Drafts are merged, so a slow watcher just sees fewer."""
        self.watched = True
        cursor, shown, quiet_until, last_told = 0, (0, 0), 0.0, time.monotonic()
        while True:
            now = time.monotonic()
            has_text = bool(self._pieces) and shown != (cursor, len(self._pieces))
            event: Event
            if cursor < len(self._events):
                event, cursor = self._events[cursor], cursor + 1
            elif self._done.is_set():
                return
            elif has_text and (now >= quiet_until or shown[0] != cursor):
                shown, quiet_until = (cursor, len(self._pieces)), now + _DRAFT_SECONDS
                event = Draft(self.draft, len(self._pieces))
            elif now >= last_told + heartbeat_seconds:
                event = Heartbeat()
            else:
                pause = (quiet_until if has_text else last_told + heartbeat_seconds) - now
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await (self._announced if has_text else self._changed).next().wait()
                continue
            last_told = now
            yield event

    def record(self, entry: Entry) -> None:
        self.number = self.progress.turn = entry.turn
        self.last_seq = entry.seq
        if isinstance(body := entry.body, Decided) and body.id in self.progress.tools.undecided:
            self._relay(Relayed(self, self.progress.tools.undecided[body.id], body))
        self.progress.apply(entry)
        self.agent_id = self.progress.agent_id
        match entry.body:
            case Reply(text=text) if text:  # Loom's clients take the last draft for the whole text
                self.announce(Draft(text, len(self._pieces)))
            case ToolResult(text=text) as result if len(text) > _WATCHED_CHARACTERS:
                # A slow watcher keeps these alive, and shows only their start.
                entry = replace(entry, body=replace(result, text=text[:_WATCHED_CHARACTERS]))
            case Stepped(step):
                self.children.pop(step, None)
            case Stopping(ending) if not self.is_mirror:
                self.stop(ending)
            case Asked() as asked:
                self._relay(Relayed(self, asked))
        self.announce(entry)

    def _relay(self, event: Relayed) -> None:
        for turn in self.ancestors():
            turn.announce(event)

    def announce(self, event: Event) -> None:
        self._events.append(event)
        self._pieces = []
        self._changed.fire()
        self._announced.fire()

    def add_text(self, text: str) -> None:
        self._pieces.append(text)
        self._changed.fire()

    def finish(self) -> None:
        if (reply := self.progress.last_reply) and not self.tokens_in_use:
            self.tokens_in_use = reply.usage.input + reply.usage.output
        self._done.set()
        self._changed.fire()
        self._announced.fire()


def error_of(ending: Ended) -> TreadleError:
    return TreadleError(ending.code or Code.ABORTED, ending.error, ending.cause)
