"""A turn's spans, as a pure function of its entries. GetTrace and the export both use this."""

from typing import Any

from treadle.core import entries as journal
from treadle.core.entries import Entry
from treadle.core.model import ToolCall, Usage
from treadle.core.records import SessionRecord
from treadle.core.trace_ids import numbers_in, parent_in, span_id_of, trace_id_of
from treadle.runtime.children import step_span_id
from treadle.telemetry import names
from treadle.telemetry.messages import Message, input_message, output_message, text_message
from treadle.telemetry.spans import (
    Attributes,
    Event,
    Span,
    clipped,
    close_step,
    error_type_of,
    model_span,
    usage_attributes,
)


class Tree:
    """Takes the entries one by one, and keeps `characters` of each text: with 0, no content."""

    def __init__(self, session: SessionRecord, first: Entry, characters: int) -> None:
        self.session, self.trace_id = session, trace_id_of(session, first.turn)
        self.agent_id, self.traceparent = "", ""
        self.is_joined = False  # to a trace that another of our turns began, and no caller
        self.usage, self.model_cost, self.tool_cost, self.unpriced = Usage(), 0.0, 0.0, 0
        self.last_model = "", ""  # the provider and model of the last reply
        self._characters = characters
        attributes: Attributes = {
            names.OPERATION: names.INVOKE_AGENT,
            names.TRACE_ID: self.trace_id,
            names.TURN: f"{session.id}/{first.turn}",
            names.USER: session.owner,
        }
        self.root = Span("turn", span_id_of(self.trace_id, 0), "", "", first.at, attributes)
        self._spans = [self.root]
        self._calls: dict[str, ToolCall] = {}  # of the last reply, that have no result yet
        self._open: dict[tuple[str, str | int], Span] = {}
        self._unanswered: list[Message] = []  # what no reply has followed yet

    def spans(self, agent: str) -> list[Span]:
        """The turn's first, and a parent always before its children."""
        root = self.root
        root.name = f"{names.INVOKE_AGENT} {agent}"
        root.attributes |= {names.AGENT_ID: self.agent_id, **usage_attributes(self.usage)}
        if self.unpriced:
            root.attributes[names.UNPRICED] = self.unpriced
        else:
            root.attributes[names.COST] = self.model_cost + self.tool_cost
        for span in self._spans:
            span.attributes |= {names.AGENT: agent, names.CONVERSATION: self.session.id}
        return self._spans

    def add(self, entry: Entry) -> None:
        match body := entry.body:
            case journal.Queued():
                self._question(body)
                self._wait(entry, "queue", "queue", self.root)
            case journal.Started():
                self._question(body)
                self.root.attributes[names.REVISION] = body.revision
                if queue := self._open.pop(("wait", "queue"), None):
                    queue.close(entry.at, "ok")
                self._shown(entry)
            case journal.Reply() | journal.SideCall() | journal.FailedCall():
                self._model_call(entry, body)
            case journal.ToolStarted():
                self._tool(entry, body.call_id)
            case journal.Judged():  # about a compensation, if its call is over
                span = self._tool(entry, body.call_id) if body.call_id in self._calls else self.root
                facts: Attributes = {"tool": body.tool, "verdict": body.verdict, "rule": body.rule}
                span.events.append(Event("verdict", entry.at, facts))
            case journal.Asked():
                span = self._tool(entry, body.call_id) if body.call_id in self._calls else self.root
                about = "outcome" if body.about == "unknown" else body.about
                self._keep(self._wait(entry, body.id, about, span), names.QUESTION, body.question)
            case journal.Decided() if wait := self._open.pop(("wait", body.id), None):
                wait.close(entry.at, body.verdict, "expired" if body.verdict == "expired" else "")
                wait.attributes |= {names.DECIDED_BY: body.by} if body.by else {}
                self._keep(wait, names.ANSWER, body.text)
            case journal.ToolResult():
                self._result(entry, body)
            case journal.Compensation():
                self._compensation(entry, body)
            case journal.Stepping():
                self._step(entry, body.step, body.agent, body.call_id)
            case journal.Stepped():
                self._stepped(entry, body)
            case journal.Concluded():
                self._answer(body.text)
            case journal.Ended():
                self._end(entry.at, body)
            case _:
                self._note(entry)

    def _question(self, body: journal.Queued | journal.Started) -> None:
        self.agent_id, self.traceparent = body.agent_id, body.question.traceparent
        if parent := parent_in(self.traceparent):
            self.root.parent_id = parent.span_id
            self.root.attributes[names.TRACEPARENT] = self.traceparent
            if above := body.question.parent:
                self.is_joined = numbers_in(parent.trace_id) == (above.root, above.root_turn)
        self._keep(self.root, names.INPUT, [text_message("user", body.question.text)])

    def _model_call(self, entry: Entry, call: journal.ModelCall) -> None:
        span = model_span(span_id_of(self.trace_id, entry.seq), self.root.id, call, entry.at)
        span.start = min(max(span.start, self.root.start), span.end)
        span.attributes[names.SEQ] = entry.seq
        self._spans.append(span)
        self.usage += call.usage
        self.model_cost += call.cost or 0.0
        self.unpriced += names.UNPRICED in span.attributes
        if span.attributes[names.PURPOSE] == "reply" and self._unanswered:
            span.content[names.INPUT] = list(self._unanswered)
        if isinstance(call, journal.Reply):
            self._calls, self._unanswered = {each.id: each for each in call.calls}, []
            self.last_model = call.provider, call.model
            self._keep(span, names.OUTPUT, [output_message(call)])
            if not call.calls:
                self._answer(call.text)

    def _tool(self, entry: Entry, call_id: str) -> Span:
        """Opened by the first entry about the call, so it holds the wait for an approval."""
        if span := self._open.get(("call", call_id)):
            return span
        call = self._calls.get(call_id) or ToolCall(call_id, "", "")
        span = self._open["call", call_id] = self._tool_span(entry, call.name)
        span.attributes[names.CALL_ID] = call_id
        self._keep(span, names.ARGUMENTS, call.arguments)
        return span

    def _tool_span(self, entry: Entry, tool: str) -> Span:
        name = tool[: names.TOOL_CHARACTERS]
        attributes: Attributes = {
            names.OPERATION: names.EXECUTE_TOOL,
            names.TOOL: name,
            names.TOOL_TYPE: "function",
        }
        span_id, title = span_id_of(self.trace_id, entry.seq), f"{names.EXECUTE_TOOL} {name}"
        self._spans.append(span := Span("tool", span_id, self.root.id, title, entry.at, attributes))
        return span

    def _result(self, entry: Entry, result: journal.ToolResult) -> None:
        span = self._tool(entry, result.call_id)
        del self._open["call", result.call_id]
        self._calls.pop(result.call_id, None)
        self._close_tool(span, entry, result.outcome, result.text)
        span.attributes[names.RUN_MS] = result.duration_ms
        extras = {names.COST: result.cost, names.RETRIES: result.retries}
        span.attributes |= {name: value for name, value in extras.items() if value}
        self.tool_cost += result.cost
        self._shown(entry)

    def _compensation(self, entry: Entry, body: journal.Compensation) -> None:
        span = self._open.pop(("undo", body.step), None) or self._tool_span(entry, body.tool)
        span.attributes[names.UNDOES] = body.step
        if body.outcome:
            self._close_tool(span, entry, body.outcome, body.text)
        else:
            self._open["undo", body.step] = span

    def _close_tool(self, span: Span, entry: Entry, outcome: str, text: str) -> None:
        span.close(entry.at, outcome, "" if outcome == "ok" else f"tool_{outcome}")
        span.attributes[names.SEQ] = entry.seq
        self._keep(span, names.RESULT, text)

    def _step(self, entry: Entry, step: str, agent: str, call_id: str = "") -> Span:
        parent, span_id = (
            self._open.get(("call", call_id), self.root),
            step_span_id(self.trace_id, step),
        )
        title = f"{names.STEP} {step}"
        span = Span("step", span_id, parent.id, title, entry.at, {names.STEP_AGENT: agent})
        self._spans.append(span)
        self._open["step", step] = span
        return span

    def _stepped(self, entry: Entry, done: journal.Stepped) -> None:
        """One that a retry took over has no beginning."""
        span = self._open.get(("step", done.step)) or self._step(entry, done.step, done.agent)
        del self._open["step", done.step]
        close_step(span, done, entry.at)
        self._keep(span, names.ANSWER, done.text)
        self._keep(span, names.ERROR, done.error and done.error.error)
        self.usage += done.usage
        self.model_cost += done.cost
        self.unpriced += len(done.unpriced)

    def _wait(self, entry: Entry, key: str, about: str, parent: Span) -> Span:
        span_id = span_id_of(self.trace_id, -entry.seq)  # the entry may open its tool's span too
        span = Span("wait", span_id, parent.id, f"{names.WAIT} {about}", entry.at, {})
        self._spans.append(span)
        self._open["wait", key] = span
        return span

    def _end(self, at: float, ended: journal.Ended) -> None:
        for span in (self.root, *self._open.values()):
            span.close(at, ended.outcome, error_type_of(ended))
        self._keep(self.root, names.ERROR, ended.error)  # a provider's words may quote the prompt

    def _note(self, entry: Entry) -> None:
        if event := _event_of(entry.body):
            self.root.events.append(Event(event[0], entry.at, event[1]))
        if isinstance(notice := entry.body, journal.Notice):
            if notice.purpose == "no_answer":
                self._answer(notice.text)
            else:
                self._shown(entry)

    def _answer(self, text: str) -> None:
        self._keep(self.root, names.OUTPUT, [text_message("assistant", text)])

    def _shown(self, entry: Entry) -> None:
        if self._characters:
            self._unanswered.append(clipped(input_message(entry), self._characters))

    def _keep(self, span: Span, name: str, content: Any) -> None:
        if self._characters and content:
            span.content[name] = clipped(content, self._characters)


