import { get } from "../lib/api.js";
import { h, redraw, region } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { poll } from "../lib/poll.js";
import {
  address,
  badge,
  card,
  command,
  empty,
  failure,
  hash,
  heading,
  link,
  muted,
  table,
  withCode,
} from "../lib/ui.js";
import { listAgents } from "../parts/directory.js";

const SECONDS = 10;

export async function agentsPage({ caller, signal, reload }) {
  const list = region((agents) => agentTable(agents, caller));
  const problems = region(problemList);

  async function look() {
    const [agents, status] = await Promise.all([
      listAgents(signal),
      caller.isOperator ? get("treadle/v1/status", {}, { signal }) : {},
    ]);
    list.show(agents.map(({ uptimeSeconds, ...steady }) => steady));
    // A turn that waits is the inbox's business.
    const listed = (status.problems ?? []).filter((problem) => problem.kind !== "waiting_turn");
    problems.show(listed, status.unlistedProblems);
  }

  await look();
  poll(signal, SECONDS, look, (error) => redraw(problems.node, failure(error, reload)));
  const about = caller.isOperator
    ? "Save a file, and it goes live once it passes."
    : "Those that you may talk to.";
  return [heading("Agents", { about }), problems.node, list.node];
}

export function agentState({ status, error, metadata }) {
  if (status !== "running") return badge(status);
  const isOnItsWay = ["checking", "canary"].includes(metadata.stage);
  return [
    badge("serving"),
    isOnItsWay && badge(metadata.stage),
    error && badge("error", "needs attention"),
    metadata.degraded && badge("degraded"),
  ];
}

function agentTable(agents, caller) {
  if (!agents.length && !caller.isOperator) {
    return empty(
      "agents",
      "No agents for you yet",
      h("p", "Ask an operator to add one, or for a key that may use one."),
    );
  }
  if (!agents.length) {
    const how = h(
      "p",
      "Save a YAML file in the project's ",
      h("code", "agents/"),
      " folder, or have one written:",
    );
    return empty("agents", "No agents yet", how, command("treadle init"));
  }
  const chat = ({ name }) =>
    h(
      "a",
      { href: address("chat", "", { agent: name }), "aria-label": `Chat with ${name}` },
      "Chat",
    );
  return h(
    "div.card",
    table("Agents", agents, {
      Agent: ({ name, metadata }) =>
        h("div.lead", link(address("agents", name), name), h("span.muted", metadata.description)),
      Status: (agent) => h("div.badges", agentState(agent)),
      Model: ({ metadata }) => h("span.clip.short", { title: metadata.model }, metadata.model),
      Revision: ({ metadata }) => metadata.revision && hash(metadata.revision),
      "Sessions#": caller.isOperator && ((agent) => number(agent.activeSessions)),
      "Talk#": (agent) => agent.status === "running" && chat(agent),
    }),
  );
}

function problemList(problems, { waiting_turn, ...unlisted } = {}) {
  if (!problems.length) return null;
  const item = ({ severity, subject, message, fix, file, line }) => {
    const tone = severity === "SEVERITY_ERROR" ? "bad" : "warn";
    const place = file ? h("code", line ? `${file}:${line}` : file) : h("strong", subject);
    return h(
      `li.${tone}`,
      icon(tone),
      h("div", h("p", place, " ", message), h("p.muted", withCode(fix))),
    );
  };
  const more = Object.keys(unlisted).length > 0 && muted("Only the first 20 of each kind");
  return card("Needs attention", more, h("ul.problems", problems.map(item)));
}
