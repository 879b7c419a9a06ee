"""The keys of councils, debates and swarms."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from treadle.core.entry_points import PROTOCOLS, PluginError, load, offered
from treadle.spec.fields import ANY_CASE, AgentName, Count, NoEffect, Share, Spec, ZeroIsUnset
from treadle.spec.flows import Merge, RetrySpec, Rounds
from treadle.spec.problems import did_you_mean

EVERYONE, NOBODY = "everyone", "nobody"
BUILT_IN_PROTOCOLS = ("round_robin", "structured_debate", "delphi")
TRANSCRIPT_CHARACTERS = 24_000
_MOST_MEMBERS, _MOST_VOTERS = 50, 1_000
_NAME = re.compile(r"\w[\w .:'-]{0,99}")

Strategy = Literal["majority", "supermajority", "unanimous", "weighted", "ranked_choice"]


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


def _counted(items: tuple[Any, ...], least: int, most: int) -> tuple[Any, ...]:
    if not least <= len(items) <= most:
        raise ValueError(f"must list from {least} to {most:,}, not {len(items):,}")
    return items


class MemberSpec(Spec):
    name: str = Field("", description="What the others call it. Default: its `agent_id`.")
    agent_id: str = Field("", description="An agent, or another workflow.")
    person: bool = Field(False, description="A person speaks, in place of an agent.")
    role: str = Field("", description="What it is there for. Only it is told.")
    sees: Annotated[tuple[str, ...], BeforeValidator(_listed)] = Field(
        (EVERYONE,), description="Whose statements: `everyone`, `nobody`, or a list of names."
    )
    timeout_seconds: Count | None = Field(
        None, description="For a statement. Then an agent fails, and a person (600) passes."
    )

    @property
    def called(self) -> str:
        return self.name or self.agent_id

    def can_see(self, name: str) -> bool:
        return name == self.called or name in self.sees or EVERYONE in self.sees

    @model_validator(mode="after")
    def _is_somebody(self) -> Self:
        if bool(self.agent_id) == self.person:
            raise ValueError('each need either an "agent_id" or "person: true"')
        if not _NAME.fullmatch(self.called) or self.called in (EVERYONE, NOBODY):
            raise ValueError(
                f'each need a "name" of up to 100 letters, digits, spaces and hyphens, other than '
                f'"{EVERYONE}" and "{NOBODY}"'
            )
        if len(self.sees) > 1 and {EVERYONE, NOBODY}.intersection(self.sees):
            raise ValueError(f'may see "{EVERYONE}", "{NOBODY}" or named members, but not a mix')
        return self


class ConvergenceSpec(Spec):
    method: Annotated[Literal["none", "position_stability", "judge"], ANY_CASE] = Field(
        "none", description="What ends it early: `position_stability`, or a `judge`."
    )
    threshold: Share = Field(0.9, description="How alike each member's last two positions must be.")
    judge_agent_id: str = Field("", description="Judges, in place of the orchestrator.")

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        for key, method in (("threshold", "position_stability"), ("judge_agent_id", "judge")):
            if key in self.model_fields_set and self.method != method:
                raise ValueError(f'has "{key}", which needs "method: {method}"')
        return self


class CouncilSpec(Spec):
    topic: str = Field(description="What is discussed.")
    members: tuple[MemberSpec, ...] = Field(description="From 2 to 50, in the order they speak.")
    rounds: Rounds = Field(3, description="At most.")
    protocol: str = Field(
        "round_robin", description="Or `structured_debate`, `delphi`, or one that a package adds."
    )
    convergence: ConvergenceSpec = ConvergenceSpec()
    quorum: Count | None = Field(
        None, description="How many must get through each round. Default: more than half."
    )
    facilitator_agent_id: str = Field("", description="Sums up. Default: the last statements do.")
    synthesis_prompt: str = Field("", description="What the facilitator is to write.")
    transcript_characters: int = Field(
        TRANSCRIPT_CHARACTERS, ge=2_000, le=500_000, description="The most that a prompt shows."
    )

    @field_validator("members")
    @classmethod
    def _know_each_other(cls, members: tuple[MemberSpec, ...]) -> tuple[MemberSpec, ...]:
        names = [member.called for member in _counted(members, 2, _MOST_MEMBERS)]
        for member in members:
            if names.count(member.called) > 1:
                raise ValueError(f'has "{member.called}" twice. Give each its own "name"')
            for seen in member.sees:
                if seen not in (known := [*names, EVERYONE, NOBODY]):
                    hint = did_you_mean(seen, known) or f" Use: {', '.join(known)}"
                    problem = f'has no "{seen[:100]}", whom "{member.called}" sees.'
                    raise ValueError(problem + hint.rstrip("?"))
        return members

    @field_validator("protocol")
    @classmethod
    def _is_installed(cls, name: str) -> str:
        if (plain := name.lower().replace("-", "_")) in BUILT_IN_PROTOCOLS:
            return plain
        if name not in offered(PROTOCOLS):
            known = ", ".join([*BUILT_IN_PROTOCOLS, *offered(PROTOCOLS)])
            raise ValueError(f'is "{name[:100]}", which is not installed. Use one of: {known}')
        try:
            if not callable(load(PROTOCOLS, name)):
                raise ValueError(f'is "{name}", whose entry point is no function')
        except PluginError as error:
            raise ValueError(f"cannot be used: {str(error).rstrip('.')}") from None
        return name

    @model_validator(mode="after")
    def _can_be_held(self) -> Self:
        if self.quorum and self.quorum > len(self.members):
            raise ValueError(f'"quorum" is more than the {len(self.members)} members. Lower it')
        if self.synthesis_prompt and not self.facilitator_agent_id:
            raise ValueError('"synthesis_prompt" needs a "facilitator_agent_id". Add one')
        return self


class DebateSpec(Spec):
    topic: str = Field(description="What is debated.")
    agent_ids: tuple[AgentName, ...] = Field(description="From 2 to 50.")
    rounds: Rounds = Field(1, description="At most. It ends early once all agree.")
    moderator_agent_id: str = Field("", description="Sums up. Default: the last positions do.")
    merge_strategy: Annotated[Merge | None, NoEffect("the moderator sums up")] = None

    @field_validator("agent_ids")
    @classmethod
    def _are_enough(cls, agents: tuple[str, ...]) -> tuple[str, ...]:
        return _named(_counted(agents, 2, _MOST_MEMBERS))


class SwarmSpec(Spec):
    question: str = Field(description="What is voted on.")
    agent_ids: tuple[AgentName, ...] = Field(description="One that is listed twice votes twice.")
    strategy: Annotated[Strategy, ANY_CASE] = Field("majority", description="How votes count.")
    confidence_threshold: Annotated[Share | None, ZeroIsUnset()] = Field(
        None, description="For the mean of the winner's voters. Default: 0.5 if `weighted`."
    )
    share_votes: bool = Field(False, description="They vote in turn, and see the earlier votes.")
    judge_agent_id: str = Field("", description="Breaks a tie.")
    retry_policy: RetrySpec = Field(RetrySpec(), description="For a reply with no vote.")

    @field_validator("agent_ids")
    @classmethod
    def _are_enough(cls, agents: tuple[str, ...]) -> tuple[str, ...]:
        return _named(_counted(agents, 1, _MOST_VOTERS))


def _named(agents: tuple[str, ...]) -> tuple[str, ...]:
    if not all(agents):
        raise ValueError("has an empty name. Remove it")
    return agents
