import { get, route } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, dollars, duration, number } from "../lib/format.js";
import {
  address,
  card,
  empty,
  facts,
  field,
  figures,
  filters,
  heading,
  link,
  muted,
  operatorsOnly,
  select,
  tabs,
  time,
} from "../lib/ui.js";
import { contextChart } from "../parts/context.js";
import { asOwner, listAgents, namer } from "../parts/directory.js";
import { readTurns } from "../parts/journal.js";
import { transcript } from "../parts/transcript.js";
import { waterfall } from "../parts/waterfall.js";

const TABS = new Map([
  ["transcript", ["Transcript", transcriptTab]],
  ["trace", ["Trace", traceTab]],
  ["context", ["Context", contextTab]],
]);
const MOST_TURNS = 200;

export async function sessionPage(page) {
  const { id, query, caller } = page;
  const options = asOwner(page);
  const session = await get(route`v1/sessions/${id}`, {}, options);
  const tab = TABS.has(query.tab) ? query.tab : "transcript";
  const choices = [...TABS].map(([key, [title]]) => [
    key,
    title,
    address("sessions", id, { user: query.user, tab: key }),
  ]);
  return [
    heading(session.name ?? id, {
      back: link("#/sessions", "Sessions"),
      about: facts(
        `${query.user ?? caller.user} with ${session.agentName}`,
        count(session.conversationCount, "message"),
        ["begun ", time(session.createdAt)],
        options.user && "your visit is in the audit log",
      ),
      actions: !options.user && h("a.button", { href: address("chat", id) }, "Continue in chat"),
    }),
    tabs("Views of the session", tab, choices),
    await TABS.get(tab)[1](page, session, options),
  ];
}

const noTurns = () =>
  empty("sessions", "No turns yet", h("p", "This fills once the agent has answered a message."));

async function transcriptTab({ id, query, caller, signal }, session, options) {
  const names = namer(await listAgents(signal), session.agentName);
  const turns = await readTurns(id, query.user ?? caller.user, names, options);
  return turns.length
    ? h("div.narrow", transcript(turns, caller, Number(query.message)))
    : noTurns();
}

async function traceTab({ id, query }, session, options) {
  const { turns } = await get("treadle/v1/turns", { sessionId: id, limit: MOST_TURNS }, options);
  if (!turns) return noTurns();
  const chosen = query.turn ?? turns[0].id;
  const trace = await get(route`v1/traces/${chosen}`, {}, options);
  const choices = turns.map((turn) => [
    turn.id,
    `#${turn.id.split("/").pop()} ${(turn.question ?? "").slice(0, 70)}`,
  ]);
  if (!turns.some((turn) => turn.id === chosen)) choices.push([chosen, chosen]);
  const kept = Object.entries({ user: query.user, tab: "trace" }).map(([name, value]) =>
    h("input", { type: "hidden", name, value }),
  );
  const { attributes, durationUs = 0 } = trace.rootSpan;
  return [
    filters("sessions", id, kept, field("Turn", select("turn", chosen, choices))),
    figures(
      ["Time", duration(durationUs / 1e6)],
      ["Tokens in", number(attributes["gen_ai.usage.input_tokens"])],
      ["Tokens out", number(attributes["gen_ai.usage.output_tokens"])],
      ["Cost", dollars(trace.totalCost && (trace.totalCost.totalCostUsd ?? 0))],
    ),
    card("Spans", muted(h("code", trace.id)), waterfall(trace)),
  ];
}

async function contextTab({ id, caller }, session, options) {
  if (!caller.isOperator) return operatorsOnly("what a model was sent", caller);
  const { reports } = await get(route`treadle/v1/sessions/${id}/context:sizes`, {}, options);
  return reports ? contextChart(reports) : noTurns();
}
