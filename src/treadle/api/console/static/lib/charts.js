// Stacked columns. The legend gives the values of the column under the pointer, or of the one that
// the arrow keys have reached.

import { h, redraw } from "./dom.js";
import { sum } from "./format.js";

const TICKS = 4;
const MOST_LABELS = 5;

/**
 * `series` are names. Each column is { label, title, values, mark }, with a value for each series.
 * `resting` is the { title, values } that the legend has at other times. `limit` is { value, label }.
 */
export function columnChart({ label, series, columns, resting, format, tick = format, limit }) {
  const highest = Math.max(limit?.value ?? 0, ...columns.map((column) => sum(column.values)));
  const step = roundStep(highest / TICKS);
  const steps = Math.max(Math.ceil(highest / step), 1);
  const height = (value = 0) => `${(value / (step * steps)) * 100}%`;
  const legend = h("div.legend", { "aria-live": "polite" });
  let chosen = null;

  function choose(at) {
    bars[chosen]?.classList.remove("chosen");
    bars[(chosen = at)]?.classList.add("chosen");
    const { title, values } = columns[at] ?? resting;
    const entry = (name, n) =>
      h("span", h(`i.series-${n}`), h("span.clip", name), h("b", format(values[n])));
    redraw(legend, h("strong", title), series.map(entry));
  }

  function onkeydown(event) {
    const last = columns.length - 1;
    const at = {
      ArrowLeft: (chosen ?? last + 1) - 1,
      ArrowRight: (chosen ?? -1) + 1,
      Home: 0,
      End: last,
    }[event.key];
    if (at === undefined) return;
    event.preventDefault();
    choose(Math.min(Math.max(at, 0), last));
  }

  const every = Math.ceil(columns.length / MOST_LABELS);
  const bars = columns.map((column, at) =>
    h(
      "div.column",
      { onpointerenter: () => choose(at) },
      column.values.map((value, n) => h(`i.series-${n}`, { style: { height: height(value) } })),
      column.mark && h("span.mark", column.mark),
      (columns.length - 1 - at) % every === 0 && h("span.label", column.label),
    ),
  );
  const line = (kind, value, text) =>
    h(`div.${kind}`, { style: { bottom: height(value) } }, h("span", text));
  const plot = h(
    "div.plot",
    {
      tabindex: 0,
      role: "img",
      "aria-label": `${label}. The arrow keys read each column.`,
      onkeydown,
      onpointerleave: () => choose(null),
      onblur: () => choose(null),
    },
    Array.from({ length: steps + 1 }, (_, n) => line("gridline", n * step, tick(n * step))),
    bars,
    limit && line("limit", limit.value, limit.label),
  );
  choose(null);
  return h("div.chart", plot, legend);
}

/** The next of 1, 2, 5, 10, 20 and so on. */
function roundStep(least) {
  if (!least) return 1;
  const unit = 10 ** Math.floor(Math.log10(least));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= least);
}

export function meter(label, value, max) {
  const range = {
    role: "meter",
    "aria-label": label,
    "aria-valuenow": Math.min(value, max),
    "aria-valuemax": max,
  };
  return h("div.meter", range, h("i", { style: { width: `${Math.min(value / max, 1) * 100}%` } }));
}
