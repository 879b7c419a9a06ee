import { get } from "../lib/api.js";
import { columnChart } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { compact, count, dollars, number, percent, sum } from "../lib/format.js";
import {
  card,
  command,
  empty,
  field,
  figures,
  filters,
  heading,
  link,
  muted,
  notice,
  select,
  table,
} from "../lib/ui.js";

const PERIODS = ["7", "30", "90"];
const MOST_SERIES = 6;
const MOST_PAGES = 20;
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

export async function usagePage({ query, caller, signal }) {
  const period = PERIODS.includes(query.days) ? query.days : "30";
  const by = query.by === "model" ? "model" : "agent";
  const days = Array.from({ length: period }, (_, n) =>
    new Date(Date.now() - (period - 1 - n) * 864e5).toISOString().slice(0, 10),
  );
  const isEveryone = caller.isOperator && query.whose !== "mine";
  const { rows, total, isCut } = await readUsage(
    { by: ["day", by], since: days[0], allUsers: isEveryone },
    signal,
  );
  const form = filters(
    "usage",
    "",
    field(
      "Period",
      select(
        "days",
        period,
        PERIODS.map((length) => [length, `Last ${length} days`]),
      ),
    ),
    field(
      "Split by",
      select("by", by, [
        ["agent", "Agent"],
        ["model", "Model"],
      ]),
    ),
    caller.isOperator &&
      field(
        "Users",
        select("whose", query.whose, [
          ["", "Everyone"],
          ["mine", "Only me"],
        ]),
      ),
  );
  const top = heading("Usage", {
    about: `${isEveryone ? "Everyone's" : "Your"} tokens and cost, by UTC day.`,
    actions: form,
  });
  if (!rows.length) {
    const how = h(
      "p",
      "Each call to a model is counted here. ",
      link("#/chat", "Start a chat"),
      ", or run:",
    );
    return [
      top,
      empty("usage", "Nothing was used in this period", how, command('treadle chat -m "Hello"')),
    ];
  }
  const groups = [...Map.groupBy(rows, (row) => row[by] ?? "(none)")].sort(
    ([, a], [, b]) => tokensOf(b) - tokensOf(a),
  );
  const unpriced =
    total.unpricedCalls && `${count(total.unpricedCalls, "call")} with no known price`;
  const key = unpriced && muted("? marks unknown prices");
  return [
    top,
    isCut &&
      notice(
        "warn",
        "There is more than the plots and the table can hold. Choose a shorter period.",
      ),
    figures(
      ["Cost", dollars(total.costUsd), unpriced && [total.costUsd ? "plus " : "", unpriced]],
      ["Tokens in", compact(total.inputTokens), `${percent(total.cacheHitRate)} from the cache`],
      ["Tokens out", compact(total.outputTokens)],
      ["Calls", number(total.calls), `${number(total.failedCalls)} failed`],
    ),
    h(
      "div.pair",
      card("Tokens", null, plot("Tokens by day", groups, days, tokensOf, compact)),
      card(
        "Cost",
        key,
        total.costUsd === undefined
          ? noPrices()
          : plot("Cost by day", groups, days, costOf, dollars, isUnpriced),
      ),
    ),
    h("div.card", totals(by, groups)),
  ];
}

async function readUsage(wanted, signal) {
  const rows = [];
  for (let page = 1, offset = 0; ; page++) {
    const reply = await get("treadle/v1/usage", { ...wanted, limit: 500, offset }, { signal });
    rows.push(...(reply.rows ?? []));
    offset = reply.nextOffset;
    if (!offset || page === MOST_PAGES) return { rows, total: reply.total, isCut: Boolean(offset) };
  }
}

const added = (rows, name) => sum(rows.map((row) => row[name]));
const tokensOf = (rows) => added(rows, "inputTokens") + added(rows, "outputTokens");
const isUnpriced = (rows) => rows.some((row) => row.unpricedCalls);

/** What is known of it, or undefined if nothing is. */
function costOf(rows) {
  return added(rows, "costUsd") || (isUnpriced(rows) ? undefined : 0);
}

function noPrices() {
  return h(
    "p.body.muted",
    "No price is known for these models. Set ",
    h("code", "llm.price"),
    " in the agent's file.",
  );
}

function plot(label, groups, days, measure, format, isMarked = () => false) {
  const others = groups.slice(MOST_SERIES - 1).flatMap(([, rows]) => rows);
  const shown =
    groups.length > MOST_SERIES
      ? [...groups.slice(0, MOST_SERIES - 1), ["Others", others]]
      : groups;
  const columns = days.map((day) => {
    const parts = shown.map(([, rows]) => rows.filter((row) => row.day === day));
    const title = DAY.format(new Date(day));
    return { label: title, title, values: parts.map(measure), mark: isMarked(parts.flat()) && "?" };
  });
  const resting = { title: "Whole period", values: shown.map(([, rows]) => measure(rows)) };
  return h(
    "div.body",
    columnChart({ label, series: shown.map(([name]) => name), columns, resting, format }),
  );
}

function totals(by, groups) {
  return table(`Usage by ${by}`, groups, {
    [by === "agent" ? "Agent" : "Model"]: ([name]) => h("div.lead", h("strong", name)),
    "Calls#": ([, rows]) => number(added(rows, "calls")),
    "Tokens in#": ([, rows]) => number(added(rows, "inputTokens")),
    "Tokens out#": ([, rows]) => number(added(rows, "outputTokens")),
    "Cost#": ([, rows]) => [
      dollars(costOf(rows)),
      costOf(rows) > 0 && isUnpriced(rows) && muted(" + unknown"),
    ],
  });
}
