"""What a caller does with one agent's tasks."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec import Struct

from treadle._proto.loom.v1.approval_pb2 import AnswerClarificationRequest
from treadle._proto.treadle.v1.turns_pb2 import CancelTurnRequest
from treadle.api.http.adapters import turns
from treadle.api.http.adapters.a2a import requests, tasks
from treadle.api.http.adapters.a2a.tasks import Json
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.questions import checked, images_of, traceparent_of
from treadle.api.surface import Surface
from treadle.core.entries import Entry, Question
from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.records import TurnRecord, split_turn_id
from treadle.core.text import shorten
from treadle.runtime.turn import Draft, Turn
from treadle.store.keyed_turns import keyed_turns

Results = AsyncGenerator[Json | None, None]  # None says only that time has passed
_MESSAGE_ID_BYTES = 200
_PAGE_CHARACTERS = 8_000_000
_TEXT_MODES = ("text", "*/*", "application/json")
_NEVER = ("TASK_STATE_REJECTED", "TASK_STATE_AUTH_REQUIRED")


class Methods(Struct, frozen=True):
    surface: Surface
    call: Call
    agent_id: str

    async def begin(self, request: requests.Send) -> Turn:
        """Begins a task, or answers the question of the one that the message names."""
        message, call = request.message, self.call
        wishes = request.configuration or requests.Configuration()
        if wishes.task_push_notification_config is not None:
            raise no_push()
        modes = wishes.accepted_output_modes
        if modes and not any(mode.startswith(_TEXT_MODES) for mode in modes):
            raise invalid("The answer is text. Accept text/plain.", "content_type_not_supported")
        if request.metadata or message.metadata or message.reference_task_ids:
            call.warn("metadata and referenceTaskIds have no effect")
        if len(message.message_id.encode()) > _MESSAGE_ID_BYTES:
            raise invalid(f"messageId may take {_MESSAGE_ID_BYTES} bytes.")
        text, files = requests.content_of(message)
        if message.task_id:
            return await self._answer(message, text, has_files=bool(files))
        key = tasks.key_prefix(self.agent_id) + message.message_id
        question = Question(
            text, images=images_of(files), key=key, traceparent=traceparent_of(call)
        )
        turn = await self.surface.engine.runtime.submit(
            call.owner,
            message.context_id and call.session(message.context_id).id,
            self.agent_id,
            checked(question, "The message"),
            watched=True,
        )
        await turn.require_stored()
        return turn

    async def outcome(self, turn: Turn, history_length: int | None) -> Results:
        async for _ in self.updates(turn, history_length):
            yield None
        yield {"task": tasks.task_of(turn, history_length)}

    async def updates(
        self, turn: Turn, history_length: int | None, *, to_the_end: bool = False
    ) -> Results:
        """The task, and then its changes until it ends or, unless `to_the_end`, needs input."""
        told, known, sent = _standing(turn), turn.last_seq, ""
        yield {"task": tasks.task_of(turn, history_length)}
        if told[0] not in tasks.OPEN:
            return
        async with aclosing(turns.follow(self.surface, self.call, turn)) as events:
            reached = 0
            async for event in events:
                reached = event.seq if isinstance(event, Entry) else reached
                if isinstance(event, Draft) and reached >= known and event.text != sent:
                    yield tasks.answer_update(turn, sent, event.text)
                    sent = event.text
                if (now := _standing(turn)) != told and now[0] in tasks.OPEN:
                    told = now
                    yield tasks.status_update(turn)
                if told[0] == tasks.INPUT_REQUIRED and not to_the_end:
                    return
                yield None
        if (state := tasks.state_of(turn)) in tasks.OPEN:  # the server is stopping
            turn.raise_if_failed()
        if state == tasks.COMPLETED:
            yield tasks.answer_update(turn, sent, turn.progress.answer, is_last=True)
        elif sent:
            yield tasks.answer_update(turn, sent, "", is_last=True)
        yield tasks.status_update(turn)

    async def find(self, task_id: str) -> Turn:
        if named := split_turn_id(task_id):
            record = TurnRecord(self.call.session(named[0]), named[1])
            turn = await self.surface.engine.runtime.find(record)
            if turn and turn.question.key.startswith(tasks.key_prefix(self.agent_id)):
                return turn
        message = f'There is no task "{shorten(task_id, 200)}".'
        raise TreadleError(Code.NOT_FOUND, message, "task_not_found")

    async def find_open(self, task_id: str, cause: str = "unsupported_operation") -> Turn:
        turn = await self.find(task_id)
        if (state := tasks.state_of(turn)) not in tasks.OPEN:
            message = f"The task has ended as {state}. To go on, send its contextId and no taskId."
            raise TreadleError(Code.FAILED_PRECONDITION, message, cause)
        return turn

    async def cancel(self, task_id: str) -> Json:
        turn = await self.find_open(task_id, "task_not_cancelable")
        await self.surface.rpcs["CancelTurn"].answer(CancelTurnRequest(id=task_id), self.call)
        return tasks.task_of(turn)

    async def page(self, request: requests.ManyTasks) -> Json:
        if request.status_timestamp_after:
            raise invalid("Leave out statusTimestampAfter.", "unsupported_operation")
        offset, page, size = int(request.page_token or 0), list[Json](), 0
        records, total = await self._matching(request, offset)
        for record in records:
            offset += 1
            if turn := await self.surface.engine.runtime.find(record):
                with_answer = request.include_artifacts
                page.append(tasks.task_of(turn, request.history_length, with_answer=with_answer))
                size += len(turn.question.text) + len(turn.progress.answer)
            if size > _PAGE_CHARACTERS:
                break
        return {
            "tasks": page,
            "nextPageToken": str(offset) if offset < total else "",
            "pageSize": request.page_size,
            "totalSize": total,
        }

    async def _matching(
        self, request: requests.ManyTasks, offset: int
    ) -> tuple[list[TurnRecord], int]:
        engine, owner, state = self.surface.engine, self.call.owner, request.status
        prefix = tasks.key_prefix(self.agent_id)
        if state in tasks.OPEN or state in _NEVER:
            running = [
                TurnRecord(turn.session, turn.number)
                for turn in reversed(await engine.runtime.turns_of(self.agent_id, owner))
                if request.context_id in ("", turn.session.id)
                and turn.question.key.startswith(prefix)
                and tasks.state_of(turn) == state
            ]
            return running[offset : offset + request.page_size], len(running)
        outcomes = [outcome for outcome, ended in tasks.ENDED.items() if ended == state]
        if not outcomes and state != "TASK_STATE_UNSPECIFIED":
            raise invalid(f"status must be a task's state, such as {tasks.COMPLETED}.")
        return await keyed_turns(
            engine.database,
            owner,
            prefix,
            request.context_id,
            outcomes,
            offset=offset,
            limit=request.page_size,
        )

    async def _answer(self, message: requests.Message, text: str, *, has_files: bool) -> Turn:
        turn = await self.find_open(message.task_id)
        if message.context_id not in ("", turn.session.id):
            raise invalid("The task is of another context. Leave out contextId.")
        if has_files:
            raise invalid("Answer the question in text.", "content_type_not_supported")
        problem = "The task asks for no input. Send the message with its contextId and no taskId."
        if asked := tasks.open_question(turn):
            request = AnswerClarificationRequest(
                session_id=turn.session.id, question_id=asked.id, answer=text
            )
            rpc = self.surface.rpcs["AnswerClarificationQuestion"]
            if not (problem := (await rpc.answer(request, self.call)).error):
                return turn
        raise TreadleError(Code.FAILED_PRECONDITION, problem, "unsupported_operation")


def no_push() -> TreadleError:
    message = "The server sends no push notifications. Use SubscribeToTask or GetTask."
    return invalid(message, "push_notification_not_supported")


def _standing(turn: Turn) -> tuple[str, str]:
    return tasks.state_of(turn), tasks.status_note(turn)
