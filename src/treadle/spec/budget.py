"""Limits on what may be spent."""

from pydantic import Field

from treadle.spec.fields import Spec


class AllowanceSpec(Spec):
    tokens: int | None = Field(None, ge=0, lt=2**62, description="Input and output together.")
    dollars: float | None = Field(None, ge=0, description="For model calls and tools' charges.")


class BudgetSpec(Spec):
    turn: AllowanceSpec | None = Field(None, description="For one turn.")
    session: AllowanceSpec | None = Field(None, description="For one session, in all its life.")
    agent_per_day: AllowanceSpec | None = Field(None, description="For one agent, in a UTC day.")
    user_per_day: AllowanceSpec | None = Field(None, description="For one user, in a UTC day.")
