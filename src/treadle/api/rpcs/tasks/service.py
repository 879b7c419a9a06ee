"""TaskService."""

from treadle._proto.loom.v1 import task_pb2 as pb
from treadle.api.rpcs.calls import Call, page_of, page_size
from treadle.api.rpcs.tasks import messages
from treadle.api.rpcs.tasks.boards import BoardRpcs
from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.text import shorten
from treadle.knowledge.tasks.board import home_of
from treadle.store.tasks.editing import Editing
from treadle.store.tasks.reading import Reading
from treadle.store.tasks.records import (
    TEXT_BYTES,
    Details,
    Link,
    Step,
    Wanted,
    number_of,
    require_size,
)

_EDITABLE = (*messages.DETAILS, "assignee_agent_id", "parent_id", "status")
_UNCHECKED = "The task is closed. Its acceptance criteria were not checked."


class TaskRpcs(BoardRpcs):
    async def CreateTask(self, request: pb.CreateTaskRequest, call: Call) -> pb.CreateTaskResponse:
        task, names = request.task, messages.set_fields(request.task)
        messages.warn_unused(call, names, (*_EDITABLE, "board_id", "owner_agent_id"))
        author = await self._agent(call, task.owner_agent_id)
        assignee = await self._agent(call, task.assignee_agent_id)
        step = Step(
            Details(**messages.details_in(task, messages.DETAILS), author=author, assignee=assignee)
        )
        parent, home = messages.optional_number(task.parent_id), "default"
        if author and not (task.board_id or parent):
            home = home_of((await self._visit(call, author)).spec)

        def create(editing: Editing) -> pb.Task:
            board = task.board_id or (editing.task(parent).board if parent else home)
            (made,) = editing.add(board, [step], parent)
            if messages.word(task, "status") not in ("", "open"):
                made = editing.move(made.number, messages.status_in(task, "status"))
            return messages.task_message(made)

        return pb.CreateTaskResponse(task=await self._store.write(call.owner, create, author))

    async def GetTask(self, request: pb.GetTaskRequest, call: Call) -> pb.GetTaskResponse:
        def get(reading: Reading) -> pb.GetTaskResponse:
            task = reading.task(number := number_of(request.task_id))
            above = [Link(number, task.parent, "parent_child")] if task.parent else []
            below = [Link(child, number, "parent_child") for child in task.children]
            return pb.GetTaskResponse(
                task=messages.task_message(task),
                dependencies=map(messages.link_message, reading.links_from(number) + above),
                dependents=map(messages.link_message, reading.links_to(number) + below),
            )

        return await self._store.read(call.owner, get)

    async def UpdateTask(self, request: pb.UpdateTaskRequest, call: Call) -> pb.UpdateTaskResponse:
        task, number = request.task, number_of(request.task.id)
        for name in sorted({*request.update_mask} - {*_EDITABLE}):
            raise invalid(f'update_mask has "{shorten(name, 60)}". Use: {", ".join(_EDITABLE)}.')
        before = messages.task_message(await self._store.read(call.owner, lambda r: r.task(number)))
        # A task that was read may be sent back whole, with a field or two changed.
        names = list(request.update_mask) or [
            name
            for name in messages.set_fields(task)
            if getattr(task, name) != getattr(before, name)
        ]
        messages.warn_unused(call, names, (*_EDITABLE, "id", "updated_at"))
        changes = messages.details_in(task, names)
        if "assignee_agent_id" in names:
            changes["assignee"] = await self._agent(call, task.assignee_agent_id)

        def update(editing: Editing) -> pb.Task:
            now = editing.edit(number, changes)
            if "parent_id" in names:
                now = editing.adopt(number, messages.optional_number(task.parent_id))
            if "status" in names and (status := messages.status_in(task, "status")) != now.status:
                now = editing.move(number, status)
            return messages.task_message(now)

        return pb.UpdateTaskResponse(task=await self._store.write(call.owner, update))

    async def DeleteTask(self, request: pb.DeleteTaskRequest, call: Call) -> pb.DeleteTaskResponse:
        number = number_of(request.task_id)
        call.target = f"task=t{number}"
        await self._store.write(call.owner, lambda editing: editing.delete(number))
        removal = self._engine.sessions.store.removal
        removal.note_remains()
        await removal.clear_wal()
        return pb.DeleteTaskResponse()

    async def ListTasks(self, request: pb.ListTasksRequest, call: Call) -> pb.ListTasksResponse:
        limit = page_size(request.limit, request.offset)
        wanted = Wanted(
            request.board_id,
            messages.word(request, "status"),
            messages.word(request, "priority"),
            category=messages.word(request, "category"),
            assignee=await self._agent(call, request.assignee_agent_id),
            parent=messages.optional_number(request.parent_id),
            words=request.query,
        )

        def page(reading: Reading) -> pb.ListTasksResponse:
            tasks = map(messages.task_message, reading.page(wanted, limit, request.offset))
            return pb.ListTasksResponse(tasks=page_of(tasks), total_count=reading.count(wanted))

        return await self._store.read(call.owner, page)

    async def ClaimTask(self, request: pb.ClaimTaskRequest, call: Call) -> pb.ClaimTaskResponse:
        number, session = number_of(request.task_id), 0
        agent = await self._agent(call, request.agent_id)
        if request.session_id:
            record = await self._engine.sessions.get(call.session(request.session_id))
            session, agent = record.number, agent or self._engine.registry.name_of(record.agent_id)

        def claim(editing: Editing) -> pb.ClaimTaskResponse:
            why = ""
            try:
                editing.claim(number, session)
            except TreadleError as error:  # it has written nothing
                if error.code is not Code.FAILED_PRECONDITION:
                    raise
                why = error.message
            task = messages.task_message(editing.task(number))
            return pb.ClaimTaskResponse(task=task, success=not why, error=why)

        return await self._store.write(call.owner, claim, agent)

    async def ReleaseTask(
        self, request: pb.ReleaseTaskRequest, call: Call
    ) -> pb.ReleaseTaskResponse:
        number = number_of(request.task_id)
        task = await self._store.write(call.owner, lambda e: e.release(number, request.session_id))
        return pb.ReleaseTaskResponse(task=messages.task_message(task))

    async def CloseTask(self, request: pb.CloseTaskRequest, call: Call) -> pb.CloseTaskResponse:
        require_size(TEXT_BYTES, output=request.output)

        def close(editing: Editing) -> pb.CloseTaskResponse:
            task = editing.move(number_of(request.task_id), "done", request.close_reason)
            if request.output:
                metadata = task.details.metadata | {"output": request.output}
                task = editing.edit(task.number, {"metadata": metadata})
            has_criteria = bool(task.details.acceptance_criteria)
            return pb.CloseTaskResponse(
                task=messages.task_message(task),
                validation_passed=not has_criteria,
                validation_feedback=_UNCHECKED if has_criteria else "",
            )

        return await self._store.write(call.owner, close)

    async def TransitionTask(
        self, request: pb.TransitionTaskRequest, call: Call
    ) -> pb.TransitionTaskResponse:
        number, status = number_of(request.task_id), messages.status_in(request, "new_status")
        if request.reason and status in ("open", "in_progress"):
            call.warn(f"reason has no effect on a task that becomes {status}")
        task = await self._store.write(call.owner, lambda e: e.move(number, status, request.reason))
        return pb.TransitionTaskResponse(task=messages.task_message(task))

    async def AddDependency(
        self, request: pb.AddTaskDependencyRequest, call: Call
    ) -> pb.AddTaskDependencyResponse:
        link = messages.link_in(request.dependency, call)
        made = await self._store.write(call.owner, lambda editing: editing.link(link))
        return pb.AddTaskDependencyResponse(dependency=messages.link_message(made))

    async def RemoveDependency(
        self, request: pb.RemoveTaskDependencyRequest, call: Call
    ) -> pb.RemoveTaskDependencyResponse:
        number, other = number_of(request.from_task_id), number_of(request.to_task_id)
        call.target = f"task=t{number} other=t{other}"
        await self._store.write(call.owner, lambda editing: editing.unlink(number, other))
        return pb.RemoveTaskDependencyResponse()
