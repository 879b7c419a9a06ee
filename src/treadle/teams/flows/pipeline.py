"""Stages in order, which a person or a later stage may send back."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.core.errors import Code
from treadle.core.tool import parse_arguments
from treadle.core.tool_names import GATE_TOOL
from treadle.spec.flows import GateSpec, IterativeSpec, PipelineSpec, StageSpec
from treadle.spec.workflow import PLACEHOLDER
from treadle.teams.flows.checking import Answer, checked, is_fatal
from treadle.teams.run import Outcome, Run, failure_of, result_of
from treadle.tools.function import tool

RESTART_TOOL = "publish_restart_request"
_AS_VERDICT = {
    **dict.fromkeys(("y", "yes", "ok", "approve", "approved"), "approved"),
    **dict.fromkeys(("n", "no", "deny", "denied", "reject", "rejected"), "denied"),
}


@tool(read_only=True)
async def publish_restart_request(
    target_stage_id: str, reason: str, parameters: dict[str, Any] | None = None
) -> str:
    """Send the workflow back to an earlier stage once you have answered, with what to do better."""
    return "Noted. Now finish your answer."


async def pipeline(run: Run, keys: PipelineSpec) -> Outcome:
    return await _Line(run, keys, None).follow()


async def iterative(run: Run, keys: IterativeSpec) -> Outcome:
    return await _Line(run, keys.pipeline, keys if keys.restart_policy.enabled else None).follow()


class _SentBack(NamedTuple):
    stage: int
    feedback: str
    keeps_outputs: bool = False


@dataclass
class _Line:
    run: Run
    keys: PipelineSpec
    loop: IterativeSpec | None
    outputs: dict[int, str] = field(default_factory=dict)  # the latest of each stage
    results: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    visits: Counter[int] = field(default_factory=Counter)
    revisions: Counter[int] = field(default_factory=Counter)
    iterations: int = 1

    async def follow(self) -> Outcome:
        at, feedback, stages = 0, "", self.keys.stages
        while at < len(stages):
            self.visits[at] += 1
            step = f"stage-{at + 1}" + (f".{self.visits[at]}" if self.visits[at] > 1 else "")
            filled = self._placeholders(at, feedback)
            answer = await self._take(step, at, filled)
            self.outputs[at] = answer.text
            self.results.append(result_of(answer.done, metadata={"stage": str(at + 1)}))
            back = await self._restart(step, at, answer) or await self._gate(step, at, filled)
            if back is None:
                await self._share(step, at)
                at, feedback = at + 1, ""
                continue
            at, feedback = (
                back.stage,
                f"{back.feedback}\n\nYour last answer was:\n{self.outputs[back.stage]}",
            )
            if not back.keeps_outputs:
                self.outputs = {index: text for index, text in self.outputs.items() if index < at}
        metadata = {"stage_count": len(stages), "pass_full_history": self.keys.pass_full_history}
        more: dict[str, object] = {"iterations": self.iterations} if self.loop else {}
        more |= {"validation_warnings": "; ".join(self.warnings)} if self.warnings else {}
        return Outcome(self.outputs[len(stages) - 1], self.results, {**metadata, **more})

    def _placeholders(self, at: int, feedback: str) -> dict[str, str]:
        stages, outputs = self.keys.stages, sorted(self.outputs.items())
        context = {
            f"stage-{n + 1}": {"agent_id": stages[n].agent_id, "output": text}
            for n, text in outputs
        }
        return {
            "previous": self.outputs[at - 1] if at else self.run.fill(self.keys.initial_prompt),
            "history": "\n\n".join(f"Stage {n + 1} output:\n{text}" for n, text in outputs),
            "structured_context": json.dumps(context, ensure_ascii=False),
            "revision_feedback": feedback,
        }

    async def _take(self, step: str, at: int, filled: dict[str, str]) -> Answer:
        stage, policy = self.keys.stages[at], self.keys.stages[at].policy
        if self.loop and not policy.retry_policy.max_retries:
            retries = {"max_retries": self.loop.restart_policy.max_validation_retries}
            policy = policy.model_copy(
                update={"retry_policy": policy.retry_policy.model_copy(update=retries)}
            )
        prompt, targets = self._prompt(stage, filled), self._targets(at)
        if targets:
            prompt += f"\n\nTo have work redone, call {RESTART_TOOL} for: {', '.join(targets)}."
        terms = {"seat": f"stage-{at + 1}", "lent_tools": (RESTART_TOOL,) if targets else ()}
        answer = await checked(self.run, step, stage.agent_id, prompt, policy, **terms)
        if answer.done.error:
            raise failure_of(answer.done)
        if is_fatal(answer, policy.retry_policy):
            raise self.run.failure(step, f"{stage.agent_id}'s answer is of no use: {answer.flaw}")
        self.warnings += [f"{step}: {answer.flaw}"] if answer.flaw else []
        return answer

    def _prompt(self, stage: StageSpec, filled: dict[str, str]) -> str:
        used, parts = (
            PLACEHOLDER.findall(stage.prompt_template),
            [self.run.fill(stage.prompt_template, **filled)],
        )
        if self.keys.pass_full_history and not {"previous", "history"}.intersection(used):
            parts.append(filled["history"])
        if "revision_feedback" not in used:
            parts.append(filled["revision_feedback"])
        return "\n\n".join(filter(None, parts))

    def _targets(self, at: int) -> dict[str, int]:
        """The stages that this one may send the run back to, by their agents."""
        stages, loop = self.keys.stages, self.loop
        if not loop or (loop.restart_triggers and stages[at].agent_id not in loop.restart_triggers):
            return {}
        allowed = loop.restart_policy.restartable_stages
        earlier = {stage.agent_id: index for index, stage in enumerate(stages[:at])}
        return {agent: index for agent, index in earlier.items() if agent in allowed or not allowed}

    async def _share(self, step: str, at: int) -> None:
        key, is_last = f"stage-{at + 1}-output", at == len(self.keys.stages) - 1
        if not is_last and (why := await self.run.share(f"{step}/shared", key, self.outputs[at])):
            self.warnings.append(f"{step}: its output is not in shared memory. {why}")

    async def _restart(self, step: str, at: int, answer: Answer) -> _SentBack | None:
        if not (self.loop and (called := answer.done.lent_calls.get(RESTART_TOOL))):
            return None
        asked, policy = parse_arguments(called), self.loop.restart_policy
        if (target := self._targets(at).get(asked["target_stage_id"])) is None:
            self.warnings.append(f"{step}: it asked to restart a stage that cannot be")
            return None
        if self.iterations == self.loop.max_iterations:
            why = f"it asks for a restart, and max_iterations is {self.iterations}."
            raise self.run.failure(step, why, Code.RESOURCE_EXHAUSTED)
        self.iterations += 1
        if policy.reset_shared_memory:
            await self.run.clear_shared(f"{step}/cleared")
        await self.run.pause(f"{step}/cooldown", policy.cooldown_seconds)
        more = f" {json.dumps(asked['parameters'])}" if asked.get("parameters") else ""
        feedback = f"{answer.done.agent} sends this back: {asked['reason']}{more}"
        return _SentBack(target, feedback, policy.preserve_outputs)

    async def _gate(self, step: str, at: int, filled: dict[str, str]) -> _SentBack | None:
        if (gate := self.keys.stages[at].hitl_gate) is None:
            return None
        step, question = (
            f"{step}/gate",
            self.run.fill(gate.prompt_template, **filled, output=self.outputs[at]),
        )
        decision = await self.run.ask_person(
            step, GATE_TOOL, question, gate.timeout_seconds, gate.request_type
        )
        verdict: str = gate.on_timeout if decision.verdict == "expired" else decision.verdict
        if verdict == "answered":  # some clients can only send text
            verdict = _AS_VERDICT.get(decision.text.strip(" \n.!").lower(), verdict)
        if verdict in ("approved", "approve"):
            return None
        if verdict == "answered" and self.revisions[at] < gate.max_revisions:
            self.revisions[at] += 1
            return _SentBack(
                self._revised(gate, at), f"A reviewer asks for changes: {decision.text}"
            )
        if verdict == "answered":
            why = f"it was sent back again, and max_revisions is {gate.max_revisions}."
            raise self.run.failure(step, why, Code.RESOURCE_EXHAUSTED, "gate_rejected")
        if verdict == "fail":
            why = f"nobody decided within {gate.timeout_seconds} s."
            raise self.run.failure(step, why, Code.DEADLINE_EXCEEDED, "gate_expired")
        who = "nobody approved it in time" if verdict == "reject" else f"{decision.by} rejected it"
        raise self.run.failure(step, f"{who}. {decision.text}".strip(), cause="gate_rejected")

    def _revised(self, gate: GateSpec, at: int) -> int:
        agents = [stage.agent_id for stage in self.keys.stages[: at + 1]]
        target = gate.revise_target_stage_id or agents[at]
        return max(index for index, agent in enumerate(agents) if agent == target)
