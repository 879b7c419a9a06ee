import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { dollars, duration, word } from "../lib/format.js";
import {
  address,
  badge,
  button,
  command,
  empty,
  heading,
  link,
  muted,
  pager,
  table,
  time,
} from "../lib/ui.js";

const SIZE = 50;

export const hasEnded = (turn) =>
  ["completed", "failed", "cancelled", "interrupted"].includes(word(turn.state));

export async function runsPage({ query, caller, signal, reload }) {
  const wanted = { allUsers: caller.isOperator, limit: SIZE, offset: query.offset };
  const { runs, nextOffset } = await get("treadle/v1/runs", wanted, { signal });
  const about = `${caller.isOperator ? "Every user's" : "Your"} runs, the newest first.`;
  const top = heading("Workflow runs", { about, actions: button("Refresh", reload) });
  if (!runs) {
    const how = h(
      "p",
      "A workflow is a file in ",
      h("code", "workflows/"),
      " that has agents work together. Start one with:",
    );
    return [
      top,
      empty("runs", "No runs yet", how, command('treadle workflows run NAME "Your input"')),
    ];
  }
  const rows = table("Runs", runs, {
    Workflow: ({ id, user, workflow, turn }) =>
      h(
        "div.lead",
        link(address("runs", id, { user }), workflow || id),
        muted(turn.question ?? id),
      ),
    State: ({ turn }) => badge(word(turn.state)),
    Type: ({ type }) => type?.replaceAll("_", " "),
    User: caller.isOperator && (({ user }) => h("span.clip.short", user)),
    "Time#": ({ turn }) => (hasEnded(turn) ? duration(turn.updatedAt - turn.createdAt) : "–"),
    "Cost#": ({ turn }) => dollars(turn.costUsd),
    "Begun#": ({ turn }) => time(turn.createdAt),
  });
  return [top, h("div.card", rows), pager("runs", query, SIZE, nextOffset)];
}
