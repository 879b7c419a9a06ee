// A trace as bars on one line of time. Each row opens to its span's attributes.

import { h, redraw } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { badge } from "../lib/ui.js";
import { pairs, verbatim } from "./values.js";

const SERIES = { chat: 0, generate_content: 0, execute_tool: 1, wait: 2 };
const KEY = { 0: "Model", 1: "Tool", 2: "Waiting", 5: "Agent" };

export function waterfall({ rootSpan, spans }) {
  const start = Number(rootSpan.startTimeUs);
  const whole = Math.max(
    1,
    ...spans.map((span) => span.startTimeUs - start + Number(span.durationUs ?? 0)),
  );
  const share = (microseconds = 0) => `${(microseconds / whole) * 100}%`;
  const under = Map.groupBy(spans.slice(1), (span) => span.parentId);

  function rows(span, depth) {
    const [kind, ...name] = span.name.split(" ");
    const place = { left: share(span.startTimeUs - start), width: share(span.durationUs) };
    const summary = h(
      "summary",
      h(
        "span.name",
        { style: { paddingLeft: `${Math.min(depth, 8) * 0.875}rem` } },
        h("span.clip", h("span.muted", kind), " ", name.join(" ")),
        span.status !== "ok" && badge(span.status, span.attributes?.["treadle.outcome"]),
      ),
      h("span.track", h(`i.series-${SERIES[kind] ?? 5}`, { style: place })),
      h("span.numeric", duration((span.durationUs ?? 0) / 1e6)),
    );
    const inside = h("div.inside");
    const row = h(
      "details.span",
      { ontoggle: () => redraw(inside, attributes(span, start)) },
      summary,
      inside,
    );
    return [row, (under.get(span.id) ?? []).map((child) => rows(child, depth + 1))];
  }

  const axis = [0, 0.5, 1].map((part) => h("span", duration((whole * part) / 1e6)));
  const key = Object.entries(KEY).map(([n, name]) => h("span", h(`i.series-${n}`), name));
  const leftOut = rootSpan.attributes["treadle.left_out"];
  return h(
    "div.waterfall",
    h("div.axis", h("span"), h("span.ticks", axis)),
    rows(rootSpan, 0),
    h("div.legend", key, leftOut && h("span", `${leftOut} more did not fit in the reply.`)),
  );
}

function attributes(span, start) {
  const events = (span.events ?? []).map((event) => [
    `${event.name}, at ${duration((event.timestampUs - start) / 1e6)}`,
    JSON.stringify(event.attributes ?? {}),
  ]);
  const all = [...Object.entries(span.attributes ?? {}).sort(), ...events];
  return pairs(all.map(([name, value]) => [name, verbatim(value)]));
}
