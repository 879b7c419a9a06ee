"""treadle tasks."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from treadle._proto.loom.v1 import task_pb2 as pb
from treadle._proto.loom.v1.agent_pb2 import DecomposeStrategy
from treadle.cli.completion import agent_names
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, json_option, limit_option, server_option
from treadle.cli.output import CommandError, local_time, note, note_rest, say, say_fields, say_table
from treadle.cli.remote import with_connection
from treadle.connection import PAGE_SIZE, Connection, paged
from treadle.core.text import shorten

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]
_id_argument = click.argument("task_id", type=TEXT, metavar="ID")


def _text_option(name: str, metavar: str, about: str) -> _Decorator:
    return click.option(name, type=TEXT, default="", metavar=metavar, help=about)


def _agent_option(about: str) -> _Decorator:
    return click.option(
        "--agent", type=TEXT, default="", metavar="NAME", shell_complete=agent_names, help=about
    )


def _enum_option(name: str, enum: Any, about: str) -> _Decorator:
    """The command gets the value's number, or 0."""
    numbers = {_word(enum, number): number for number in enum.values() if number}
    choice = click.Choice(list(numbers))
    return click.option(name, type=choice, callback=lambda *a: numbers.get(a[2], 0), help=about)


def _word(enum: Any, number: int) -> str:
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    return str(enum.Name(number)).removeprefix(prefix).lower() if number else ""


@click.group(cls=ListingGroup)
@server_option
@json_option
def tasks() -> None:
    """See and change the task boards that your agents keep."""


@tasks.command("list")
@click.argument("words", type=TEXT, nargs=-1)
@_text_option("--board", "ID", "Only this board's.")
@_enum_option("--status", pb.TaskStatus, "Only those in this state.")
@limit_option
@with_connection
async def list_tasks(
    client: Connection, as_json: bool, board: str, status: Any, words: Sequence[str], limit: int
) -> None:
    """List tasks, oldest first. With WORDS, those that have them all."""
    request = pb.ListTasksRequest(board_id=board, status=status, query=" ".join(words))
    found, page = await paged(client.tasks.ListTasks, request, "tasks", limit)
    _show(found, as_json, "There are no such tasks. `treadle tasks add` adds one.")
    note_rest(len(found), page.total_count, "tasks")


@tasks.command()
@_id_argument
@with_connection
async def show(client: Connection, as_json: bool, task_id: str) -> None:
    """Show a task, with what it depends on."""
    reply = await client.tasks.GetTask(pb.GetTaskRequest(task_id=task_id))
    if as_json:
        say_json(reply)
        return
    task, blocks = reply.task, pb.TASK_DEPENDENCY_TYPE_BLOCKS
    say_fields(
        {
            "Task": f"{task.id} {task.title}",
            "Board": task.board_id,
            "Status": _word(pb.TaskStatus, task.status),
            "Reason": task.close_reason,
            "Priority": _word(pb.TaskPriority, task.priority),
            "Category": _word(pb.TaskCategory, task.category),
            "Agent": task.assignee_agent_id,
            "Session": task.claimed_by_session,
            "Parent": task.parent_id,
            "Subtasks": ", ".join(task.child_ids),
            "Depends on": ", ".join(d.to_task_id for d in reply.dependencies if d.type == blocks),
            "Needed by": ", ".join(d.from_task_id for d in reply.dependents if d.type == blocks),
            "Tags": ", ".join(task.tags),
            "Effort": task.estimated_effort,
            "Updated": local_time(task.updated_at),
            "Description": task.description,
            "Objective": task.objective,
            "Approach": task.approach,
            "Criteria": task.acceptance_criteria,
            "Notes": task.notes,
            "Output": task.metadata.get("output", ""),
        }
    )


@tasks.command()
@click.argument("title", type=TEXT)
@_text_option("--board", "ID", "Made on first use.  [default: the parent's, or default]")
@_text_option("--description", "TEXT", "What is to be done.")
@_enum_option("--priority", pb.TaskPriority, "How urgent it is.  [default: medium]")
@_text_option("--parent", "ID", "Make it a subtask of this one.")
@_agent_option("Only this agent may claim it.")
@with_connection
async def add(
    client: Connection, as_json: bool, board: str, parent: str, agent: str, **fields: Any
) -> None:
    """Add a task. An agent's own board has the agent's name."""
    task = pb.Task(board_id=board, parent_id=parent, assignee_agent_id=agent, **fields)
    _tell((await client.tasks.CreateTask(pb.CreateTaskRequest(task=task))).task, as_json)


@tasks.command()
@_id_argument
@_agent_option("For this agent.")
@_text_option("--session", "ID", "For this session, until it is deleted.")
@with_connection
async def claim(client: Connection, as_json: bool, task_id: str, agent: str, session: str) -> None:
    """Take a ready task. The exit code is 1 if it cannot be taken."""
    request = pb.ClaimTaskRequest(task_id=task_id, agent_id=agent, session_id=session)
    if not (reply := await client.tasks.ClaimTask(request)).success:
        raise CommandError(reply.error)
    _tell(reply.task, as_json)


