"""The keys of checked answers."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from treadle.spec.fields import Prose, Share, Spec
from treadle.spec.regexes import are_patterns

_SWITCHES = {
    "tolerance": "claims",
    "id_patterns": "ids",
    **dict.fromkeys(("criteria", "judge_timeout_seconds", "judge_figures"), "judge"),
}


class AnswerChecksSpec(Spec):
    claims: bool = Field(
        False, description="Offer `final_answer`, and compare its numbers with the tool results."
    )
    tolerance: Share = Field(0.005, description="The share by which a claim may be off.")
    ids: bool = Field(False, description="Retry once if the answer cites an id from nowhere.")
    id_patterns: Annotated[tuple[str, ...], are_patterns] = Field(
        (),
        max_length=20,
        description="Regular expressions for ids. Default: UUIDs, `ORD-1042` and `cus_9f8a7b`.",
    )
    plan: bool = Field(False, description="Offer `present_plan`, and report how it was followed.")
    judge: bool = Field(False, description="Have `judge_llm` give a verdict on each answer.")
    criteria: Annotated[str, Prose()] = Field(
        "",
        max_length=8000,
        description="What the judge looks for. Default: an answer that the tool results bear out.",
    )
    judge_timeout_seconds: float = Field(15, gt=0, le=600, description="Then it has abstained.")
    judge_figures: bool = Field(True, description="Show it the images that the turn's code made.")

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        for key, switch in _SWITCHES.items():
            is_given = getattr(self, key) != type(self).model_fields[key].default
            if is_given and switch not in self.model_fields_set:
                raise ValueError(f'has "{key}", which needs "{switch}: true"')
        return self
