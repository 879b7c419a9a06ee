"""treadle.v1.DeploymentService."""

import posixpath
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import asdict

from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.api.rpcs.calls import REPLY_BYTES, Call, page_of, page_size, require_not_negative
from treadle.core.errors import Code, TreadleError
from treadle.core.records import turn_id
from treadle.core.text import clip_bytes, shorten, well_formed
from treadle.registry.history import previous
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.releasing.releases import Diff
from treadle.runtime.releasing.replay import Replay, Take
from treadle.spec.problems import Problem
from treadle.spec.yaml_file import YAML_SUFFIXES

_MOST_FILES = 1_000
_PROBLEMS_SHOWN, _PROBLEM_BYTES = 100, 5_000
_DEFAULT_TURNS, _MOST_TURNS = 20, 500
_TEXT_SHOWN, _ARGUMENTS_SHOWN, _CALLS_SHOWN = 100_000, 2_000, 100


class DeploymentRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry, self._releases = engine, engine.registry, engine.releases

    async def GetDeployment(
        self, request: pb.GetDeploymentRequest, call: Call
    ) -> pb.GetDeploymentResponse:
        await self._registry.catch_up_with_replicas()
        slot = self._registry.find(request.agent)
        return pb.GetDeploymentResponse(deployment=await self._described(slot))

    async def ListRevisions(
        self, request: pb.ListRevisionsRequest, call: Call
    ) -> pb.ListRevisionsResponse:
        limit, slot = (
            page_size(request.limit, request.offset),
            self._registry.find(request.agent),
        )
        events = (await self._releases.store.events(slot.id))[::-1][request.offset :][:limit]
        return pb.ListRevisionsResponse(
            events=page_of(
                pb.RevisionEvent(revision=e.revision, event=e.kind, at=e.at, by=e.by, note=e.note)
                for e in events
            )
        )

    async def DiffRevisions(
        self, request: pb.DiffRevisionsRequest, call: Call
    ) -> pb.DiffRevisionsResponse:
        diff = await self._releases.diff(request.agent, request.from_revision, request.to_revision)
        return pb.DiffRevisionsResponse(diff=_diff(diff))

    async def RollBackAgent(
        self, request: pb.RollBackAgentRequest, call: Call
    ) -> pb.RollBackAgentResponse:
        slot = await self._releases.roll_back(request.agent, request.revision, call.caller.user)
        call.target = slot.record.revision[:12] if slot.record else ""
        return pb.RollBackAgentResponse(deployment=await self._described(slot))

    async def PromoteAgent(
        self, request: pb.PromoteAgentRequest, call: Call
    ) -> pb.PromoteAgentResponse:
        slot = await self._releases.promote(request.agent, request.revision, call.caller.user)
        return pb.PromoteAgentResponse(deployment=await self._described(slot))

    async def PlanAgent(self, request: pb.PlanAgentRequest, call: Call) -> pb.PlanAgentResponse:
        plan = await self._registry.plan(_files(request.files))
        reply = pb.PlanAgentResponse(
            paths=sorted(map(well_formed, plan.paths)),
            errors=_worded([each for each in plan.problems if not each.is_warning]),
            warnings=_worded([each for each in plan.problems if each.is_warning]),
        )
        if plan.built:
            reply.name = plan.built.name
            reply.diff.CopyFrom(_diff(await self._releases.diff_from_live(plan.built)))
        return reply

    async def ApplyAgent(self, request: pb.ApplyAgentRequest, call: Call) -> pb.ApplyAgentResponse:
        slot = await self._registry.apply(_files(request.files), call.caller.user)
        assert slot.record is not None
        revision = slot.record.candidate or slot.record.revision
        call.target = f"{slot.name} {revision[:12]}"
        return pb.ApplyAgentResponse(revision=revision, deployment=await self._described(slot))

    async def ReplayTurns(
        self, request: pb.ReplayTurnsRequest, call: Call
    ) -> AsyncGenerator[pb.ReplayTurnsResponse, None]:
        require_not_negative(last=request.last)
        if request.last > _MOST_TURNS:
            raise TreadleError(
                Code.INVALID_ARGUMENT, f"A replay takes at most {_MOST_TURNS} turns."
            )
        built = (await self._registry.plan(_files(request.files))).require_built()
        call.target = built.name
        replay = Replay(self._engine.trials, self._engine.sessions.store, built)
        turns, usage, cost = await replay.estimate(request.last or _DEFAULT_TURNS)
        yield pb.ReplayTurnsResponse(
            estimate=pb.ReplayEstimate(
                agent=built.name,
                revision=built.revision.digest,
                model=built.agent.model.label,
                turns=len(turns),
                tokens=usage.total,
                cost_usd=cost,
            )
        )
        async with aclosing(replay.run([] if request.estimate_only else turns)) as replayed:
            async for turn, question, before, after in replayed:
                yield pb.ReplayTurnsResponse(
                    turn=pb.ReplayedTurn(
                        user=turn.session.owner,
                        turn_id=turn_id(turn.session.id, turn.number),
                        question=shorten(question, _TEXT_SHOWN),
                        before=_take(before),
                        after=_take(after),
                    )
                )

    async def _described(self, slot: Slot[Deployment]) -> pb.Deployment:
        errors = _worded(list(dict.fromkeys((*slot.errors, *slot.broken))))
        described = pb.Deployment(agent_id=slot.id, name=slot.name, errors=errors)
        if not (slot.is_deployed and (record := slot.record)):
            return described
        described.MergeFrom(
            pb.Deployment(
                live=record.revision,
                disk=record.disk_revision,
                source=record.source,
                candidate=record.candidate,
                stage=record.stage,
                note=record.note or slot.delay or slot.doubt,
                previous=previous(await self._releases.store.events(slot.id), record.revision),
                stopped=record.stopped,
            )
        )
        if built := slot.candidate if record.candidate else slot.live:
            results = await self._releases.gatekeeper.results(built)
            described.checks.extend(page_of(pb.CheckResult(**asdict(each)) for each in results))
        if built and record.stage == "canary" and (spec := built.definition.spec.rollout):
            new, live = (
                pb.Traffic(**t._asdict()) for t in await self._releases.canaries.traffic(record)
            )
            canary = pb.Canary(share=spec.share, min_turns=spec.min_turns, candidate=new, live=live)
            described.canary.CopyFrom(canary)
        return described