def _event_of(body: journal.Body) -> tuple[str, Attributes] | None:
    match body:
        case journal.Folded():
            return "fold", {"version": body.version, "first": body.first, "last": body.last}
        case journal.Evicted():
            return "eviction", {"messages": len(body.stubs)}
        case journal.Notice():
            tool: Attributes = {"tool": body.tool[: names.TOOL_CHARACTERS]} if body.tool else {}
            return "notice", {"purpose": body.purpose, **tool}
        case journal.Briefed():
            named = {
                "topics": tuple(dict.fromkeys(each.about for each in body.briefings)),
                "skills": tuple(body.names("skill")),
                "patterns": tuple(body.names("pattern")),
                "dropped_skills": body.dropped,
            }
            return "briefing", {key: ",".join(each) for key, each in named.items() if each}
        case journal.Checked():
            return "checks", {"ran": ",".join(body.checks.ran), **body.checks.figures()}
        case journal.RunBegun():
            return "run", {"workflow": body.workflow, "type": body.type}
        case journal.Spawned():
            return "spawn", {"id": body.id}
        case journal.Despawned():
            return "despawn", {"id": body.id}
        case journal.Resumed():
            return "resume", {"after_crash": body.after_crash}
        case journal.Suspended():
            return "suspend", {}
        case journal.Reset():
            return "reset", {}
        case journal.Failing():
            return "failing", {}
    return None
