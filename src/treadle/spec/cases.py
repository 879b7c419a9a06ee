"""The keys of `checks`: conversations that a revision must get right before it goes live."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from treadle.spec.fields import FreeForm, Prose, Spec
from treadle.spec.regexes import are_patterns

_MOST_RUNS = 100


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _none_blank(texts: Any) -> Any:
    if any(text is None or not str(text).strip() for text in _listed(texts)):
        raise ValueError("has an empty item. Write its text, or remove it")
    return _listed(texts)


Texts = Annotated[
    tuple[str, ...],
    BeforeValidator(_none_blank, json_schema_input_type=str | tuple[str, ...]),
    Prose(),
]


class CallSpec(Spec):
    tool: str = Field(description="Its name, or a `glob*`.")
    arguments: Annotated[FreeForm, Prose()] = Field(
        {}, description="Those that must be equal. The call may have others."
    )


def _as_calls(value: Any) -> Any:
    return [{"tool": each} if isinstance(each, str) else each for each in _listed(value)]


Calls = Annotated[
    tuple[CallSpec, ...],
    BeforeValidator(_as_calls, json_schema_input_type=str | CallSpec | tuple[str | CallSpec, ...]),
]


class StubSpec(CallSpec):
    result: Annotated[Any, Prose()] = Field("", description="Text, or data that is given as JSON.")
    error: Annotated[str, Prose()] = Field("", description="The call fails with this message.")

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if self.error and "result" in self.model_fields_set:
            raise ValueError('has both "result" and "error". Keep one')
        return self


class ExpectSpec(Spec):
    contains: Texts = Field((), description="The last answer has each, in any case.")
    not_contains: Texts = Field((), description="No answer has any, in any case.")
    matches: Annotated[Texts, are_patterns] = Field(
        (), description="Regular expressions, each found in the last answer."
    )
    json_schema: FreeForm | None = Field(None, description="The last answer is JSON that fits.")
    calls: Calls = Field((), description="Tools that were called, in any order.")
    never_calls: Calls = Field((), description="Tools that the model did not even try.")
    max_cost: float | None = Field(None, ge=0, description="Dollars for one run of the case.")
    judge: Annotated[str, Prose()] = Field(
        "", max_length=8000, description="A rubric, by which `judge_llm` passes or fails the run."
    )

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if all(value in ((), None, "") for _, value in self):
            raise ValueError(f"is empty. Give one of: {', '.join(type(self).model_fields)}")
        return self


class CaseSpec(Spec):
    name: Annotated[str, Prose()] = Field(max_length=200, description="Shown if it fails.")
    input: Texts = Field(description="A message, or several that make one conversation.")
    tool_results: tuple[StubSpec, ...] = Field(
        (), description="Given in place of running a tool, in order. The last that fits repeats."
    )
    expect: ExpectSpec = Field(description="What must hold.")
    repeat: int = Field(1, ge=1, le=_MOST_RUNS, description="How often it is run.")
    pass_rate: float = Field(1, gt=0, le=1, description="The share of those runs that must pass.")

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if not self.input:
            raise ValueError('has no message in "input". Write one')
        if self.pass_rate < 1 and self.repeat == 1:
            raise ValueError('has "pass_rate", which needs a "repeat" of 2 or more')
        return self
