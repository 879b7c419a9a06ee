"""Tasks, links and boards, to and from Loom's messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from treadle._proto.loom.v1 import task_pb2 as pb
from treadle.api.rpcs.calls import Call
from treadle.core.errors import invalid
from treadle.core.text import shorten
from treadle.store.tasks.records import (
    STATUSES,
    Board,
    Lane,
    Link,
    LinkKind,
    Status,
    Task,
    id_of,
    number_of,
)

Lanes = Mapping[Status, Sequence[int]]
_TEXTS = (
    *("title", "description", "objective", "approach"),
    *("acceptance_criteria", "notes", "estimated_effort"),
)
DETAILS = (*_TEXTS, "priority", "category", "tags", "entity_ids", "metadata")


def word(message: Any, field: str) -> str:
    """An enum field's value without its prefix, in lower case. Empty if it is unspecified."""
    kind, number = message.DESCRIPTOR.fields_by_name[field].enum_type, getattr(message, field)
    if number not in kind.values_by_number:
        raise invalid(f"{field} is {number}, which is no {kind.name}.")
    prefix = kind.values[0].name.removesuffix("UNSPECIFIED")
    return str(kind.values_by_number[number].name).removeprefix(prefix).lower() if number else ""


def status_in(message: Any, field: str) -> Status:
    if not (status := word(message, field)):
        raise invalid(f"Give {field}.")
    return cast(Status, status)


def details_in(task: pb.Task, names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that are fields of Details."""
    values: dict[str, Any] = {name: getattr(task, name) for name in _TEXTS}
    values |= {"priority": word(task, "priority") or "medium", "category": word(task, "category")}
    values |= {"tags": tuple(task.tags), "entity_ids": tuple(task.entity_ids)}
    values["metadata"] = dict(task.metadata)
    return {name: values[name] for name in names if name in values}


def set_fields(message: Any) -> list[str]:
    return [field.name for field, _ in message.ListFields()]


def warn_unused(call: Call, names: Iterable[str], used: Iterable[str]) -> None:
    if unused := sorted({*names} - {*used}):
        call.warn(f"these fields have no effect: {', '.join(unused)}")


def optional_number(task_id: str) -> int:
    return number_of(task_id) if task_id else 0


def task_message(task: Task) -> pb.Task:
    details = task.details
    return pb.Task(
        **{name: getattr(details, name) for name in (*_TEXTS, "tags", "entity_ids", "metadata")},
        id=task.id,
        board_id=task.board,
        status=_status(task.status),
        priority=pb.TaskPriority.Value(f"TASK_PRIORITY_{details.priority.upper()}"),
        category=_category(details.category),
        owner_agent_id=details.author,
        assignee_agent_id=task.claimer or details.assignee,
        claimed_by_session=task.session_id,
        created_at=int(task.created_at),
        updated_at=int(task.updated_at),
        claimed_at=int(task.claimed_at),
        closed_at=int(task.closed_at),
        close_reason=task.reason,
        parent_id=id_of(task.parent),
        child_ids=map(id_of, task.children),
    )


def link_in(dependency: pb.TaskDependency, call: Call) -> Link:
    kind = cast(LinkKind, word(dependency, "type") or "blocks")
    kept = ("created_by", "metadata") if kind != "parent_child" else ()
    warn_unused(call, set_fields(dependency), ("from_task_id", "to_task_id", "type", *kept))
    ends = number_of(dependency.from_task_id), number_of(dependency.to_task_id)
    if not kept:
        return Link(*ends, kind)
    return Link(*ends, kind, 0, dependency.created_by, dict(dependency.metadata))


def link_message(link: Link) -> pb.TaskDependency:
    return pb.TaskDependency(
        from_task_id=id_of(link.task),
        to_task_id=id_of(link.other),
        type=pb.TaskDependencyType.Value(f"TASK_DEPENDENCY_TYPE_{link.kind.upper()}"),
        created_at=int(link.created_at),
        created_by=link.created_by,
        metadata=link.metadata,
    )


def board_in(board: pb.TaskBoard, call: Call) -> Board:
    if len(board.lanes) > len(STATUSES):
        raise invalid("Each lane needs a status of its own.")
    lanes = []
    for lane in board.lanes:
        status = status_in(lane, "status")
        if lane.wip_limit < 0:
            raise invalid("wip_limit cannot be negative.")
        limit = lane.wip_limit if status == "in_progress" else 0
        if limit != lane.wip_limit:
            call.warn(f"wip_limit has no effect on the lane for {status}, only on in_progress")
        if lane.task_ids:
            call.warn(f"task_ids have no effect on the lane for {status}")
        lanes.append(Lane(shorten(lane.name, 60) or status, status, limit))
    warn_unused(call, set_fields(board), ("id", "name", "workflow_id", "lanes", "metadata"))
    about = dict(board.metadata)
    return Board(board.id or board.name, board.name, board.workflow_id, tuple(lanes), about)


def board_message(board: Board, tasks: Lanes) -> pb.TaskBoard:
    return pb.TaskBoard(
        id=board.id,
        name=board.name,
        workflow_id=board.workflow_id,
        metadata=board.metadata,
        created_at=int(board.created_at),
        lanes=[
            pb.TaskLane(
                name=lane.name,
                status=_status(lane.status),
                wip_limit=lane.limit,
                task_ids=map(id_of, tasks.get(lane.status, ())),
            )
            for lane in board.lanes or [Lane(status, status) for status in STATUSES]
        ],
    )


def stats_message(lanes: Lanes) -> pb.TaskBoardStats:
    counts: dict[str, int] = {status: len(tasks) for status, tasks in lanes.items()}
    return pb.TaskBoardStats(total=sum(counts.values()), **counts)


def _status(status: Status) -> "pb.TaskStatus.ValueType":
    return pb.TaskStatus.Value(f"TASK_STATUS_{status.upper()}")


def _category(category: str) -> "pb.TaskCategory.ValueType":
    return pb.TaskCategory.Value(f"TASK_CATEGORY_{category.upper() or 'UNSPECIFIED'}")
