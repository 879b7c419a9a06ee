// One thing that a turn waits for a person to say, and the form to say it with.

import { post, route } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { visible, word } from "../lib/format.js";
import { inbox } from "../lib/inbox.js";
import { address, announce, badge, button, facts, failure, field, link, time } from "../lib/ui.js";
import { numbered } from "./diff.js";
import { fields } from "./values.js";

// The first choice is the main one.
const KINDS = {
  call: {
    title: (tool) => ["wants to run ", h("code", tool)],
    label: "Reason (optional)",
    choices: { Approve: "APPROVED", Deny: "DENIED" },
  },
  question: {
    title: () => "has a question",
    label: "Your answer",
    choices: { Answer: "ANSWERED", Approve: "APPROVED", Deny: "DENIED" },
  },
  gate: {
    title: () => "waits for approval",
    label: "Reason, or what to change",
    choices: { Approve: "APPROVED", "Send back": "ANSWERED", Deny: "DENIED" },
  },
  outcome: {
    title: (tool) => ["does not know how ", h("code", tool), " ended"],
    label: "Its result, or why it failed (optional)",
    choices: { "It worked": "DONE", "It failed": "FAILED", "Run it again": "RETRY" },
  },
};

/** Gives its node, and `settle`, which takes the approval once it has been decided elsewhere. */
export function approvalCard(approval, caller, { withOrigin = false } = {}) {
  const kind = KINDS[approval.tool === "workflow_gate" ? "gate" : word(approval.kind)];
  const title = h("h3", h("strong", approval.agent), " ", kind.title(approval.tool));
  const [state, foot] = [h("span"), h("footer")];
  const node = h(
    "article.approval",
    { tabindex: -1 },
    h("header", title, state),
    withOrigin && origin(approval, caller),
    question(approval),
    word(approval.kind) !== "question" && fields(approval.argumentsJson),
    foot,
  );

  function settle(now) {
    const hadFocus = foot.contains(document.activeElement);
    node.classList.toggle("open", !now.verdict);
    redraw(state, badge(word(now.verdict) || "waiting"));
    redraw(foot, now.verdict ? decision(now) : form(now, kind, caller, settle));
    if (hadFocus) node.focus({ preventScroll: true });
  }

  settle(approval);
  return { node, settle };
}

/** That of agent_management ends in a file, after an empty line. */
function question({ tool, question = "" }) {
  if (question === `Run ${tool}?`) return null;
  const end = tool === "agent_management" ? question.indexOf("\n\n") : -1;
  if (end < 0) return h("p.question", visible(question));
  return [h("p.question", visible(question.slice(0, end))), numbered(question.slice(end + 2))];
}

function origin({ user, sessionId, askedAt, expiresAt, verdict }, caller) {
  const mayOpen = caller.isOperator || user === caller.user;
  return facts(
    `For ${user}`,
    ["asked ", time(askedAt)],
    expiresAt && !verdict && ["expires ", time(expiresAt)],
    mayOpen && link(address("sessions", sessionId, { user }), "Open the session"),
  );
}

function decision({ decidedBy, text }) {
  return decidedBy && h("p.muted.lines", `Decided by ${decidedBy}`, text && `: ${text}`);
}

function form(approval, kind, caller, settle) {
  const isOwnQuestion = word(approval.kind) === "question" && approval.tool === "contact_human";
  if (!caller.isApprover && !isOwnQuestion) {
    return h("p.muted", "This waits for someone with the role approver.");
  }
  const text = h("textarea", { rows: 1 });
  const problem = h("div.region");
  let isSending = false;

  async function decide(verdict) {
    if (isSending) return;
    isSending = true;
    try {
      const body = {
        verdict: `VERDICT_${verdict}`,
        text: text.value,
        allUsers: approval.user !== caller.user,
      };
      const reply = await post(route`treadle/v1/approvals/${approval.id}:decide`, body);
      settle(reply.approval);
      announce(`Decided: ${word(verdict)}.`);
    } catch (error) {
      redraw(problem, failure(error));
    }
    isSending = false;
    inbox.refresh();
  }

  const choice = ([name, verdict], at) =>
    button(name, () => decide(verdict), at ? "plain" : "primary");
  const choices = h("div.actions", Object.entries(kind.choices).map(choice));
  return [h("div.decide", field(kind.label, text), choices), problem];
}
