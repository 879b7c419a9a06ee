"""A keyed turn as an A2A task."""

from datetime import UTC, datetime

from treadle.api.http.adapters.turns import waiting_note
from treadle.core.entries import Asked
from treadle.core.records import digest_of, turn_id
from treadle.runtime.turn import Turn

Json = dict[str, object]
SUBMITTED, WORKING = "TASK_STATE_SUBMITTED", "TASK_STATE_WORKING"
INPUT_REQUIRED, COMPLETED = "TASK_STATE_INPUT_REQUIRED", "TASK_STATE_COMPLETED"
FAILED, CANCELED = "TASK_STATE_FAILED", "TASK_STATE_CANCELED"
OPEN = (SUBMITTED, WORKING, INPUT_REQUIRED)
ENDED = {"completed": COMPLETED, "failed": FAILED, "interrupted": FAILED, "cancelled": CANCELED}


def key_prefix(agent_id: str) -> str:
    """Before the message id. It sets one agent's tasks apart from all other turns."""
    return f"a2a:{digest_of(agent_id.encode())[:12]}:"


def open_question(turn: Turn) -> Asked | None:
    """What the agent asks its caller. All else is for an approver."""
    undecided = turn.progress.tools.undecided.values()
    return next((asked for asked in undecided if asked.is_for_caller), None)


def state_of(turn: Turn) -> str:
    if ended := turn.progress.ended:
        return ENDED[ended.outcome]
    if turn.failure and turn.failure.cause != "suspended":
        return FAILED
    if open_question(turn):
        return INPUT_REQUIRED
    return WORKING if turn.progress.started else SUBMITTED


def status_note(turn: Turn) -> str:
    progress, state = turn.progress, state_of(turn)
    if state == COMPLETED:
        is_whole = not progress.last_reply or progress.last_reply.stop == "end"
        return "" if is_whole else "The answer was cut short."
    if state not in OPEN:
        return turn.error.message if turn.error else ""
    if asked := open_question(turn):
        return asked.question
    return "\n".join(map(waiting_note, progress.tools.undecided.values()))


def task_of(turn: Turn, history_length: int | None = None, *, with_answer: bool = True) -> Json:
    task: Json = {"id": _id(turn), "contextId": turn.session.id, "status": _status(turn)}
    if with_answer and state_of(turn) == COMPLETED:
        task["artifacts"] = [_artifact(turn.progress.answer)]
    if history_length != 0:
        message_id = turn.question.key.split(":", 2)[2]
        task["history"] = [_message(turn, message_id, "ROLE_USER", turn.question.text)]
    return task


def status_update(turn: Turn) -> Json:
    return {"statusUpdate": _about(turn) | {"status": _status(turn)}}


def answer_update(turn: Turn, sent: str, text: str, *, is_last: bool = False) -> Json:
    """Adds to what was sent, or replaces it if that has become void."""
    appends = bool(sent) and text.startswith(sent)
    artifact = _artifact(text[len(sent) :] if appends else text)
    update = {"artifact": artifact, "append": appends, "lastChunk": is_last}
    return {"artifactUpdate": _about(turn) | update}


def _status(turn: Turn) -> Json:
    at = datetime.fromtimestamp(turn.progress.updated_at, UTC)
    status: Json = {"state": state_of(turn), "timestamp": f"{at:%Y-%m-%dT%H:%M:%S.%f}Z"}
    if note := status_note(turn):
        asked = open_question(turn)
        name = asked.id if asked else f"{_id(turn)}/{turn.last_seq}"
        status["message"] = _message(turn, name, "ROLE_AGENT", note)
    return status


def _message(turn: Turn, name: str, role: str, text: str) -> Json:
    return _about(turn) | {"messageId": name, "role": role, "parts": [{"text": text}]}


def _artifact(text: str) -> Json:
    return {"artifactId": "answer", "name": "answer", "parts": [{"text": text}]}


def _about(turn: Turn) -> Json:
    return {"taskId": _id(turn), "contextId": turn.session.id}


def _id(turn: Turn) -> str:
    return turn_id(turn.session.id, turn.number)