@tasks.command()
@_id_argument
@with_connection
async def release(client: Connection, as_json: bool, task_id: str) -> None:
    """End the claim on a task, whoever holds it."""
    _tell((await client.tasks.ReleaseTask(pb.ReleaseTaskRequest(task_id=task_id))).task, as_json)


@tasks.command()
@_id_argument
@_text_option("--reason", "TEXT", "What came of it.")
@click.option("--cancel", is_flag=True, help="It will not be done, nor will its subtasks.")
@with_connection
async def close(client: Connection, as_json: bool, task_id: str, reason: str, cancel: bool) -> None:
    """Finish a task, which frees those that wait for it."""
    status = pb.TASK_STATUS_CANCELLED if cancel else pb.TASK_STATUS_DONE
    request = pb.TransitionTaskRequest(task_id=task_id, new_status=status, reason=reason)
    _tell((await client.tasks.TransitionTask(request)).task, as_json)


@tasks.command()
@_id_argument
@click.argument("other", type=TEXT)
@click.option("--remove", is_flag=True, help="Let it wait no longer.")
@with_connection
async def depend(client: Connection, as_json: bool, task_id: str, other: str, remove: bool) -> None:
    """Make the task ID wait for the task OTHER."""
    if remove:
        request = pb.RemoveTaskDependencyRequest(from_task_id=task_id, to_task_id=other)
        await client.tasks.RemoveDependency(request)
    else:
        link = pb.TaskDependency(from_task_id=task_id, to_task_id=other)
        await client.tasks.AddDependency(pb.AddTaskDependencyRequest(dependency=link))
    _tell((await client.tasks.GetTask(pb.GetTaskRequest(task_id=task_id))).task, as_json)


@tasks.command()
@click.argument("board", type=TEXT, default="default")
@_agent_option("Leave out those that are assigned to other agents.")
@with_connection
async def ready(client: Connection, as_json: bool, board: str, agent: str) -> None:
    """List up to 500 tasks that can be claimed now, the most urgent first."""
    request = pb.GetReadyFrontRequest(board_id=board, agent_id=agent, max_results=PAGE_SIZE)
    _show((await client.tasks.GetReadyFront(request)).ready_tasks, as_json, "No task is ready.")


@tasks.command()
@with_connection
async def boards(client: Connection, as_json: bool) -> None:
    """List boards, and count their tasks."""
    listed = (await client.tasks.ListBoards(pb.ListBoardsRequest())).boards
    found = [await client.tasks.GetBoard(pb.GetBoardRequest(board_id=each.id)) for each in listed]
    names = ("open", "in_progress", "blocked", "deferred", "done", "cancelled")
    if as_json:
        say_json(found)
    elif found:
        rows = ((each.board.id, *(getattr(each.stats, n) for n in names)) for each in found)
        say_table(("BOARD", *map(str.upper, names)), rows)
    else:
        note("There are no boards. `treadle tasks add` makes one.")


@tasks.command()
@click.argument("goal", type=TEXT, default="")
@_agent_option("Whose model plans.  [default: the default agent]")
@_text_option("--board", "ID", "Where the tasks go.  [default: the parent's, or the agent's]")
@_text_option("--parent", "ID", "Break up this task. Then GOAL is optional.")
@_text_option("--context", "TEXT", "What else the model should know.")
@_enum_option("--strategy", DecomposeStrategy, "How to plan.  [default: the agent's]")
@with_connection
async def decompose(
    client: Connection, as_json: bool, agent: str, board: str, parent: str, **fields: Any
) -> None:
    """Have a model break a goal into tasks."""
    request = pb.DecomposeTaskRequest(
        agent_id=agent, board_id=board, parent_task_id=parent, **fields
    )
    reply = await client.tasks.DecomposeTask(request)
    if as_json:
        say_json(reply)
    else:
        _show(reply.tasks, False, "")
        note(reply.reasoning)


@tasks.command()
@click.argument("task_ids", type=TEXT, metavar="ID...", nargs=-1, required=True)
@with_connection
async def delete(client: Connection, as_json: bool, task_ids: Sequence[str]) -> None:
    """Purge tasks. Their subtasks stay, and move up."""
    for task_id in task_ids:
        await client.tasks.DeleteTask(pb.DeleteTaskRequest(task_id=task_id))
        if not as_json:
            say(f"Deleted {task_id}.")
    if as_json:
        say_json([{"id": each, "deleted": True} for each in task_ids])


def _tell(task: pb.Task, as_json: bool) -> None:
    if as_json:
        say_json(task)
    else:
        say(f"{task.id} is {_word(pb.TaskStatus, task.status)}, on the board {task.board_id}.")


def _show(found: Sequence[pb.Task], as_json: bool, if_none: str) -> None:
    if as_json:
        say_json(list(found))
    elif found:
        say_table(("ID", "BOARD", "STATUS", "PRIORITY", "AGENT", "TITLE"), map(_row, found))
    else:
        note(if_none)


def _row(task: pb.Task) -> tuple[str, ...]:
    status, priority = _word(pb.TaskStatus, task.status), _word(pb.TaskPriority, task.priority)
    return task.id, task.board_id, status, priority, task.assignee_agent_id, shorten(task.title, 80)
