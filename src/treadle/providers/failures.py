"""What a provider's error means. Vendors disagree on statuses, so codes and words count too."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from treadle.core.errors import Fault

NO_TOOLS = re.compile(
    r"(does not|doesn't) support tool(s| use(?! in streaming))|requires --jinja"
    r"|enable-auto-tool-choice|tool-call-parser|that support tool use"
    r"|tool calling.? is not supported",
    re.IGNORECASE,
)


class Failure(NamedTuple):
    fault: Fault
    problem: str
    status: int
    said: str  # which may hold a secret
    wait: float | None


_KEY = Fault.AUTH, "refused the API key"
_QUOTA = Fault.QUOTA, "has no quota left"
_TOO_LONG = Fault.OVERFLOW, "found the request too long for the model"
_LIMITING = Fault.RATE_LIMIT, "is limiting the rate of calls"
_FAILED = Fault.PASSING, "failed"
_NOT_FOUND = Fault.SETUP, "has no such model or path; check both"
_NOT_PULLED = Fault.SETUP, "has no such model; on Ollama, get it with `ollama pull`"
_REFUSED = Fault.BAD_REQUEST, "refused the request"
TAKES_NO_TOOLS = "takes no tools for this model; set llm.tool_calls to auto or prompt"
_LASTING = Fault.SETUP, "failed in a way that another try cannot cure"

# The first that matches decides. Each has the statuses that it does not apply to.
_BY_WORDS = [
    (re.compile(words, re.IGNORECASE), verdict, unless)
    for words, verdict, unless in (
        (r"tool_use_failed", _FAILED, ()),
        (r"API_KEY_INVALID|API key (not valid|expired)", _KEY, ()),
        (
            r"insufficient_quota|credit.balance|(spend|usage)_limit_(exceeded|reached)"
            r"|reached your specified|billing_(error|hard_limit)|Requests?PerDay|Model\w*PerDay"
            r"|PerDayPer|ServiceQuotaExceeded",
            _QUOTA,
            (401,),
        ),
        (r"request[_ ]too[_ ]large", _TOO_LONG, (401, 403)),  # no wait lets it pass a token limit
        (
            r"context[_ ](length|size|window)|(prompt|input) (is )?too long|input tokens exceeded"
            r"|exceed the configured limit|too large for model|reduce the length of the messages"
            r"|input token count.{0,80}exceeds the maximum|exceed context limit",
            _TOO_LONG,
            (401, 402, 403, 429),
        ),
        (NO_TOOLS.pattern, (Fault.BAD_REQUEST, TAKES_NO_TOOLS), ()),
        (
            r"image input is not supported|mmproj|required for image input|jinja exception"
            r"|roles must alternate|input was flagged",
            _REFUSED,
            (),
        ),
        (
            r"model_not_found|invalid_model|model identifier is invalid|not a valid model id"
            r"|model_decommissioned|model not exist",
            _NOT_FOUND,
            (401,),
        ),
        (r"^model \S+ not found|try pulling it", _NOT_PULLED, (401,)),
        (r"requires more system memory", _LASTING, ()),
    )
]
_BY_STATUS = {
    **dict.fromkeys((200, 408, 409, 424, 498), _FAILED),
    **dict.fromkeys((401, 403), _KEY),
    **dict.fromkeys((404, 405, 501), _NOT_FOUND),
    402: _QUOTA,
    413: _TOO_LONG,
    429: _LIMITING,
}
# An error after a 200 has no status but the one that its type stands for.
_LATE = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "validationexception"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "throttlingexception"), 429),
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "slow_down": 429,
}
_CODE_KEYS = ("code", "status_code", "type", "status", "reason", "error_code", "quotaId")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_PART = r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|s|m|h)"
_WAIT_IN_WORDS = re.compile(rf"(?:try again|retry) (?:in|after) ((?:{_PART})+)", re.IGNORECASE)
_DEEPEST = 8


def classify(status: int, report: Any, headers: Mapping[str, str]) -> Failure:
    said, codes = _message(report), list(_values(report, _CODE_KEYS))
    if status == 200:
        stated = (int(code) for code in codes if re.fullmatch(r"[45][0-9][0-9]", code))
        implied = (_LATE[code.lower()] for code in codes if code.lower() in _LATE)
        status = next(stated, None) or next(implied, 200)
    # Not the whole report: some quote the request, or what the model wrote.
    words = " ".join([said[:4000], *codes, headers.get("x-amzn-errortype", "")])
    fault, problem = next(
        (v for rule, v, unless in _BY_WORDS if status not in unless and rule.search(words)),
        _BY_STATUS.get(status)
        or (_FAILED if status >= 500 else _REFUSED if status >= 400 else _NOT_FOUND),
    )
    match headers.get("x-should-retry"), fault:
        case "false", Fault.RATE_LIMIT:
            fault, problem = _QUOTA
        case "false", Fault.PASSING:
            fault, problem = _LASTING
        case "true", Fault.BAD_REQUEST | Fault.SETUP | Fault.AUTH:
            fault, problem = _FAILED
    waits = _waits(report, said, headers) if fault in (Fault.RATE_LIMIT, Fault.PASSING) else ()
    wait = next((max(each, 0) for each in waits if math.isfinite(each)), None)
    return Failure(fault, problem, status, said, wait)


def _message(report: Any) -> str:
    upstream = next(_values(report, ("raw",)), "")  # OpenRouter's own message says little
    for _ in range(_DEEPEST):
        match report:
            case [{"error": inner}, *_]:
                report = inner
            case [{"loc": [*_, place], "msg": problem}, *_]:
                report = f"{place}: {problem}"
            case dict():
                keys = ("message", "Message", "error", "detail")
                inner = report["error"] if isinstance(report.get("error"), dict) else None
                report = inner or next(filter(None, map(report.get, keys)), report)
    try:
        return f"{report} {upstream}".strip()
    except RecursionError:
        return upstream


def _values(report: Any, keys: tuple[str, ...], depth: int = _DEEPEST) -> Iterator[str]:
    if depth and isinstance(report, dict):
        yield from (str(report[key]) for key in keys if isinstance(report.get(key), str | int))
        report = [value for key, value in report.items() if key != "input"]
    if depth and isinstance(report, list):
        for inner in report:
            yield from _values(inner, keys, depth - 1)


def _waits(report: Any, said: str, headers: Mapping[str, str]) -> Iterator[float]:
    """The most exact first."""
    with suppress(ValueError):
        if (milliseconds := float(headers.get("retry-after-ms", 0))) > 0:
            yield milliseconds / 1000
    yield from _seconds(headers.get("retry-after", ""))
    for delay in _values(report, ("retryDelay",)):
        yield from _seconds(delay)
    if found := _WAIT_IN_WORDS.search(said[:4000]):
        yield from _seconds(found[1].lower())
    resets = [
        wait
        for name, value in headers.items()
        if "ratelimit" in name and "remaining" in name and value == "0"
        for wait in _seconds(headers.get(name.replace("remaining", "reset"), ""))
    ]
    if resets:
        yield max(resets)


def _seconds(text: str) -> Iterator[float]:
    """From a number, a duration such as `1m2.5s`, or a time."""
    if re.fullmatch(r"\d{1,8}(\.\d+)?", text):
        yield float(text)
    elif re.fullmatch(rf"({_PART})+", text):
        yield sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    elif not text.isdigit():
        for parse in (parsedate_to_datetime, datetime.fromisoformat):
            with suppress(ValueError, OverflowError):
                yield parse(text).timestamp() - time.time()
