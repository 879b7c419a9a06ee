"""final_answer and present_plan, as the model sees them."""

import json
from typing import Annotated, Any, Self

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from treadle.core.checks import FINAL_ANSWER, Claim
from treadle.core.entries import Reply
from treadle.core.text import shorten
from treadle.core.tool import ToolError
from treadle.knowledge.checks.amounts import is_amount
from treadle.tools.function import tool


class _Written(float):
    """2.50 claims more than 2.5 does."""

    text: str

    @classmethod
    def of(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def _number(value: Any) -> str:
    text = value.text if isinstance(value, _Written) else str(value).strip()
    if not is_amount(text):
        raise ValueError("give one number, such as 12.5")
    return text


def _text(value: Any) -> Any:
    """An answer that has a schema may come as the JSON itself."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _step(value: Any) -> Any:
    return {"description": value} if isinstance(value, str) else value


_OrNothing = BeforeValidator(lambda value: "" if value is None else value)


class Stated(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    name: str = Field(min_length=1, max_length=120, description="As the tool's result names it.")
    value: Annotated[str, BeforeValidator(_number), WithJsonSchema({"type": "number"})]
    units: Annotated[str, _OrNothing] = Field("", max_length=40)
    source: Annotated[str, _OrNothing] = Field(
        "", max_length=120, description='The tool that gave it, or "calculated".'
    )


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    description: str = Field(min_length=1, max_length=300)
    tools: list[Annotated[str, Field(max_length=64)]] = Field(
        [], max_length=8, description="The names of those that it will call."
    )


_Answer = Annotated[str, Field(pattern=r"\S"), BeforeValidator(_text)]
_Claims = Annotated[list[Stated], Field(max_length=50)]
_Title = Annotated[str, Field(min_length=1, max_length=200)]
_Steps = Annotated[
    list[Annotated[Step, BeforeValidator(_step)]], Field(min_length=1, max_length=30)
]


class _Final(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    answer: _Answer
    claims: _Claims = []


class Plan(BaseModel):
    model_config = ConfigDict(defer_build=True)
    title: _Title
    steps: _Steps


@tool(read_only=True, retries=0)
async def final_answer(answer: _Answer, claims: _Claims = []) -> str:  # noqa: B006
    """End your turn with the whole answer, and a claim for each number that it states. \
Call it alone, and write nothing beside it."""
    raise ToolError(
        "not_alone: the answer was not delivered. Once you have every result, call final_answer "
        "again, with no other call or text in that reply."
    )


@tool(read_only=True)
async def present_plan(title: _Title, steps: _Steps) -> str:
    """Show the user your plan before work of several steps. Then carry it out."""
    lines = [f"Plan: {shorten(title, 200)}"]
    for number, step in enumerate(steps, 1):
        tools = f" ({', '.join(step.tools)})" if step.tools else ""
        lines.append(f"{number}. {shorten(step.description, 300)}{tools}")
    return "\n".join(lines)


def final_answer_in(reply: Reply) -> tuple[str, tuple[Claim, ...]] | None:
    """If the reply is one valid call of it, and says nothing that the answer does not."""
    if [call.name for call in reply.calls] != [FINAL_ANSWER] or reply.stop != "end":
        return None
    try:
        decoder = msgspec.json.Decoder(float_hook=_Written.of)
        final = _Final.model_validate(decoder.decode(reply.calls[0].arguments))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    if reply.text.strip() not in final.answer:
        return None
    return final.answer, tuple(
        Claim(shorten(each.name, 120), each.value, shorten(each.units, 40), each.source)
        for each in final.claims
    )
