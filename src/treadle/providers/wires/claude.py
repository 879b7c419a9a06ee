"""What each generation of Claude accepts, at Anthropic and on Bedrock alike."""

import re
from collections.abc import Sequence
from functools import lru_cache

from treadle.core.model import Message, ModelRequest, ModelSettings
from treadle.providers.wires.base import Json
from treadle.providers.wires.layout import pieces
from treadle.providers.wires.schemas import closed

ARGUMENT_NAMES = "a-zA-Z0-9_.-"
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d{1,2})(?!\d))?")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384}
_LEAST_BUDGET, _MOST_BUDGET = 1024, 24_000


@lru_cache(maxsize=256)
def version(model: str) -> tuple[int, int] | None:
    found = _VERSION.search(model)
    return (int(found[1]), int(found[2] or 0)) if found else None


def is_from(model: str, *least: int) -> bool:
    return (version(model) or ()) >= least


def refused(settings: ModelSettings) -> set[str]:
    model, names = settings.model, set()
    thinks = settings.reasoning_effort not in ("", "none")
    if thinks and _takes_budget(model) and not _budget(settings):
        thinks, names = False, {"reasoning_effort"}
    if thinks or is_from(model, 4, 7):
        return names | {"temperature", "top_p", "top_k"}
    return names | {"top_p"} if settings.temperature is not None and is_from(model, 4) else names


def max_tokens(request: ModelRequest) -> int:
    """Anthropic demands a limit. Thinking counts against it."""
    settings = request.settings
    if settings.max_tokens:
        return settings.max_tokens
    if version(settings.model) and not is_from(settings.model, 3, 7):
        return 4096
    return min(min(max(request.window // 10, 4096), 16_384) + _budget(settings), 32_000)


def thinking(settings: ModelSettings, messages: Sequence[Message], wire: str) -> Json:
    """The fields `thinking` and `output_config`."""
    model, effort = settings.model, settings.reasoning_effort
    if not effort:
        return {}
    if effort == "none":  # later models cannot be told not to think
        return {"output_config": {"effort": "low"}} if is_from(model, 5) else {}
    if _takes_budget(model):
        if (budget := _budget(settings)) and _began_with_thinking(settings, messages, wire):
            return {"thinking": {"type": "enabled", "budget_tokens": budget}}
        return {}
    is_recent = is_from(model, 4, 7)
    effort = {"minimal": "low", "xhigh": "xhigh" if is_recent else "high"}.get(effort, effort)
    mode = {"type": "adaptive", "display": "summarized"} if is_recent else {"type": "adaptive"}
    return {"thinking": mode, "output_config": {"effort": effort}}


def can_be_forced(model: str, fields: Json) -> bool:
    """Whether `tool_choice` may demand a call, beside these `thinking` fields."""
    return "thinking" not in fields and not is_from(model, 5, 1)


def output_schema(settings: ModelSettings) -> Json | None:
    schema = settings.output_schema
    return closed(schema) if schema and is_from(settings.model, 4, 5) else None


def cached_turns(roles: Sequence[str]) -> list[int]:
    """Where this request ends and where the last one did: a marker looks only 20 blocks back."""
    return [at for at in (len(roles) - 3, len(roles) - 1) if at >= 0 and roles[at] == "user"]


def _takes_budget(model: str) -> bool:
    return version(model) is not None and not is_from(model, 4, 6)


def _budget(settings: ModelSettings) -> int:
    model, effort = settings.model, settings.reasoning_effort
    if effort in ("", "none") or not _takes_budget(model) or not is_from(model, 3, 7):
        return 0
    budget = _BUDGETS.get(effort, _MOST_BUDGET)
    if limit := settings.max_tokens:
        budget = min(budget, max(limit * 3 // 4, _LEAST_BUDGET)) if limit > _LEAST_BUDGET else 0
    return budget


def _began_with_thinking(settings: ModelSettings, messages: Sequence[Message], wire: str) -> bool:
    """With a budget, thinking cannot start in the middle of a turn of tool calls."""
    first, later = None, ""
    for message in reversed(messages):
        if message.role == "assistant":
            if later != "tool":
                break
            first = message
        later = message.role
    return first is None or isinstance(pieces(first, settings, wire)[0].value, dict)
