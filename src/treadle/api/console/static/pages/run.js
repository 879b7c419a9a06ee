import { get } from "../lib/api.js";
import { h, redraw, region } from "../lib/dom.js";
import { count, dollars, duration, sum, word } from "../lib/format.js";
import { markdown } from "../lib/markdown.js";
import { poll } from "../lib/poll.js";
import { address, badge, button, card, facts, failure, heading, link, time } from "../lib/ui.js";
import { approvalCard } from "../parts/approval.js";
import { asOwner } from "../parts/directory.js";
import { graph } from "../parts/graph.js";
import { turnError } from "../parts/turn.js";
import { hasEnded } from "./runs.js";

const SECONDS = 2;
// No step has such a name.
const [INPUT, RESULT] = ["/input", "/result"];

export async function runPage(page) {
  const { id, caller, signal, reload } = page;
  const options = asOwner(page);
  const top = region((run) =>
    runHeading(run, options.user && !hasEnded(run.turn) && button("Refresh", reload)),
  );
  const asks = region((approvals = []) =>
    approvals.map((approval) => approvalCard(approval, caller).node),
  );
  const drawing = region((boxes, name) => graph(boxes, name, choose));
  const detail = region(detailCard);
  let [nodes, chosen] = [[], RESULT];

  function choose(name) {
    chosen = name;
    drawing.show(nodes, chosen);
    detail.show(nodes.find((node) => node.name === chosen));
  }

  async function look() {
    const { run, graph: order = [] } = await get(
      "treadle/v1/runs:get",
      { id, withGraph: true },
      options,
    );
    nodes = nodesOf(run, order);
    top.show(run);
    asks.show(run.turn.approvals);
    choose(chosen);
    return !hasEnded(run.turn);
  }

  // Each look at another user's run is audited, so that one waits for the button.
  if ((await look()) && !options.user)
    poll(signal, SECONDS, look, (error) => redraw(asks.node, failure(error, reload)));
  return [top.node, asks.node, h("div.pair.run", card("Steps", null, drawing.node), detail.node)];
}

function runHeading({ id, user, workflow, type, turn }, refresh) {
  const trace = address("sessions", turn.sessionId, { user, tab: "trace", turn: turn.id });
  const tokens = count(sum([turn.inputTokens, turn.outputTokens]), "token");
  return [
    heading(workflow || id, {
      back: link("#/runs", "Workflow runs"),
      state: badge(word(turn.state)),
      about: facts(
        type?.replaceAll("_", " "),
        user,
        ["begun ", time(turn.createdAt)],
        tokens,
        cost(turn.costUsd),
      ),
      actions: [refresh, h("a.button", { href: trace }, "Trace")],
    }),
    turnError(turn),
  ];
}

const cost = (value) => (value === undefined ? "price unknown" : dollars(value));

function nodesOf({ turn, user, steps = [] }, order) {
  const middle = order.map(({ name, after = [INPUT], verdict }) => {
    if (verdict) return { name, after, title: "A person", about: name, state: verdict };
    const step = steps.find((each) => each.name === name);
    const isHeld = turn.approvals?.some((approval) => approval.turnId === step.turnId);
    return {
      ...step,
      after,
      user,
      title: step.agent,
      about: name,
      state: isHeld ? "waiting" : step.state,
    };
  });
  const input = { name: INPUT, after: [], title: "Input", state: "given", text: turn.question };
  const followed = new Set(middle.flatMap((node) => node.after));
  const last = [input, ...middle].map((node) => node.name).filter((name) => !followed.has(name));
  const state = hasEnded(turn) ? word(turn.state) : "to come";
  return [
    input,
    ...middle,
    { name: RESULT, after: last, title: "Result", state, text: turn.answer ?? turn.error?.message },
  ];
}

function detailCard({ title, about, state, text, turnId, user, tokens, costUsd, durationMs }) {
  const session = turnId && address("sessions", turnId.slice(0, turnId.lastIndexOf("/")), { user });
  const spent = tokens
    ? [duration((durationMs ?? 0) / 1000), count(tokens, "token"), cost(costUsd)]
    : [];
  const said = text
    ? markdown(text)
    : h("p.muted", "No text here. Choose a step that has ended to read its answer.");
  return card(
    title,
    badge(state),
    h(
      "div.body.stack",
      about && facts(about, ...spent, session && link(session, "Open the session")),
      said,
    ),
  );
}
