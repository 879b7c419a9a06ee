"""The agent RPCs, and ListTools."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path

from treadle._proto.loom.v1 import agent_pb2 as pb
from treadle._proto.loom.v1 import tool_pb2
from treadle._proto.treadle.v1 import agents_pb2
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.agent_config import from_spec, to_file
from treadle.api.rpcs.calls import REPLY_BYTES, Call, page_of, require_not_negative
from treadle.context.conversation import Conversation
from treadle.core.entries import Ended
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import clip_bytes
from treadle.knowledge.skills.skills import Skills
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.runtime import end_turns
from treadle.store.counting import AgentCounts

_SENT_FILE = "config.yaml"
_STATUSES = ("initializing", "running", "stopped", "error")
_TEXT_BYTES = 32 * 1024
_STOPPED = Ended("cancelled", Code.ABORTED, "The agent was stopped during the turn.")


class AgentRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, engine.registry

    async def ListAgents(self, request: pb.ListAgentsRequest, call: Call) -> pb.ListAgentsResponse:
        require_not_negative(page_size=request.page_size)
        status = request.status_filter.lower()
        if status not in ("", *_STATUSES):
            message = f"status_filter must be one of: {', '.join(_STATUSES)}."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        counts = await self._engine.sessions.store.counts_by_agent()
        slots = [slot for slot in self._usable(call) if status in ("", slot.status)]
        describe = _info if call.caller.has("operator") else _public_info
        rest = [slot for slot in slots if slot.name > request.page_token]
        page = list(page_of(describe(slot, counts) for slot in rest[: request.page_size or None]))
        token = page[-1].name if len(page) < len(rest) else ""
        return pb.ListAgentsResponse(agents=page, next_page_token=token, total_count=len(slots))

    async def GetAgent(self, request: pb.GetAgentRequest, call: Call) -> pb.AgentInfo:
        slot = self._registry.find(
            request.agent_id and await agent_for(self._engine, call, request.agent_id)
        )
        if call.caller.has("operator"):
            return await self._described(slot, call)
        return _public_info(slot, {})

    async def CreateAgentFromConfig(
        self, request: pb.CreateAgentRequest, call: Call
    ) -> pb.AgentInfo:
        if request.config_path:
            files = {
                Path(request.config_path).name: await self._registry.read_file(request.config_path)
            }
        elif request.HasField("config"):
            files = {_SENT_FILE: await in_daemon_thread(lambda: to_file(request.config))}
        else:
            raise TreadleError(Code.INVALID_ARGUMENT, "Give config or config_path.")
        return await self._described(
            await self._registry.apply(files, call.caller.user, _is_new), call
        )

    async def StartAgent(self, request: pb.StartAgentRequest, call: Call) -> pb.AgentInfo:
        return await self._described(
            await self._registry.set_flags(request.agent_id, stopped=False), call
        )

    async def StopAgent(self, request: pb.StopAgentRequest, call: Call) -> pb.AgentInfo:
        require_not_negative(timeout_seconds=request.timeout_seconds)
        slot = await self._registry.set_flags(request.agent_id, stopped=True)
        if request.timeout_seconds:
            turns = await self._engine.runtime.turns_of(slot.id)
            await end_turns(turns, _STOPPED, after_seconds=request.timeout_seconds)
        return await self._described(slot, call)

    async def DeleteAgent(
        self, request: pb.DeleteAgentRequest, call: Call
    ) -> pb.DeleteAgentResponse:
        slot = self._registry.find(request.agent_id)
        if slot.status == "running" and not request.force:
            message = f'The agent "{slot.name}" is running. Stop it first, or set force.'
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        await self._registry.set_flags(slot.id, retired=True, stopped=False)
        if slot.record and slot.record.source:
            call.warn("the agent's file remains, and changing it brings the agent back")
        return pb.DeleteAgentResponse(success=True, agent_id=slot.id)

    async def ReloadAgent(self, request: pb.ReloadAgentRequest, call: Call) -> pb.AgentInfo:
        if request.reload_from_file == request.HasField("config") or not request.agent_id:
            message = "Give agent_id, and either config or reload_from_file."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        if request.reload_from_file:
            await self._registry.reload(request.agent_id)
        else:
            request.config.name = request.config.name or self._registry.find(request.agent_id).name
            data = await in_daemon_thread(lambda: to_file(request.config))

            def is_that_agent(slot: Slot[Deployment]) -> None:
                if (name := self._registry.find(request.agent_id).name) != slot.name:
                    message = f'The config is for "{slot.name}", but the agent is "{name}".'
                    raise TreadleError(Code.INVALID_ARGUMENT, message)
                if slot.live and ((spec := slot.live.definition.spec).checks or spec.rollout):
                    call.warn("an AgentConfig holds no checks and no rollout; use `treadle apply`")

            await self._registry.apply({_SENT_FILE: data}, call.caller.user, is_that_agent)
        return await self._described(self._registry.find(request.agent_id), call)

    async def ExportAgent(
        self, request: agents_pb2.ExportAgentRequest, call: Call
    ) -> AsyncGenerator[agents_pb2.ExportAgentResponse, None]:
        revision = await self._registry.revision(request.agent)
        for path in sorted(revision.files, key=lambda path: path != revision.entry):
            yield agents_pb2.ExportAgentResponse(
                revision=revision.digest, path=path, content=revision.files[path]
            )

    async def ListTools(
        self, request: tool_pb2.ListToolsRequest, call: Call
    ) -> tool_pb2.ListToolsResponse:
        if request.backend:
            call.warn("backend has no effect: every agent's tools are listed")
        distinct = set()
        for built in filter(None, (slot.live for slot in self._usable(call))):
            with suppress(TreadleError):  # its own turns say why
                await built.agent.current()
            agent = built.agent.latest
            shown = agent.frame_for(Conversation()).tools
            for schema in (*shown, *agent.kit.deferred.values()):
                distinct.add((schema.name, schema.description, json.dumps(schema.parameters)))
        tools = (
            tool_pb2.ToolDefinition(name=name, description=description, input_schema_json=schema)
            for name, description, schema in sorted(distinct)
        )
        return tool_pb2.ListToolsResponse(tools=page_of(tools), total_count=len(distinct))

    def _usable(self, call: Call) -> list[Slot[Deployment]]:
        return [slot for slot in self._registry.listed() if call.caller.may_use(slot.name)]

    async def _described(self, slot: Slot[Deployment], call: Call) -> pb.AgentInfo:
        info = _info(slot, await self._engine.sessions.store.counts_by_agent())
        if slot.live:
            info.config.CopyFrom(from_spec(slot.live.definition.shown))
        if info.ByteSize() > REPLY_BYTES:
            info.ClearField("config")
            call.warn("config is left out, as it is too large for a reply; use ExportAgent")
        return info


def _is_new(slot: Slot[Deployment]) -> None:
    if slot.is_listed:
        raise TreadleError(Code.ALREADY_EXISTS, f'The agent "{slot.name}" already exists.')


def _public_info(slot: Slot[Deployment], _: object) -> pb.AgentInfo:
    """Its prompt, its file's errors and how much others use it are for operators."""
    info = pb.AgentInfo(id=slot.id, name=slot.name, status=slot.status)
    if built := slot.live:
        description, model = built.definition.shown.description, built.agent.model.label
        info.metadata.update(description=description, model=model, revision=built.revision.digest)
    return info


