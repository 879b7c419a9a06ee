import { get, post, route } from "../lib/api.js";
import { confirmed } from "../lib/dialog.js";
import { h, redraw, region } from "../lib/dom.js";
import { shortHash } from "../lib/format.js";
import { poll } from "../lib/poll.js";
import {
  address,
  announce,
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
import { diffView, widenings } from "../parts/diff.js";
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
  const act = (ask) => () =>
    ask().then(
      (isDone) => isDone && reload(),
      (error) => redraw(problem, failure(error)),
    );
  const change = { path, read, signal, act };
  const top = region((agent, deployment) => [
    agentHeading(agent, deployment.name && mainActions(deployment, change)),
    warnings(agent),
    standing(deployment),
  ]);
  const [checks, canary] = [region(checksCard), region(canaryCard)];
  const [changes, history] = [
    region(changesCard),
    region((...data) => historyCard(...data, page, change)),
  ];
  let seen;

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
    state: agentState(agent),
    about: facts(agent.metadata.description, agent.metadata.model),
    actions: [chat, actions],
  });
}

function warnings({ metadata }) {
  const lines = [metadata.degraded, metadata.warnings]
    .filter(Boolean)
    .flatMap((text) => text.split("\n"));
  return (
    lines.length > 0 &&
    notice(
      "warn",
      "Warnings",
      h(
        "ul",
        lines.map((line) => h("li", line)),
      ),
    )
  );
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

function historyCard(events, deployment, { id, query }, change) {
  const { live } = deployment;
  const offer = ({ revision, event }) => {
    if (!live || revision === live) return revision === live && muted("Live now");
    const name = shortHash(revision);
    const href = address("agents", id, { from: live, to: revision, offset: query.offset });
    const restore = {
      type: "button",
      "aria-label": `Restore ${name}`,
      onclick: change.act(() => rollBack(deployment, revision, change)),
    };
    return h(
      "div.actions",
      h("a.button.small", { href, "aria-label": `Compare ${name} with live` }, "Compare"),
      ["live", "restored"].includes(event) && h("button.small", restore, "Restore"),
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
  return [
    card(
      "History",
      null,
      events.length ? rows : h("p.body.muted", "No revision has been built yet."),
    ),
    pager(`agents/${encodeURIComponent(id)}`, query, EVENTS, next),
  ];
}

function mainActions(deployment, change) {
  if (deployment.stage === "canary") {
    return [
      button(
        "Withdraw canary",
        change.act(() => withdraw(deployment, change)),
      ),
      button(
        "Promote",
        change.act(() => promote(deployment, change)),
        "primary",
      ),
    ];
  }
  return (
    deployment.previous &&
    button(
      "Roll back",
      change.act(() => rollBack(deployment, deployment.previous, change)),
    )
  );
}

async function rollBack({ name, live }, revision, { path, read, signal }) {
  const { diff } = await read("diff", { fromRevision: live, toRevision: revision });
  const effect = h(
    "p",
    hash(revision),
    " goes live at once, in place of ",
    hash(live),
    ". That holds until the agent's file changes.",
  );
  const act = () => post(`${path}:rollback`, { revision }).then(() => announce("Rolled back."));
  return confirmed({
    title: `Roll back ${name}?`,
    content: [effect, diffView(diff)],
    verb: "Roll back",
    act,
    signal,
  });
}

function withdraw({ name, live, candidate }, { path, signal }) {
  const content = h(
    "p",
    hash(candidate),
    " takes no more turns, and every session goes to ",
    hash(live),
    ".",
  );
  const act = () => post(`${path}:rollback`).then(() => announce("Withdrawn."));
  return confirmed({
    title: `Withdraw the canary of ${name}?`,
    content,
    verb: "Withdraw",
    act,
    signal,
  });
}

async function promote({ name, live, candidate }, { path, read, signal }) {
  const { diff } = await read("diff", { fromRevision: live, toRevision: candidate });
  const effect = h(
    "p",
    hash(candidate),
    " goes live for every session, without waiting for the canary's verdict.",
  );
  const act = () => post(`${path}:promote`).then(() => announce("Promoted."));
  return confirmed({
    title: `Promote ${name}?`,
    content: [effect, widenings(diff)],
    verb: "Promote",
    act,
    signal,
  });
}
