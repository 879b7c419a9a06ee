"""The keys of `rollout`: how traffic decides whether a revision goes live."""

from typing import Self

from pydantic import Field, model_validator

from treadle.spec.fields import Share, Spec

WINDOW = 1_000  # the latest turns of each revision, which are all that count


class RolloutSpec(Spec):
    share: float = Field(0.1, gt=0, le=1, description="Of the sessions, for the new revision.")
    min_turns: int = Field(20, ge=1, le=WINDOW, description="Its turns before any decision.")
    min_seconds: float = Field(0, ge=0, le=2_592_000, description="It is promoted no sooner.")
    max_error_rate: Share = Field(0.05, description="The share of its turns that may fail.")
    max_cost: float | None = Field(None, ge=0, description="Dollars a turn, on average.")
    max_latency_seconds: float | None = Field(None, gt=0, description="For 95 % of its turns.")
    max_cost_ratio: float | None = Field(None, gt=0, description="Times the live revision's cost.")
    max_latency_ratio: float | None = Field(None, gt=0, description="Times its latency.")

    @property
    def compares(self) -> bool:
        return bool(self.max_cost_ratio or self.max_latency_ratio)

    @model_validator(mode="after")
    def _leaves_turns_to_compare(self) -> Self:
        if self.compares and self.share == 1:
            raise ValueError('has a ratio, which needs a "share" below 1 to compare with')
        return self
