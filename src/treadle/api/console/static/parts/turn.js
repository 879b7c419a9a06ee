// One turn of a conversation, drawn from the events of WatchTurn as they come.

import { h, redraw } from "../lib/dom.js";
import { count, dollars, duration, sum, visible, word } from "../lib/format.js";
import { markdown } from "../lib/markdown.js";
import { address, badge, facts, link, notice, time, withCode } from "../lib/ui.js";
import { approvalCard } from "./approval.js";
import { fields, verbatim } from "./values.js";

const UNSHOWN_NOTES = ["started", "judged"];

export class TurnView {
  #steps = h("div.steps");
  #foot = h("div.turn-foot", h("span.working", "Working"));
  #draft = null;
  #calls = new Map();
  #approvals = new Map();

  constructor(turn, caller) {
    Object.assign(this, { turn, caller });
    const question = turn.question && h("div.said", h("span.unseen", "User: "), turn.question);
    this.node = h("div.turn", question, h("div.speaker", turn.agent), this.#steps, this.#foot);
  }

  apply({ textDelta, textReset, reply, toolStarted, toolEnded, asked, decided, note, ended }) {
    if (textDelta) this.#write(textDelta);
    if (textReset) this.#draft?.node.remove();
    if (reply) this.#finish(reply);
    if (textReset || reply) this.#draft = null;
    if (toolStarted) this.#call(toolStarted).start(toolStarted);
    if (toolEnded) this.#call(toolEnded).end(toolEnded);
    if (asked || decided) this.#ask(asked ?? decided);
    if (note?.text && !UNSHOWN_NOTES.includes(note.kind))
      this.#steps.append(h("p.note", note.text));
    if (ended) redraw(this.#foot, ending(ended));
  }

  /** In place of the sign that it is at work. */
  say(...content) {
    redraw(this.#foot, content);
  }

  #write(delta) {
    const draft = (this.#draft ??= { text: "", node: this.#steps.appendChild(h("div.reply")) });
    draft.text += delta;
    draft.frame ||= requestAnimationFrame(() => paint(draft));
  }

  #finish({ reasoning }) {
    const thought =
      reasoning &&
      h("details.step", h("summary", "Reasoning"), h("div.inside", markdown(reasoning)));
    if (thought) this.#steps.insertBefore(thought, this.#draft?.node ?? null);
    if (this.#draft) paint(this.#draft);
    this.#calls.clear(); // a model may use the same ids in its next reply
  }

  #call({ callId, tool }) {
    if (!this.#calls.has(callId)) {
      this.#calls.set(callId, toolCall(tool));
      this.#steps.append(this.#calls.get(callId).node);
    }
    return this.#calls.get(callId);
  }

  #ask(approval) {
    if (!this.#approvals.has(approval.id)) {
      this.#approvals.set(approval.id, approvalCard(approval, this.caller));
      this.#steps.append(this.#approvals.get(approval.id).node);
    } else if (approval.verdict) this.#approvals.get(approval.id).settle(approval);
  }
}

function paint(draft) {
  cancelAnimationFrame(draft.frame);
  draft.frame = 0;
  redraw(draft.node, markdown(draft.text));
}

function toolCall(tool) {
  const [glimpse, state] = [h("span.glimpse.clip"), h("span.state")];
  const [given, result] = [h("div.region"), h("div.region")];
  const node = h(
    "details.step",
    h("summary", h("code.clip", tool), glimpse, state),
    h("div.inside", given, result),
  );
  const start = ({ argumentsJson = "", isStored }) => {
    glimpse.textContent = visible(argumentsJson.slice(0, 200));
    redraw(given, h("h4", "Arguments"), fields(argumentsJson));
    redraw(state, !isStored && badge("running"));
  };
  const end = ({ outcome, text = "", durationMs = 0 }) => {
    redraw(result, h("h4", "Result"), verbatim(text));
    redraw(state, durationMs > 0 && duration(durationMs / 1000), badge(outcome));
  };
  return { node, start, end };
}

function ending(turn) {
  const state = word(turn.state);
  const trace = address("sessions", turn.sessionId, {
    user: turn.user,
    tab: "trace",
    turn: turn.id,
  });
  return [
    turnError(turn),
    turn.isIncomplete && notice("warn", "The model's reply was cut short or blocked."),
    facts(
      state !== "completed" && badge(state),
      time(turn.createdAt),
      duration(turn.updatedAt - turn.createdAt),
      count(sum([turn.inputTokens, turn.outputTokens]), "token"),
      turn.costUsd === undefined ? "price unknown" : dollars(turn.costUsd),
      link(trace, "Trace"),
    ),
  ];
}

export function turnError({ state, error }) {
  if (!error || word(state) === "cancelled") return null;
  return notice("bad", withCode(error.message), error.advice && h("p", withCode(error.advice)));
}
