// What filled the model's window at each of a session's requests.

import { columnChart, meter } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { compact, number, percent, sum } from "../lib/format.js";
import { card, figures, muted } from "../lib/ui.js";

const SEGMENTS = { rom: "Prompt (ROM)", kernel: "Tools", l2: "Summary (L2)", l1: "Messages (L1)" };
// Below this share of the window, the columns would be too low to read beside it.
const NEAR_WINDOW = 0.2;

export function contextChart(reports) {
  const columns = reports.map((report, at) => ({
    label: `#${report.reply}`,
    title: `For message ${report.reply}`,
    values: Object.keys(SEGMENTS).map((name) =>
      Number(report.segments.find((s) => s.name === name).tokens ?? 0),
    ),
    mark: at > 0 && report.summaryVersion !== reports[at - 1].summaryVersion && "↓",
  }));
  const [last, latest] = [reports.at(-1), columns.at(-1)];
  const [size, used] = [Number(last.windowTokens), sum(latest.values)];
  const peak = Math.max(...columns.map((column) => sum(column.values)));
  const limit =
    peak > size * NEAR_WINDOW ? { value: size, label: `Window: ${number(size)}` } : null;
  const chart = columnChart({
    label: "Tokens in each request to the model",
    series: Object.values(SEGMENTS),
    columns,
    resting: { ...latest, title: "Latest request" },
    format: number,
    tick: compact,
    limit,
  });
  const remarks = [
    columns.some((column) => column.mark) && "↓ follows a fold.",
    !limit && "The window is far above this scale.",
  ];
  return [
    figures(
      ["Window", number(size), last.model],
      ["In use", percent(used / size), meter("Share of the window in use", used, size)],
      ["Largest request", number(peak), "tokens, by the server's count"],
      ["Folds", number(last.summaryVersion), "of old messages into the summary"],
    ),
    card("Tokens in each request", muted(remarks.filter(Boolean).join(" ")), h("div.body", chart)),
  ];
}
