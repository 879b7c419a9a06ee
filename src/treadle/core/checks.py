"""What the checks of an answer found. Names are a stored format, and the client's values too."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

FINAL_ANSWER, PRESENT_PLAN = "final_answer", "present_plan"
ClaimStatus = Literal["matched", "contradicted", "unsourced"]
StepStatus = Literal["done", "out_of_order", "failed", "skipped", "unchecked"]


@dataclass(frozen=True)
class Claim:
    """A number that an answer states."""

    name: str
    value: str  # as the model wrote it, which shows how it was rounded
    units: str = ""
    source: str = ""


@dataclass(frozen=True)
class CheckedClaim(Claim):
    status: ClaimStatus = "unsourced"
    message: int = 0  # the number of the tool result that `detail` is about
    detail: str = ""

    def __str__(self) -> str:
        said = f"{self.name} = {self.value} {self.units}".rstrip()
        place = f" (msg:{self.message})" if self.message else ""
        return f"{self.status}: {said}; {self.detail}{place}"


@dataclass(frozen=True)
class PlanStep:
    description: str
    tools: tuple[str, ...]
    status: StepStatus


@dataclass(frozen=True)
class PlanReport:
    title: str
    steps: tuple[PlanStep, ...]
    unplanned_tools: tuple[str, ...] = ()


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["pass", "concern", "abstain"]
    reason: str


@dataclass(frozen=True)
class Checks:
    ran: tuple[str, ...] = ()  # of claims, ids, plan and judge
    claims: tuple[CheckedClaim, ...] = ()
    unknown_ids: tuple[str, ...] = ()
    plan: PlanReport | None = None
    judge: Judgement | None = None
    gaps: tuple[str, ...] = ()  # what could not be checked, and why

    @property
    def has_concerns(self) -> bool:
        is_doubted = self.judge is not None and self.judge.verdict == "concern"
        is_wrong = any(claim.status == "contradicted" for claim in self.claims)
        return is_doubted or is_wrong or bool(self.unknown_ids)

    def figures(self) -> dict[str, int | str]:
        """With nothing of the conversation in them."""
        found: dict[str, int | str] = {}
        if "claims" in self.ran:
            for status in ("matched", "contradicted", "unsourced"):
                found[f"claims_{status}"] = sum(each.status == status for each in self.claims)
        if "ids" in self.ran:
            found["unknown_ids"] = len(self.unknown_ids)
        if self.plan:
            found.update(Counter(f"steps_{step.status}" for step in self.plan.steps))
            found["unplanned_tools"] = len(self.plan.unplanned_tools)
        if self.judge:
            found["judge"] = self.judge.verdict
        return found | ({"gaps": len(self.gaps)} if self.gaps else {})

    def __str__(self) -> str:
        """For a person. Empty if there was nothing to check."""
        lines = []
        if self.claims:
            lines.append(f"Claims: {_tally([claim.status for claim in self.claims])}")
            lines += (f"  {claim}" for claim in self.claims)
        if self.unknown_ids:
            lines.append(f"Ids that no tool returned: {', '.join(self.unknown_ids)}")
        if plan := self.plan:
            lines.append(f'Plan "{plan.title}": {_tally([step.status for step in plan.steps])}')
            lines += (
                f"  {step.status.replace('_', ' ')}: {number}. {step.description}"
                for number, step in enumerate(plan.steps, 1)
                if step.status != "done"
            )
            if plan.unplanned_tools:
                lines.append(f"  not planned: {', '.join(plan.unplanned_tools)}")
        if self.judge:
            lines.append(f"Judge: {self.judge.verdict}. {self.judge.reason}".rstrip())
        return "\n".join([*lines, *self.gaps])


STOPPED = Checks(gaps=("The turn was stopped before its answer was checked.",))


def _tally(statuses: list[str]) -> str:
    return ", ".join(f"{n} {status.replace('_', ' ')}" for status, n in Counter(statuses).items())
