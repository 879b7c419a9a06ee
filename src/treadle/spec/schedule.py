"""The keys of a workflow's schedule, and those of the server's scheduler."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from treadle.core.identity import is_user_name
from treadle.core.records import DEFAULT_OWNER
from treadle.spec.fields import ANY_CASE, NoEffect, Spec, ZeroIsUnset
from treadle.spec.timetable import timetable, zone_named

EVENT_TOPIC, EVENT_TEXT = "event_topic", "event_text"
VARIABLE_BYTES = 64 * 1024
_MONTH = 30 * 86_400
_MAX_CRON, _MAX_TOPICS, _MAX_GLOB = 400, 20, 256


def size_of(variables: dict[str, str]) -> int:
    return sum(len(f"{name}={value}".encode()) for name, value in variables.items())


class ScheduleSpec(Spec):
    cron: str = Field(
        "", description="Five fields, a descriptor such as `@daily`, or `@every 10m`."
    )
    timezone: str = Field("UTC", description="The IANA zone whose clock `cron` reads.")
    enabled: bool = Field(False, description="Without it, the schedule runs only when triggered.")
    wake_on: tuple[str, ...] = Field(
        (), description="Topics, as globs. An event that its user publishes to one begins a run."
    )
    variables: dict[str, str] = Field({}, validate_default=True, description="For each run.")
    skip_if_running: bool = Field(False, description="Begin no run while one is under way.")
    max_execution_seconds: Annotated[int, ZeroIsUnset()] = Field(
        3600, ge=1, le=_MONTH, description="A run that takes longer fails."
    )
    session_mode: Annotated[Literal["new", "resume"], ANY_CASE] = Field(
        "new", description="With `resume`, each agent remembers the earlier runs."
    )
    missed: Annotated[Literal["skip", "latest"], ANY_CASE] = Field(
        "skip", description="Of the slots that passed while the server was down, which to run."
    )
    catch_up_seconds: int = Field(
        86_400, ge=60, le=_MONTH, description="With `missed: latest`, how late a run may begin."
    )
    user: str = Field(DEFAULT_OWNER, description="Whose runs they are.")

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        if len(cron) > _MAX_CRON:
            raise ValueError(f"may have {_MAX_CRON} characters")
        timetable(cron)
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, name: str) -> str:
        zone_named(name)
        return name

    @field_validator("wake_on")
    @classmethod
    def _are_topics(cls, globs: tuple[str, ...]) -> tuple[str, ...]:
        if len(globs) > _MAX_TOPICS or not all(0 < len(glob) <= _MAX_GLOB for glob in globs):
            raise ValueError(f"takes up to {_MAX_TOPICS} topics of 1 to {_MAX_GLOB} characters")
        return globs

    @field_validator("variables")
    @classmethod
    def _with_the_events(cls, variables: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        """A run that no event began has them too, empty."""
        if size_of(variables) > VARIABLE_BYTES:
            raise ValueError(f"may take {VARIABLE_BYTES:,} bytes in all")
        blank = dict.fromkeys((EVENT_TOPIC, EVENT_TEXT) if info.data.get("wake_on") else (), "")
        return blank | variables

    @field_validator("catch_up_seconds")
    @classmethod
    def _is_used(cls, seconds: int, info: ValidationInfo) -> int:
        if info.data.get("missed") == "skip":
            raise ValueError('has no effect without "missed: latest". Add that, or remove it')
        return seconds

    @field_validator("user")
    @classmethod
    def _is_user(cls, name: str) -> str:
        if not is_user_name(name):
            raise ValueError("must be printable text of at most 256 bytes")
        return name

    @model_validator(mode="after")
    def _has_a_cause(self) -> Self:
        if not (self.cron or self.wake_on):
            raise ValueError('a schedule needs "cron" or "wake_on". Add one')
        return self


class SchedulerSpec(Spec):
    enabled: bool = Field(True, description="If false, no schedule runs, and their RPCs fail.")
    max_per_user: int = Field(50, ge=0, description="Schedules that one user may make by RPC.")
    min_interval_seconds: int = Field(
        60, ge=1, description="Between two slots of a schedule that is made by RPC."
    )
    max_overlap: int = Field(10, ge=1, description="Runs of one schedule that are under way.")
    history: int = Field(200, ge=1, le=10_000, description="Entries kept for each schedule.")
    max_wake_chain: int = Field(
        10, ge=1, description="Runs in a row that are each woken while the one before is under way."
    )
    max_wakes_per_hour: int = Field(
        120, ge=1, description="Runs of one schedule that events begin."
    )
    workflow_dir: Annotated[str, NoEffect("workflows are files in workflows/")] = ""
    db_path: Annotated[str, NoEffect("there is one store, in --data")] = ""
    hot_reload: Annotated[bool, NoEffect("a saved file is always live")] = True
