"""The base of all specs, and the markers that say how a key is read."""

from typing import Annotated, Any

from msgspec import Struct
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class NoEffect(Struct, frozen=True):
    """The key is checked and kept, but does nothing, and using it draws a warning."""

    reason: str


def not_yet(feature: str) -> NoEffect:
    return NoEffect(f"this version has no {feature}")


class Prose(Struct, frozen=True):
    """Text for a reader, in which an unset ${NAME} stays as written."""


class ZeroIsUnset(Struct, frozen=True):
    """Loom's files write 0 to ask for the default."""


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lower)
AgentName = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**31), ZeroIsUnset()]
Percent = Annotated[int, Field(ge=0, le=100), ZeroIsUnset()]
Share = Annotated[float, Field(ge=0, le=1)]
FreeForm = dict[str, Any]
