// Two revisions compared, with what the newer may do that the older could not.

import { h } from "../lib/dom.js";
import { count, visible } from "../lib/format.js";
import { muted, notice, withCode } from "../lib/ui.js";

const MOST_LINES = 3000;
const KINDS = { "+": "ins.line", "-": "del.line", "@": "div.line.hunk" };

export function widenings({ widenings = [] }) {
  const items = widenings.map((sentence) => h("li", withCode(sentence)));
  return items.length > 0 && notice("warn", "New tools and wider permissions", h("ul", items));
}

export function diffView(diff) {
  if (!diff.files) return h("p.muted", "The files are the same.");
  return [widenings(diff), diff.files.map(fileView)];
}

/** A whole file. The numbers tell a new line from one that was wrapped. */
export function numbered(text) {
  const row = (line, at) =>
    h("div.line", h("span.number", { "aria-hidden": "true" }, at + 1), h("span", visible(line)));
  return h("div.diff.whole", text.replace(/\n$/, "").split("\n").map(row));
}

function fileView({ path, change, diff = "" }) {
  const lines = diff.replace(/\n$/, "").split("\n");
  let [before, after] = [0, 0];
  const row = (line) => {
    const hunk = line.match(/^@@ -(\d+)\S* \+(\d+)/);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    const numbers = [/^[ -]/.test(line) && before++, /^[ +]/.test(line) && after++];
    const gutter = numbers.map((number) => h("span.number", { "aria-hidden": "true" }, number));
    return h(KINDS[line[0]] ?? "div.line", gutter, h("span", visible(line)));
  };
  const rest = lines.length - MOST_LINES;
  return h(
    "div.diff",
    h("header", h("code", path), muted(change)),
    lines.slice(0, MOST_LINES).map(row),
    rest > 0 && h("p.muted", withCode(`\`treadle agents diff\` has ${count(rest, "more line")}.`)),
  );
}