def _info(slot: Slot[Deployment], counts: dict[str, AgentCounts]) -> pb.AgentInfo:
    sessions, messages = counts.get(slot.id, AgentCounts())
    info = pb.AgentInfo(
        id=slot.id,
        name=slot.name,
        status=slot.status,
        error=clip_bytes(slot.error, _TEXT_BYTES),
        active_sessions=sessions,
        total_messages=messages,
        uptime_seconds=int(time.time() - slot.running_since) if slot.status == "running" else 0,
    )
    if built := slot.live:
        shown = built.definition.shown
        info.metadata.update(shown.metadata)
        info.metadata.update(description=shown.description, model=built.agent.model.label)
        bound = skills.bound.values() if (skills := Skills.among(built.agent.faculties)) else ()
        remarks = {
            "commands": " ".join(command for each in bound for command in each.commands),
            "degraded": "\n".join(built.agent.problems()),
            "warnings": "\n".join(map(str, built.warnings)),
        }
        info.metadata.update({k: clip_bytes(v, _TEXT_BYTES) for k, v in remarks.items() if v})
    if record := slot.record:
        info.created_at, info.updated_at = int(record.created_at), int(record.updated_at)
        from_rpc = built.revision.from_rpc if (built := slot.live or slot.candidate) else False
        info.metadata.update(revision=record.revision, source="rpc" if from_rpc else record.source)
        if record.candidate:
            info.metadata.update(candidate=record.candidate, stage=record.stage)
        if record.disk_revision not in ("", record.revision, record.candidate):
            info.metadata.update(disk_revision=record.disk_revision)
    return info
