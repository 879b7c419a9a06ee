"""Loom's nine schedule RPCs, and treadle.v1.ScheduleService."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from google.protobuf.empty_pb2 import Empty
from msgspec.structs import replace

from treadle._proto.loom.v1 import schedule_pb2 as pb
from treadle._proto.loom.v1.workflow_pattern_pb2 import WorkflowPattern
from treadle._proto.loom.v1.workflow_pb2 import ExecuteWorkflowResponse
from treadle._proto.treadle.v1 import schedules_pb2 as ours
from treadle.api.rpcs.calls import REPLY_BYTES, Call, page_size, require_not_negative
from treadle.api.rpcs.questions import require_usable
from treadle.api.rpcs.schedules import messages
from treadle.api.rpcs.schedules.access import ScheduleAccess, missing
from treadle.api.rpcs.workflows.access import inline_for, saved_for
from treadle.api.rpcs.workflows.pattern import from_flow
from treadle.core.errors import Code, TreadleError
from treadle.core.records import digest_of
from treadle.core.schedules import Schedule, Terms
from treadle.core.tasks import in_daemon_thread
from treadle.registry.directory import INLINE
from treadle.runtime.engine import Engine
from treadle.spec.schedule import VARIABLE_BYTES, size_of
from treadle.spec.workflow import Workflow
from treadle.teams.runs import Runs
from treadle.teams.schedules import rules
from treadle.teams.schedules.files import afresh
from treadle.teams.workflows import require_variables

_NAME_CHARACTERS = 200
_DEFAULT_TIMES, _MAX_TIMES = 5, 100
_RECENT = 200  # entries in which to look for the latest run


class ScheduleRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._access = engine, ScheduleAccess(engine)
        self._keeper, self._store = self._access.keeper, self._access.keeper.store

    async def ScheduleWorkflow(
        self, request: pb.ScheduleWorkflowRequest, call: Call
    ) -> pb.ScheduleWorkflowResponse:
        await self._access.ready()
        name, most = request.workflow_name, self._engine.spec.scheduler.max_per_user
        require_usable(call.idempotency_key)
        if not (0 < len(name) <= _NAME_CHARACTERS and name.isprintable()):
            message = f"workflow_name needs 1 to {_NAME_CHARACTERS} printable characters."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        if request.metadata:
            call.warn("metadata has no effect")
        key_id, terms = _key_of(call), await self._terms(request.schedule)
        if request.pattern.WhichOneof("pattern"):
            target = {"workflow": name, **await self._inline(call, request.pattern)}
        else:
            agent_id = await saved_for(self._engine, call, name)
            name = self._engine.registry.name_of(agent_id)
            target = {"workflow": name, "agent_id": agent_id, "agents": (name,)}
        unique = repr((call.owner, call.idempotency_key or secrets.token_hex(16))).encode()
        schedule_id = f"rpc-{rules.slug_of(name)}-{digest_of(unique)[:16]}"
        new = afresh(Schedule(schedule_id, "", call.owner, terms=terms, key_id=key_id, **target))
        require_variables(await self._workflow(new), terms.variables)
        stored = await self._store.add(rules.revised(None, new, self._keeper.clock()), most)
        if stored is None:
            message = f"You have {most} schedules already (scheduler.max_per_user). Delete one."
            raise TreadleError(Code.RESOURCE_EXHAUSTED, message)
        if (stored.owner, stored.terms, stored.inline) != (new.owner, new.terms, new.inline):
            message = "This idempotency key was used for another request. Give each its own key."
            raise TreadleError(Code.ALREADY_EXISTS, message, "key_conflict")
        call.target = f"schedule={stored.id[-8:]}"
        self._keeper.changes.fire("")
        return pb.ScheduleWorkflowResponse(schedule_id=stored.id, schedule=await self._loom(stored))

    async def UpdateScheduledWorkflow(
        self, request: pb.UpdateScheduledWorkflowRequest, call: Call
    ) -> pb.ScheduleWorkflowResponse:
        schedule = _not_of_a_file(await self._access.find(call, request.schedule_id))
        changes: dict[str, Any] = {}
        if request.pattern.WhichOneof("pattern"):
            changes |= await self._inline(call, request.pattern)
        if request.HasField("schedule"):
            changes |= {"terms": await self._terms(request.schedule), "is_paused": False}
        if not changes:
            raise TreadleError(Code.INVALID_ARGUMENT, "Give a pattern, a schedule or both.")
        wanted = replace(schedule, **changes, key_id=(key_id := _key_of(call)))
        require_variables(await self._workflow(wanted), wanted.terms.variables)
        stored = await self._change(schedule, lambda old: replace(old, **changes, key_id=key_id))
        return pb.ScheduleWorkflowResponse(schedule_id=stored.id, schedule=await self._loom(stored))

    async def GetScheduledWorkflow(
        self, request: pb.GetScheduledWorkflowRequest, call: Call
    ) -> pb.ScheduledWorkflow:
        return await self._loom(await self._access.find(call, request.schedule_id))

    async def ListScheduledWorkflows(
        self, request: pb.ListScheduledWorkflowsRequest, call: Call
    ) -> pb.ListScheduledWorkflowsResponse:
        page, token = await self._access.page(
            call,
            self._loom,
            request.page_size,
            request.page_token,
            active_only=request.enabled_only,
        )
        return pb.ListScheduledWorkflowsResponse(schedules=page, next_page_token=token)

    async def DeleteScheduledWorkflow(
        self, request: pb.DeleteScheduledWorkflowRequest, call: Call
    ) -> Empty:
        schedule = _not_of_a_file(await self._access.find(call, request.schedule_id))
        await self._store.change(schedule.id, lambda _: None)
        return Empty()

    async def TriggerScheduledWorkflow(
        self, request: pb.TriggerScheduledWorkflowRequest, call: Call
    ) -> ExecuteWorkflowResponse:
        schedule = await self._access.find(call, request.schedule_id)
        require_usable(key := call.idempotency_key)
        if size_of(variables := dict(request.variables)) > VARIABLE_BYTES:
            message = f"variables may take {VARIABLE_BYTES:,} bytes in all."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        firing = await self._keeper.trigger(
            schedule.id, variables, key, skip_if_running=request.skip_if_running
        )
        return ExecuteWorkflowResponse(execution_id=firing.run_id)

    async def PauseSchedule(self, request: pb.PauseScheduleRequest, call: Call) -> Empty:
        schedule = await self._access.find(call, request.schedule_id)
        await self._change(schedule, lambda old: replace(old, is_paused=True))
        return Empty()

    async def ResumeSchedule(self, request: pb.ResumeScheduleRequest, call: Call) -> Empty:
        schedule = await self._access.find(call, request.schedule_id)
        if schedule.source and not (schedule.terms.enabled or schedule.is_paused):
            message = f'The schedule is not enabled. Set "enabled: true" in {schedule.source}.'
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        key_id = "" if schedule.source else _key_of(call)

        def resumed(old: Schedule) -> Schedule:
            terms = old.terms if old.source else replace(old.terms, enabled=True)
            return replace(old, is_paused=False, terms=terms, key_id=key_id)

        await self._change(schedule, resumed)
        return Empty()

    async def GetScheduleHistory(
        self, request: pb.GetScheduleHistoryRequest, call: Call
    ) -> pb.GetScheduleHistoryResponse:
        schedule = await self._access.find(call, request.schedule_id)
        history = await self._store.history(schedule.id, page_size(request.limit, 0))
        return pb.GetScheduleHistoryResponse(executions=map(messages.execution, history))

    async def ListSchedules(
        self, request: ours.ListSchedulesRequest, call: Call
    ) -> ours.ListSchedulesResponse:
        page, token = await self._access.page(
            call, self._ours, request.limit, request.page_token, all_users=request.all_users
        )
        return ours.ListSchedulesResponse(schedules=page, next_page_token=token)

    async def GetSchedule(
        self, request: ours.GetScheduleRequest, call: Call
    ) -> ours.GetScheduleResponse:
        schedule = await self._access.find(call, request.id)
        require_not_negative(times=request.times, history=request.history)
        times, entries = min(request.times or _DEFAULT_TIMES, _MAX_TIMES), request.history
        described = await self._ours(schedule, times, page_size(entries, 0))
        return ours.GetScheduleResponse(schedule=described)

    async def _change(self, schedule: Schedule, change: Callable[[Schedule], Schedule]) -> Schedule:
        now = self._keeper.clock()
        stored = await self._store.change(
            schedule.id, lambda old: old and rules.revised(old, change(old), now)
        )
        if stored is None:
            raise missing(schedule.id)
        self._keeper.changes.fire("")
        return stored

    async def _terms(self, config: pb.ScheduleConfig) -> Terms:
        least = self._engine.spec.scheduler.min_interval_seconds
        return await in_daemon_thread(lambda: messages.terms_in(config, least))

    async def _inline(self, call: Call, pattern: WorkflowPattern) -> dict[str, Any]:
        inline, registry = await inline_for(self._engine, call, pattern), self._engine.registry
        if pattern.workflow_id:
            call.warn("pattern.workflow_id has no effect: set session_mode")
        members = (await Runs(self._engine).read(inline))[0].members
        agents = tuple(registry.find(member).name for member in members)
        return {"agent_id": INLINE, "inline": inline, "agents": agents}

    async def _workflow(self, schedule: Schedule) -> Workflow:
        """Raises TreadleError."""
        runs = Runs(self._engine)
        if schedule.inline:
            return (await runs.read(schedule.inline))[0]
        live = runs.named(schedule.agent_id).live
        assert live and live.definition.workflow
        return live.definition.workflow

    async def _loom(self, schedule: Schedule) -> pb.ScheduledWorkflow:
        message = messages.scheduled_workflow(
            schedule, await self._store.history(schedule.id, _RECENT)
        )
        with suppress(TreadleError):  # its workflow is gone, which its history will say
            pattern = from_flow((await self._workflow(schedule)).flow)
            if 0 < pattern.ByteSize() < REPLY_BYTES // 2:
                message.pattern.CopyFrom(pattern)
        return message

    async def _ours(self, schedule: Schedule, times: int = 1, entries: int = 1) -> ours.Schedule:
        now = self._keeper.clock()
        upcoming = await in_daemon_thread(lambda: rules.upcoming(schedule, times, now))
        return messages.described(
            schedule, upcoming, await self._store.history(schedule.id, entries)
        )


def _key_of(call: Call) -> str:
    """Of a caller who sets a schedule going."""
    if call.caller.via == "anonymous":
        message = "A schedule spends money after the call has ended, so it needs a token."
        raise TreadleError(Code.UNAUTHENTICATED, message)
    return call.caller.key_id


def _not_of_a_file(schedule: Schedule) -> Schedule:
    if schedule.source:
        message = f"The schedule comes from {schedule.source}. Edit that file, or pause it."
        raise TreadleError(Code.FAILED_PRECONDITION, message)
    return schedule