def _files(files: Sequence[pb.AgentFile]) -> dict[str, bytes]:
    if not 0 < len(files) <= _MOST_FILES or not files[0].path.lower().endswith(YAML_SUFFIXES):
        message = f"Send 1 to {_MOST_FILES:,} files, of which the first is the agent's .yaml file."
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    for path in (file.path for file in files):
        is_plain = path == posixpath.normpath(path) and path.isprintable() and "\\" not in path
        if not is_plain or any(part[:1] in ("", ".") for part in path.split("/")):
            message = f'"{path[:200]}" is no path in a project. Write it as agents/NAME.yaml is.'
            raise TreadleError(Code.INVALID_ARGUMENT, message)
    return {file.path: file.content for file in files}


def _worded(problems: Sequence[Problem]) -> list[str]:
    shown, more = problems[:_PROBLEMS_SHOWN], len(problems) - _PROBLEMS_SHOWN
    lines = [_fitted(str(each), _PROBLEM_BYTES) for each in shown]
    return [*lines, f"{more:,} more are left out."] if more > 0 else lines


def _diff(diff: Diff) -> pb.Diff:
    room = REPLY_BYTES // 2 // max(len(diff.files), 1)
    return pb.Diff(
        from_revision=diff.before,
        to_revision=diff.after,
        files=[
            pb.FileDiff(path=each.path, change=each.change, diff=_fitted(each.diff, room))
            for each in diff.files
        ],
        widenings=map(well_formed, diff.widenings),
    )


def _fitted(text: str, room: int) -> str:
    kept = clip_bytes(well_formed(text), room)
    return kept if len(kept) == len(text) else f"{kept}\n(The rest is left out.)"


def _take(take: Take) -> pb.Take:
    return pb.Take(
        revision=take.revision,
        answer=shorten(take.answer, _TEXT_SHOWN),
        calls=[
            pb.ReplayedCall(name=each.name, arguments=shorten(each.arguments, _ARGUMENTS_SHOWN))
            for each in take.calls[:_CALLS_SHOWN]
        ],
        tokens=take.usage.total,
        cost_usd=take.cost,
        seconds=take.seconds,
        error=take.error,
    )
