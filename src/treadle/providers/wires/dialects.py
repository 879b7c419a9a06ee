"""How the servers that speak Chat Completions differ."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from treadle.core.model import ModelSettings
from treadle.providers.wires.base import Json
from treadle.providers.wires.history import ALTERNATING, Rules
from treadle.providers.wires.schemas import closed

_LENIENT = Rules()
_REASONS_UNASKED = re.compile(r"o\d|gpt-5(-(?!chat)|$|\.[5-9])|gpt-[6-9]")


def openai_refuses(settings: ModelSettings) -> Collection[str]:
    effort = settings.reasoning_effort
    reasons = effort != "none" and (effort or _REASONS_UNASKED.match(settings.model))
    return ("top_k", "temperature", "top_p") if reasons else ("top_k",)


def openai_format(schema: Json) -> Json:
    strict = closed(schema, all_required=True)
    return {"name": "answer", "schema": strict or schema, "strict": strict is not None}


def _no_top_k(settings: ModelSettings) -> Collection[str]:
    return ("top_k",)


def _groq_effort(effort: str) -> Json:
    nearest = {"minimal": "low", "xhigh": "high", "max": "high"}
    return {"reasoning_effort": nearest.get(effort, effort)}


def _deepseek_effort(effort: str) -> Json:
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    return {"reasoning_effort": "low" if effort == "minimal" else effort}


@dataclass(frozen=True)
class Dialect:
    name: str = "compatible"
    length_key: str = "max_tokens"
    ids: re.Pattern[str] = re.compile(r"[!-~]{1,40}")
    rules: Rules = _LENIENT
    refuses: Callable[[ModelSettings], Collection[str]] = lambda _: ()
    effort: Callable[[str], Json] = lambda effort: {"reasoning_effort": effort}
    stream_options: bool = True
    cache_key: bool = False
    has_props: bool = False  # llama.cpp's page that says what its chat template can do
    fronts_claude: bool = False  # which wants cache markers, and its reasoning where it was
    # A server that holds the reply to a schema with a grammar leaves no way to call a tool.
    schema: Literal["always", "without_tools", "never"] = "without_tools"
    forcing: Literal["any_or_named", "any", "unless_thinking"] = "any_or_named"
    # Where a turn of tool calls gets its `reasoning_content` back.
    echo: Literal["never", "if_own", "always"] = "never"


COMPATIBLE = Dialect()
OPENAI = Dialect(
    "openai", "max_completion_tokens", refuses=openai_refuses, cache_key=True, schema="always"
)
AZURE = replace(OPENAI, name="azure", cache_key=False)
MISTRAL = Dialect(
    "mistral",
    ids=re.compile(r"[a-zA-Z0-9]{9}"),
    rules=Rules(distinct_ids=True, never_after=ALTERNATING - {("user", "user")}),
    refuses=_no_top_k,
    stream_options=False,
    cache_key=True,
)
GROQ = Dialect(
    "groq", "max_completion_tokens", refuses=_no_top_k, effort=_groq_effort, stream_options=False
)
DEEPSEEK = Dialect(
    "deepseek",
    rules=Rules(sees_images=False, distinct_ids=True),
    refuses=_no_top_k,
    effort=_deepseek_effort,
    schema="never",
    forcing="unless_thinking",
    echo="always",
)
# The rules of whichever vendor is behind a gateway still apply.
LITELLM = Dialect(
    "litellm",
    ids=re.compile(r"[a-zA-Z0-9_-]{1,40}"),
    rules=Rules(calls_need_tools=True, distinct_ids=True),
    fronts_claude=True,
    echo="if_own",
)
OPENROUTER = replace(
    LITELLM, name="openrouter", effort=lambda level: {"reasoning": {"effort": level}}, echo="never"
)
# Open models' chat templates may insist that roles alternate.
VLLM = Dialect("vllm", ids=re.compile(r"[!-~]{1,128}"), rules=Rules(never_after=ALTERNATING))
HUGGINGFACE = replace(VLLM, name="huggingface", refuses=_no_top_k)
LLAMACPP = replace(VLLM, name="llamacpp", has_props=True, forcing="any", echo="if_own")
