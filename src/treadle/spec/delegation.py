"""The keys that let an agent hand work to others."""

from typing import Annotated

from pydantic import Field

from treadle.spec.fields import Count, FreeForm, Prose, Spec


class SpawnTriggerSpec(Spec):
    type: str = ""
    threshold: float | None = None
    condition: Annotated[str, Prose()] = ""


class EphemeralAgentSpec(Spec):
    role: str = ""
    trigger: SpawnTriggerSpec = SpawnTriggerSpec()
    template: Annotated[FreeForm, Prose()] = {}
    max_spawns: Count | None = None
    cost_limit_usd: float | None = Field(None, ge=0)


class DelegateSpec(Spec):
    agent: str
