import { get, route } from "../lib/api.js";
import { h, redraw, region } from "../lib/dom.js";
import { shortHash } from "../lib/format.js";
import { poll } from "../lib/poll.js";
import {
  address,
  badge,
  button,
  card,
  facts,
  failure,
  hash,
  heading,
  link,
  muted,
  notice,
  operatorsOnly,
  pager,
  table,
  time,
} from "../lib/ui.js";
import { canaryCard, checksCard, standing } from "../parts/deployment.js";
import { diffView } from "../parts/diff.js";
import { promote, rollBack, withdraw } from "../parts/releases.js";
import { agentState } from "./agents.js";

const SECONDS = 4;
const EVENTS = 25;

export async function agentPage(page) {
  const { id, query, caller, signal, reload } = page;
  const path = route`treadle/v1/agents/${id}`;
  const read = (part, fields) => get(`${path}/${part}`, fields, { signal });
  const readAgent = async () => ({
    metadata: {},
    ...(await get(route`v1/agents/${id}`, {}, { signal })),
  });
  if (!caller.isOperator) {
    return [
      agentHeading(await readAgent()),
      operatorsOnly("an agent's revisions and checks", caller),
    ];
  }

  const problem = h("div.region");
  const top = region((agent, deployment) => [
    agentHeading(agent, deployment.name && mainActions(deployment, ask)),
    warnings(agent),
    standing(deployment),
  ]);
  const [checks, canary] = [region(checksCard), region(canaryCard)];
  const [changes, history] = [
    region(changesCard),
    region((...data) => historyCard(...data, page, ask)),
  ];
  let seen;
  let isAsking = false;

  async function ask(dialog, deployment, revision) {
    if (isAsking) return;
    isAsking = true;
    try {
      if (await dialog(deployment, signal, revision)) reload();
    } catch (error) {
      redraw(problem, failure(error));
    }
    isAsking = false;
  }

  async function look() {
    const { deployment } = await read("deployment");
    const { checks: results, canary: traffic, ...steady } = deployment;
    checks.show(results, steady.candidate || steady.live, steady.stage);
    canary.show(traffic);
    if (JSON.stringify(steady) === seen) return;
    const [agent, { events = [] }, compared] = await Promise.all([
      readAgent(),
      read("revisions", { limit: EVENTS + 1, offset: query.offset }),
      compare(steady, query, read),
    ]);
    top.show(agent, steady);
    changes.show(compared, Boolean(query.from), id);
    history.show(events, steady);
    seen = JSON.stringify(steady);
  }

  await look();
  poll(signal, SECONDS, look, (error) => redraw(problem, failure(error, reload)));
  return [top.node, problem, h("div.pair", canary.node, checks.node), changes.node, history.node];
}

function agentHeading(agent, actions) {
  const chat =
    agent.status === "running" &&
    h("a.button", { href: address("chat", "", { agent: agent.name }) }, "Chat");
  return heading(agent.name, {
    back: link("#/agents", "Agents"),
    state: [agentState(agent), muted(agent.metadata.model)],
    about: facts(agent.metadata.description),
    actions: [chat, actions],
  });
}

function warnings({ metadata }) {
  const lines = [metadata.degraded, metadata.warnings]
    .filter(Boolean)
    .flatMap((text) => text.split("\n"));
  const items = lines.map((line) => h("li", line));
  return items.length > 0 && notice("warn", "Warnings", h("ul", items));
}

async function compare({ live, candidate, previous, disk }, query, read) {
  if (!live || !(query.from || candidate || previous || (disk && disk !== live))) return {};
  try {
    return await read("diff", { fromRevision: query.from, toRevision: query.to });
  } catch (error) {
    if (error.status !== 400 && error.status !== 404) throw error;
    return { refusal: error.message };
  }
}

function changesCard({ diff, refusal }, isChosen, id) {
  const none =
    refusal ?? "Nothing to compare yet. Edit the agent's file, and the change shows here.";
  const ends = diff && [hash(diff.fromRevision), " → ", hash(diff.toRevision)];
  const aside = facts(ends, isChosen && link(address("agents", id), "Show the latest"));
  const shown = card(
    "Changes",
    aside,
    h("div.body.stack", diff ? diffView(diff) : h("p.muted", none)),
  );
  shown.toggleAttribute("data-scroll-to", isChosen);
  return shown;
}

function historyCard(events, deployment, { id, query }, ask) {
  const { live } = deployment;
  const offer = (row) => {
    const { revision } = row;
    const own = events.filter((each) => each.revision === revision);
    if (!live || row !== own[0]) return null;
    if (revision === live) return muted("Live now");
    const name = shortHash(revision);
    const href = address("agents", id, { from: live, to: revision, offset: query.offset });
    const onclick = () => ask(rollBack, deployment, revision);
    const wasLive = own.some(({ event }) => event === "live" || event === "restored");
    return h(
      "div.actions",
      wasLive && h("button.small", { "aria-label": `Restore ${name}`, onclick }, "Restore"),
      h("a.button.small", { href, "aria-label": `Compare ${name} with live` }, "Compare"),
    );
  };
  const next = events.length > EVENTS && Number(query.offset ?? 0) + EVENTS;
  const rows = table("History", events.slice(0, EVENTS), {
    Revision: ({ revision }) => hash(revision),
    Event: ({ event }) => badge(event, event === "live" ? "went live" : event),
    When: ({ at }) => time(at),
    Why: ({ by, note }) => h("div.lead", by && h("span", `By ${by}`), muted(note)),
    "Actions#": offer,
  });
  const none = h("p.body.muted", "No revision has been built yet.");
  return [
    card("History", null, events.length ? rows : none),
    pager(`agents/${encodeURIComponent(id)}`, query, EVENTS, next),
  ];
}

function mainActions(deployment, ask) {
  const action = (text, dialog, kind) => button(text, () => ask(dialog, deployment), kind);
  if (deployment.stage !== "canary") return deployment.previous && action("Roll back", rollBack);
  return [action("Withdraw canary", withdraw), action("Promote", promote, "primary")];
}
