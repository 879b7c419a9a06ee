"""Carrying a team's messages: each is stored, becomes one turn, and is followed to its end."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from treadle.core.entries import Question
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.records import SessionKey, SessionRecord, digest_of
from treadle.core.tasks import cancel_and_wait
from treadle.core.text import clip_bytes
from treadle.runtime.endings import CANCELLED
from treadle.runtime.engine import Engine
from treadle.runtime.models.budgets import SPENT
from treadle.runtime.turn import Turn
from treadle.store.messaging.letters import RUN_GONE, Exchange, Letter, LetterStore, run_gone
from treadle.store.messaging.shared import Space, Write
from treadle.teams.messaging.headings import headed
from treadle.teams.messaging.memory import SharedMemory

_RETRY_SECONDS = 2
_PREVIEW_BYTES = 500


def key_for(*parts: object) -> str:
    return f"message_{digest_of(repr(parts).encode())[:24]}"


class Post:
    def __init__(self, engine: Engine, memory: SharedMemory) -> None:
        self._engine, self._memory, self.store = engine, memory, LetterStore(engine.database)
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._is_behind, self._is_closed = asyncio.Event(), False

    async def send(self, letters: Sequence[Letter], most: int) -> dict[str, TreadleError]:
        """Returns once they are stored, with why any recipient cannot have its letter."""
        if (unsettled := await self.store.post(letters, most)) is None:
            message = (
                f"The team may send {most:,} messages for one message of its user "
                "(communication.messages_per_turn, or its config.max_workflow_turns), and this "
                "would be more. Nothing was sent. Send no more: give your answer now."
            )
            raise TreadleError(Code.RESOURCE_EXHAUSTED, message, "too_many_messages")
        refused = {}
        for letter in unsettled:
            try:
                await self._deliver(letter)
            except TreadleError as error:
                if not error.settles_nothing:  # or it is delivered later, being stored
                    await self.store.withdraw(letter)
                    refused[letter.recipient] = error
                    continue
            self._follow(letter)
        return refused

    async def require_budget(self, exchange: Exchange, members: Iterable[str]) -> None:
        """A budget for the coordinator's session counts its members' too. Raises TreadleError."""
        engine = self._engine
        live = engine.registry.find(exchange.coordinator, hints=False).live
        own = live.definition.spec.budget.session if live else None
        if not (allowances := [each for each in (own, engine.spec.budget.session) if each]):
            return
        records = [home := await self.home_of(exchange)]
        for member in members:
            found = await engine.sessions.store.get(SessionKey(home.owner, _seat(home, member)))
            records += [found] if found else []
        tokens, dollars = sum(each.tokens for each in records), sum(each.cost for each in records)
        for each in allowances:
            for most, spent in ((each.tokens, tokens), (each.dollars, dollars)):
                if most is not None and spent >= most:
                    message = "The team has spent its budget.session. Give your answer now."
                    raise TreadleError(Code.RESOURCE_EXHAUSTED, message, SPENT)

    async def fitted(self, exchange: Exchange, key: str, sender: str, text: str) -> str:
        """The text, or if it is large, its start and where to read all of it."""
        if len(data := text.encode()) <= self._engine.spec.communication.inline_bytes:
            return text
        owner, parent = exchange.owner, exchange.parent
        run = await self._memory.run_of(owner, parent.root, parent.root_turn)
        await self._memory.put(Space(owner, run, "workflow"), Write(key, data, sender, {}))
        return (
            f"{clip_bytes(text, _PREVIEW_BYTES)}…\n\nThe whole message has {len(data):,} bytes. "
            f'Read it with shared_memory_read(key="{key}", namespace="workflow").'
        )

    async def home_of(self, exchange: Exchange) -> SessionRecord:
        """The coordinator's session. Raises TreadleError once its deletion has begun."""
        try:
            key = SessionKey(exchange.owner, exchange.parent.session)
            async with self._engine.sessions.using(key) as (_, record):
                if record.number == exchange.home:
                    return record
        except TreadleError as error:
            if error.code is not Code.NOT_FOUND:
                raise
        raise run_gone()

    async def serve(self) -> None:
        """Takes up what the last process left, and what could not be delivered at once."""
        try:
            await self._engine.database.fleet.alone("letters", self._keep_taking_up)
        finally:
            self._is_closed = True
            await cancel_and_wait(self._followers.values())

    async def _keep_taking_up(self) -> None:
        while True:
            self._is_behind.clear()
            try:
                number = 0
                while found := await self.store.unsettled(number):
                    number = found[-1][0]
                    for _, letter in found:
                        self._follow(letter)
            except TreadleError as error:
                log.error("cannot read the teams' messages", why=error.loggable)
                self._is_behind.set()
            if not self._engine.database.fleet.is_shared:  # a replica that dies tells nobody
                await self._is_behind.wait()
            await asyncio.sleep(_RETRY_SECONDS)

    def _follow(self, letter: Letter) -> None:
        if not (self._is_closed or letter.key in self._followers):
            task = self._followers[letter.key] = asyncio.create_task(self._see_through(letter))
            task.add_done_callback(lambda _: self._followers.pop(letter.key))

    async def _see_through(self, letter: Letter) -> None:
        try:
            if await self.store.get(letter.exchange.owner, letter.key):  # nor withdrawn meanwhile
                answer = await self._answer_to(letter)
                if await self.store.settle(letter, answer) and answer:
                    self._follow(answer)
        except TreadleError:  # the store has failed, a queue is full, or the server is stopping
            self._is_behind.set()
        except Exception as error:
            log_bug("a message was left undelivered", error)

    async def _answer_to(self, letter: Letter) -> Letter | None:
        """Waits for the recipient's turn. What its sender would not hear of otherwise."""
        exchange, failure, said = letter.exchange, None, ""
        try:
            turn = await self._deliver(letter)
        except TreadleError as error:
            if error.settles_nothing or error.code is Code.RESOURCE_EXHAUSTED:
                raise
            if error.cause == RUN_GONE:
                return None
            log.warning("a message was refused", agent=letter.recipient, why=error.loggable)
            failure = error
        else:
            await turn.wait()
            if turn.failure and turn.failure.settles_nothing and not turn.progress.ended:
                raise turn.failure
            failure, said = turn.error, turn.progress.answer
        if letter.recipient == exchange.coordinator:
            return None  # what it says is for the user, who also sees it fail
        if failure:
            said = f"The server reports that this teammate failed: {_reason(failure)}"
        elif await self.store.has_caused_any(letter) or (
            letter.kind == "broadcast" and letter.sender != exchange.coordinator
        ):
            return None
        # An answer to an answer goes to the coordinator, so two members never thank each other.
        to = exchange.coordinator if letter.kind == "answer" else letter.sender
        key, sender = key_for(letter.key), letter.recipient
        try:
            said = await self.fitted(exchange, key, sender, said)
        except TreadleError as error:
            if error.settles_nothing:
                raise
            start = clip_bytes(said, self._engine.spec.communication.inline_bytes)
            said = f"{start}…\n\nThe rest is left out. {error.message}"
        return Letter(key, exchange, letter.key, "answer", sender, to, headed(sender, said))

    async def _deliver(self, letter: Letter) -> Turn:
        """Returns the same turn however often it is called, once that is stored."""
        exchange, parent = letter.exchange, letter.exchange.parent
        home = await self.home_of(exchange)
        session = _seat(home, letter.recipient)
        if letter.recipient == exchange.coordinator:
            session, parent = home.id, replace(parent, depth=parent.depth - 1)
        question = Question(letter.text, key=letter.key, parent=parent)
        turn = await self._engine.runtime.submit(
            exchange.owner, session, letter.recipient, question, watched=False
        )
        await turn.require_stored()
        try:
            await self.home_of(exchange)
        except TreadleError as error:
            if error.cause == RUN_GONE:
                await self._take_back(turn, home)
            raise
        return turn

    async def _take_back(self, turn: Turn, home: SessionRecord) -> None:
        """A deletion that began meanwhile may have missed the turn, and its new session."""
        sessions = self._engine.sessions
        turn.stop(CANCELLED)
        await turn.wait()
        now = await sessions.store.get(SessionKey(home.owner, home.id))
        if not (now and now.number == home.number):
            with suppress(TreadleError):  # it was not missed
                if (await sessions.get(turn.session)).root:
                    await sessions.delete(turn.session, purge=True)


def _seat(home: SessionRecord, member: str) -> str:
    return key_for(home.number, home.created_at, member).replace("message", "team")


def _reason(error: TreadleError) -> str:
    """Only operators may read what is wrong with an agent's file."""
    return "Its file has an error." if error.cause == "no_revision" else error.message


def refusal(name: str, error: TreadleError) -> str:
    return f"{name} did not get it. {_reason(error)}"
