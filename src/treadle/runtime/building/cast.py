"""Which models play an agent's roles: as its file says, or as a session was switched."""

from collections.abc import Mapping
from typing import Any, get_args

from msgspec import Struct

from treadle.core.entries import ModelRole
from treadle.core.errors import Code, TreadleError
from treadle.providers.model import HUMAN, LOCAL, Model
from treadle.providers.selection import Providers, UnknownProvider
from treadle.spec.agent import AgentSpec
from treadle.spec.llm import LlmSpec, ModelSpec, set_keys
from treadle.spec.problems import Report, did_you_mean, rejected
from treadle.spec.project import Definition

ROLES: tuple[ModelRole, ...] = get_args(ModelRole)
Choice = tuple[str, str]  # a provider or a pool entry, and a model, which may be empty
Switches = Mapping[ModelRole, Choice]
# What an answer should be like, whichever model writes it. No side job is meant by these.
_OF_THE_ANSWER = ("stop_sequences", "max_tokens", "output_schema")
# A prompt that is sent once would pay for a cache write and never read it.
_OF_A_SIDE_JOB: dict[str, Any] = {"stop_sequences": (), "output_schema": None, "cache": "off"}


class Cast(Struct, frozen=True):
    spec: AgentSpec
    providers: Providers

    def chain(self, role: ModelRole, switches: Switches) -> tuple[Model, ...]:
        """A model and its fallbacks. May block for a moment. Raises UnknownProvider."""
        llm = self._llm(role, switches)
        backups = [_in_place_of(llm, each) for each in llm.fallback]
        return tuple(map(self.providers.select, (llm, *backups)))

    def choose(self, role: ModelRole, name: str) -> tuple[Model, ...]:
        """For a key that names a pool entry, a provider or PROVIDER/MODEL. Likewise."""
        provider, _, model = name.partition("/")
        return self.chain(role, {role: (provider.lower(), model)})

    def allows(self, name: str) -> bool:
        """Whether a caller may choose this provider or pool entry."""
        allowed = self.spec.allowed_providers
        return name in allowed or not (allowed or name == HUMAN)  # nobody may be there to answer

    def chosen(self, role: ModelRole, choice: Choice) -> Model:
        """May block for a moment. Raises TreadleError unless a caller may have this model."""
        name, wanted = choice
        if wanted and (name == LOCAL or name in self.providers.pool):
            # A local model is a path to read or a download, and an entry is the operator's choice.
            usual = self.chain(role, {role: (name, "")})[0].settings.model
            if wanted != usual and f"{name}/{wanted}" != self.chain(role, {})[0].label:
                message = f'"{name}" stands for the model {usual}. Add others to the pool.'
                raise TreadleError(Code.INVALID_ARGUMENT, message)
        try:
            model = self.chain(role, {role: choice})[0]
        except UnknownProvider as error:
            raise TreadleError(Code.INVALID_ARGUMENT, f"Cannot use an {error}") from None
        if self.is_own(role, model, {}):
            return model
        if model.borrows_credentials and not (model.entry or name in self.spec.allowed_providers):
            message = f'The server has no key for "{name}". Set one, or add an entry to the pool.'
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        if not self.allows(name):
            allowed = ", ".join(self.spec.allowed_providers) or "all but human"
            message = f'The agent "{self.spec.name}" allows only these providers: {allowed}.'
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        return model

    def is_own(self, role: ModelRole, model: Model, switches: Switches) -> bool:
        own = self.chain(role, switches)[0]
        return (own.scope, own.entry) == (model.scope, model.entry)

    def check(self, definition: Definition, report: Report) -> dict[ModelRole, tuple[Model, ...]]:
        """The file's own chains, for the roles that it gives a block. Raises SpecError."""
        self._check_names(definition, report)
        chains = {}
        for role in ROLES:
            key = "llm" if role == "agent" else f"{role}_llm"
            if (llm := getattr(self.spec, key)) is None:
                continue
            try:
                chains[role] = self.chain(role, {})
            except UnknownProvider as error:
                unknown = (n for n, each in enumerate(llm.fallback) if self._is_unknown(each))
                index = None if self._is_unknown(llm) else next(unknown, None)
                path = ("provider",) if index is None else ("fallback", index)
                raise rejected(definition.place(key, *path), str(error)) from None
            for index, model in enumerate(chains[role]):
                path = ("fallback", index - 1) if index else ("provider",)
                for caution in model.cautions():
                    report.warn(definition.place(key, *path), caution)
                if model.problem:
                    report.warn(definition.place(key, *path), model.problem)
                elif model.is_human and role != "agent" and llm.provider:
                    report.warn(definition.place(key, *path), "a person does no side jobs.")
        return chains

    def _is_unknown(self, llm: ModelSpec) -> bool:
        return bool(llm.provider) and not self.providers.knows(llm.provider)

    def _check_names(self, definition: Definition, report: Report) -> None:
        active, pool = self.spec.active_provider, self.providers.pool
        if active and not self.allows(active):
            message = f'"{active}" is not among allowed_providers. Add it there.'
            report.error(definition.place("active_provider"), message)
        elif active and active not in pool:
            message = f'the server\'s pool has no entry "{active}", so "llm" applies.'
            report.warn(definition.place("active_provider"), message + did_you_mean(active, pool))
        for index, name in enumerate(self.spec.allowed_providers):
            if not self.providers.knows(name):
                message = f'there is no provider or pool entry "{name}".{did_you_mean(name, pool)}'
                report.warn(definition.place("allowed_providers", index), message)

    def _llm(self, role: ModelRole, switches: Switches) -> LlmSpec:
        llm = self._answering() if role == "agent" else self._for_side_job(role, switches)
        if role in switches:
            provider, model = switches[role]
            other = _in_place_of(llm, LlmSpec.model_construct(provider=provider, model=model))
            return other.model_copy(update={"fallback": llm.fallback})
        return llm

    def _answering(self) -> LlmSpec:
        llm, active = self.spec.llm, self.spec.active_provider
        if active in self.providers.pool:
            # Keys that were written for a named model need not suit the entry's.
            kept = _in_place_of(llm, LlmSpec(fallback=llm.fallback)) if llm.provider else llm
            return kept.model_copy(update={"provider": active})
        if llm.provider or "fallback" in llm.model_fields_set:
            return llm
        return llm.model_copy(update={"fallback": self.providers.default_fallback})

    def _for_side_job(self, role: ModelRole, switches: Switches) -> LlmSpec:
        own: LlmSpec = getattr(self.spec, f"{role}_llm") or LlmSpec()
        base = own if own.provider else self._llm("agent", switches)
        keys = {key: value for key, value in set_keys(base).items() if key not in _OF_THE_ANSWER}
        return LlmSpec.model_construct(**keys | _OF_A_SIDE_JOB | set_keys(own))


def _in_place_of(llm: ModelSpec, other: ModelSpec) -> LlmSpec:
    carried = {key: value for key, value in set_keys(llm).items() if key in _OF_THE_ANSWER}
    return LlmSpec.model_construct(**carried | set_keys(other))
