"""A turn's events and totals, in the messages that Loom's clients expect."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle._proto.loom.v1 import weave_pb2 as pb
from treadle.api.rpcs.approvals import options_for
from treadle.api.rpcs.calls import REPLY_BYTES, fitted
from treadle.api.rpcs.checks import checks_metadata
from treadle.api.rpcs.turn_events import note_of
from treadle.core.entries import (
    Answered,
    Asked,
    Body,
    Briefed,
    Checked,
    Entry,
    Judged,
    Notice,
    Queued,
    Reply,
    Resumed,
    Started,
    Stepped,
    Stepping,
    ToolResult,
    ToolStarted,
)
from treadle.core.errors import TreadleError
from treadle.core.model import ToolCall, Usage, Waiting
from treadle.core.progress import Progress
from treadle.core.text import shorten
from treadle.core.tool import ToolError, parse_arguments
from treadle.runtime.tooling.correction import CORRECTIONS
from treadle.runtime.turn import Calling, Draft, Event, Heartbeat, Relayed, Turn

_MODEL, _TOOL = pb.EXECUTION_STAGE_LLM_GENERATION, pb.EXECUTION_STAGE_TOOL_EXECUTION
_GUARDRAIL, _CORRECTION = pb.EXECUTION_STAGE_GUARDRAIL_CHECK, pb.EXECUTION_STAGE_SELF_CORRECTION
_SELECTION = pb.EXECUTION_STAGE_PATTERN_SELECTION
_STAGES_OF_TOOLS = {
    "list_tables": (pb.EXECUTION_STAGE_SCHEMA_DISCOVERY, "Listing the tables"),
    "describe_table": (pb.EXECUTION_STAGE_SCHEMA_DISCOVERY, "Reading a table's schema"),
    "execute_query": (_GUARDRAIL, "Checking the query"),
}
_TOOL_TEXT_BYTES = 256 * 1024
_MAX_NESTING = 20  # protobuf parsers stop at 100 levels, and each JSON level takes three
_INT32 = 2**31 - 1


def cost_info(reply: Reply | Stepped | None, usage: Usage, dollars: float) -> pb.CostInfo:
    return pb.CostInfo(
        total_cost_usd=dollars,
        llm_cost=pb.LLMCost(
            provider=reply.provider if reply else "",
            model=reply.model if reply else "",
            cost_usd=dollars,
            total_tokens=min(usage.input + usage.output, _INT32),
            input_tokens=min(usage.input, _INT32),
            output_tokens=min(usage.output, _INT32),
            cache_read_input_tokens=min(usage.cache_read, _INT32),
            cache_creation_input_tokens=min(usage.cache_write, _INT32),
        ),
    )


def turn_cost(progress: Progress) -> pb.CostInfo:
    last = progress.last_reply or next(reversed(progress.steps.ended.values()), None)
    on_tools = sum(progress.tools.spent.values())
    cost = cost_info(last, progress.usage, progress.cost - on_tools)
    cost.total_cost_usd, cost.backend_cost_usd = progress.cost, on_tools
    return cost


def context_state(turn: Turn) -> pb.ContextState:
    """A turn that was read back from the journal has no agent at hand."""
    state = pb.ContextState(context_tokens_used=turn.tokens_in_use, tools_loaded=turn.tools)
    state.active_pattern = next(iter(turn.progress.patterns), "")
    if agent := turn.agent:
        state.context_tokens_max, state.rom = agent.model.window, agent.spec.rom
    return state


def corrections(progress: Progress) -> list[pb.SelfCorrectionAttempt]:
    return [
        pb.SelfCorrectionAttempt(
            original_error=notice.text,
            strategy=notice.purpose,
            success=not (progress.checks and progress.checks.unknown_ids)
            if notice.purpose == "unknown_ids"
            else notice.tool not in progress.tools.streaks,
        )
        for notice in progress.notices
        if notice.purpose in CORRECTIONS
    ]


class Narrator:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._calls: dict[str, ToolCall] = {}
        self._running: dict[str, int] = {}  # call id to its number in the turn
        self._tools_started = 0
        self._call_began = time.monotonic()
        self._first_text_ms: int | None = None
        self._draft = ""

    def tell(self, event: Event) -> Iterator[pb.WeaveProgress]:
        match event:
            case Calling(number):
                self._call_began, self._first_text_ms, self._draft = time.monotonic(), None, ""
                yield _progress(_MODEL, min(20 + 10 * number, 90), f"Model call {number}")
            case Waiting(reason):
                self._draft = ""
                yield _progress(_MODEL, 20, reason)
            case Draft(text, pieces) if text != self._draft:
                self._draft = text
                yield self._text(50, "Generating", text, pieces, is_token_stream=True)
            case Heartbeat() if self._draft:  # an event without the text would void it
                yield self._text(50, "Generating", self._draft, 0, is_token_stream=True)
            case Heartbeat():
                yield _progress(_TOOL if self._running else _MODEL, 50, "Still working")
            case Relayed(asked=asked, decided=None):
                yield asking(asked)
            case Entry(body=body):
                yield from self._stored(body)

    def _stored(self, body: Body) -> Iterator[pb.WeaveProgress]:
        match body:
            case Reply():
                self._calls, self._draft = {call.id: call for call in body.calls}, ""
                yield self._text(100, "Model call ended", body.text, body.usage.output)
            case ToolStarted(call_id):
                call = self._calls[call_id]
                if stage := _STAGES_OF_TOOLS.get(call.name):
                    yield _progress(stage[0], 50, stage[1], tool_name=call.name)
                yield self._tool_started(call)
            case ToolResult() if body.call_id in self._running:
                yield self._tool_ended(body)
            case ToolResult(outcome="denied"):  # it never started, but a client may be asking
                self._running[body.call_id] = self._tools_started
                yield self._tool_ended(body)
            case Asked() if body.id in self._turn.progress.tools.undecided:
                yield asking(body)
            case Notice(purpose="wrap_up"):
                yield _progress(_MODEL, 90, "A limit was reached; asking for a final answer")
            case Notice(purpose="no_answer") | Started():
                pass
            case Briefed(note=note) if note:
                is_choice = body.names("pattern") or body.names("skill") or body.dropped
                yield _progress(_SELECTION if is_choice else _MODEL, 10, shorten(note, 1000))
            case Answered():
                yield _progress(_GUARDRAIL, 95, "Checking the answer")
            case Checked(checks):
                yield _progress(_GUARDRAIL, 95, str(checks) or "The checks found nothing")
            case _ if text := note_of(body)[1]:
                stage_of = {
                    Stepping: _TOOL,
                    Stepped: _TOOL,
                    Queued: _MODEL,
                    Resumed: _MODEL,
                    Judged: _GUARDRAIL,
                }
                percent = 0 if isinstance(body, Queued) else 50
                yield _progress(stage_of.get(type(body), _CORRECTION), percent, shorten(text, 1000))

    def completed(self) -> pb.WeaveProgress:
        found = checks_metadata(self._turn.progress)
        answer = fitted(self._turn.progress.answer, REPLY_BYTES // (3 if found else 2))
        return _progress(
            pb.EXECUTION_STAGE_COMPLETED,
            100,
            "Query completed successfully",  # Loom's CLI compares these words
            partial_content=answer,
            partial_result=pb.ExecutionResult(
                type="text", data_json=answer, backend_metadata=found
            ),
            cost=turn_cost(self._turn.progress),
            context_state=context_state(self._turn),
        )

    def failed(self, error: TreadleError) -> pb.WeaveProgress:
        text = fitted(error.message, _TOOL_TEXT_BYTES)
        return _progress(pb.EXECUTION_STAGE_FAILED, 100, text, partial_content=text)

    def _text(
        self, percent: int, message: str, text: str, tokens: int, **more: Any
    ) -> pb.WeaveProgress:
        if self._first_text_ms is None:
            self._first_text_ms = int((time.monotonic() - self._call_began) * 1000)
        return _progress(
            _MODEL,
            percent,
            message,
            partial_content=fitted(text),
            token_count=tokens,
            ttft_ms=self._first_text_ms,
            **more,
        )

    def _tool_started(self, call: ToolCall) -> pb.WeaveProgress:
        self._tools_started = self._running[call.id] = self._tools_started + 1
        progress = self._tool_event(call.id, call.name, "Running", is_tool_started=True)
        with suppress(ToolError, OverflowError):
            if len(call.arguments) <= _TOOL_TEXT_BYTES:
                arguments = parse_arguments(call.arguments)
                progress.tool_input.update(arguments if _is_shallow(arguments) else {})
        return progress

    def _tool_ended(self, result: ToolResult) -> pb.WeaveProgress:
        text, is_ok = fitted(result.text, _TOOL_TEXT_BYTES), result.outcome == "ok"
        progress = self._tool_event(
            result.call_id,
            result.name,
            "Finished" if is_ok else "Failed",
            is_tool_completed=True,
            tool_success=is_ok,
            tool_error="" if is_ok else text,
            tool_duration_ms=result.duration_ms,
        )
        del self._running[result.call_id]
        if is_ok:
            _set_value(progress, text)
        return progress

    def _tool_event(self, call_id: str, name: str, verb: str, **more: Any) -> pb.WeaveProgress:
        name, percent = shorten(name, 200), min(50 + 5 * self._running[call_id], 90)
        return _progress(
            _TOOL, percent, f"{verb} {name}", tool_name=name, tool_call_id=call_id, **more
        )


def _progress(
    stage: pb.ExecutionStage.ValueType, percent: int, message: str, **more: Any
) -> pb.WeaveProgress:
    return pb.WeaveProgress(
        stage=stage, progress=percent, message=message, timestamp=int(time.time()), **more
    )


def asking(asked: Asked) -> pb.WeaveProgress:
    arguments, question = (
        fitted(asked.arguments, _TOOL_TEXT_BYTES),
        fitted(asked.question, _TOOL_TEXT_BYTES),
    )
    request = pb.HITLRequestInfo(
        request_id=asked.id,
        question_id=asked.id,
        question=f"{question} {arguments}" if asked.about == "approval" else question,
        request_type="approval" if asked.about == "approval" else "decision",
        priority="normal",
        timeout_seconds=max(math.ceil(asked.expires_at - time.time()), 1)
        if asked.expires_at
        else 0,
        context_json=arguments,
        options=options_for(asked.about),
    )
    if asked.about == "question":
        given = parse_arguments(asked.arguments)
        request.request_type, request.priority = given["request_type"], given["priority"]
        request.context_json = fitted(json.dumps(given["context"] or {}), _TOOL_TEXT_BYTES)
    return _progress(
        pb.EXECUTION_STAGE_HUMAN_IN_THE_LOOP,
        50,
        f"Waiting for a person ({asked.id})",
        tool_name=asked.tool,
        tool_call_id=asked.call_id,
        hitl_request=request,
    )


def _set_value(progress: pb.WeaveProgress, text: str) -> None:
    """A JSON object or list goes as a structure, anything else as text."""
    with suppress(ValueError, OverflowError, RecursionError):
        if text[:1] in ("{", "[") and _is_shallow(value := json.loads(text, parse_constant=str)):
            if isinstance(value, dict):
                progress.tool_result.struct_value.SetInParent()
                progress.tool_result.struct_value.update(value)
            else:
                progress.tool_result.list_value.SetInParent()
                progress.tool_result.list_value.extend(value)
            return
    progress.tool_result.string_value = text


def _is_shallow(value: object, depth: int = 0) -> bool:
    children = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return depth <= _MAX_NESTING and all(_is_shallow(child, depth + 1) for child in children)
