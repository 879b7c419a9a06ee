"""A workflow as a flowchart."""

import re
from itertools import pairwise

from treadle.spec import council, flows
from treadle.spec.workflow import Flow, Workflow

_UNSAFE = re.compile(r"[^\w .,:/?-]")


def mermaid(workflow: Workflow) -> str:
    chart = _Chart()
    start = chart.node("start", "([{}])")
    first, last = chart.draw(workflow.flow)
    chart.link([start], first)
    chart.link(last, [chart.node("result", "([{}])")])
    return "\n".join(["flowchart TD", *(f"    {line}" for line in chart.lines)]) + "\n"


class _Chart:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._nodes = 0

    def node(self, label: str, shape: str = "[{}]") -> str:
        self._nodes += 1
        self.lines.append(f"n{self._nodes}{shape.format(_quoted(label))}")
        return f"n{self._nodes}"

    def link(
        self, sources: list[str], targets: list[str], label: str = "", arrow: str = "-->"
    ) -> None:
        labelled = f"{arrow}|{_quoted(label)}|" if label else arrow
        self.lines.append(f"{' & '.join(sources)} {labelled} {' & '.join(targets)}")

    def draw(self, flow: Flow) -> tuple[list[str], list[str]]:
        """Returns the nodes by which it is entered and left."""
        match keys := flow.keys:
            case flows.PipelineSpec():
                return self._pipeline(keys, None)
            case flows.IterativeSpec():
                return self._pipeline(keys.pipeline, keys if keys.restart_policy.enabled else None)
            case flows.ConditionalSpec():
                return self._conditional(keys, flow)
            case flows.ParallelSpec():
                return self._meeting([task.agent_id for task in keys.tasks], keys.merge_strategy)
            case flows.ForkJoinSpec():
                return self._meeting(list(keys.agent_ids), keys.merge_strategy)
            case flows.PairSpec():
                return self._exchange(keys.driver_agent_id, keys.navigator_agent_id, "review")
            case flows.TeachingSpec():
                return self._exchange(keys.teacher_agent_id, keys.student_agent_id, "answer")
            case council.DebateSpec():
                members = list(map(self.node, keys.agent_ids))
                end = self._rounds(members, "debate", keys.rounds)
                return members, self._then(end, "moderator", keys.moderator_agent_id)
            case council.SwarmSpec():
                members, end = self._meeting(list(keys.agent_ids), keys.strategy)
                return members, self._then(end, "judge of ties", keys.judge_agent_id)
        assert isinstance(keys, council.CouncilSpec)
        return self._council(keys)

    def _pipeline(
        self, keys: flows.PipelineSpec, loop: flows.IterativeSpec | None
    ) -> tuple[list[str], list[str]]:
        way, earlier = [], dict[str, str]()
        for stage in keys.stages:
            way.append(node := self.node(stage.agent_id))
            if loop and (stage.agent_id in loop.restart_triggers or not loop.restart_triggers):
                for agent in loop.restart_policy.restartable_stages or list(earlier):
                    if agent in earlier:
                        self.link([node], [earlier[agent]], "restart", "-.->")
            earlier[stage.agent_id] = node
            if gate := stage.hitl_gate:
                way.append(self.node("a person approves", "{{{}}}"))
                self.link(
                    way[-1:],
                    [earlier[gate.revise_target_stage_id or stage.agent_id]],
                    "revise",
                    "-.->",
                )
        for source, target in pairwise(way):
            self.link([source], [target])
        return way[:1], way[-1:]

    def _conditional(self, keys: flows.ConditionalSpec, flow: Flow) -> tuple[list[str], list[str]]:
        choice, exits = [self.node(keys.condition_agent_id, "{{{}}}")], []
        for label, branch in (*flow.branches.items(), ("otherwise", flow.default_branch)):
            if branch:
                first, last = self.draw(branch)
                self.link(choice, first, label)
                exits += last
        return choice, exits

    def _meeting(self, agents: list[str], then: str) -> tuple[list[str], list[str]]:
        members, end = list(map(self.node, agents)), [self.node(then, "[[{}]]")]
        self.link(members, end)
        return members, end

    def _exchange(self, first: str, second: str, reply: str) -> tuple[list[str], list[str]]:
        one, other = [self.node(first)], [self.node(second)]
        self.link(one, other)
        self.link(other, one, reply, "-.->")
        return one, other

    def _council(self, keys: council.CouncilSpec) -> tuple[list[str], list[str]]:
        seats = {
            each.called: self.node(each.called, "{{{}}}" if each.person else "[{}]")
            for each in keys.members
        }
        for member in keys.members:
            if seen := [seats[name] for name in member.sees if name in seats]:
                self.link(seen, [seats[member.called]], "seen by", "-.->")
        members = list(seats.values())
        end = self._rounds(members, keys.protocol, keys.rounds, keys.convergence.judge_agent_id)
        return members, self._then(end, "facilitator", keys.facilitator_agent_id)

    def _rounds(self, members: list[str], label: str, rounds: int, judge: str = "") -> list[str]:
        self.link(members, end := [self.node(label, "[[{}]]")])
        end = self._then(end, "judge", judge)
        if rounds > 1:
            self.link(end, members, f"up to {rounds} rounds", "-.->")
        return end

    def _then(self, end: list[str], office: str, agent: str) -> list[str]:
        if agent:
            self.link(end, end := [self.node(f"{office}: {agent}")])
        return end


def _quoted(text: str) -> str:
    return '"{}"'.format(_UNSAFE.sub(lambda found: f"#{ord(found[0])};", text))
