// Boxes and arrows from top to bottom. A node lies one row below the lowest that it follows.

import { h, svg } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { toneOf } from "../lib/ui.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y] = [220, 54, 14, 36];
const NARROWEST = 0.46; // of its width, before it scrolls
const ICONS = { good: "good", bad: "bad", warn: "warn", info: "sessions", plain: "ring" };

/** Each node is { name, after, title, about, state }, and comes after those that it names. */
export function graph(nodes, chosen, choose) {
  const { places, width, height } = layOut(nodes);
  const across = (x) => `${(x / width) * 100}%`;
  const arrows = nodes.flatMap((node) =>
    node.after.map((name) => arrow(places.get(name), places.get(node.name))),
  );
  const boxes = nodes.map(({ name, title, about, state }) => {
    const { x, y } = places.get(name);
    return h(
      `button.node.${toneOf(state)}`,
      {
        type: "button",
        "data-key": name,
        "aria-pressed": String(name === chosen),
        style: { left: across(x), top: `${y}px`, width: across(WIDTH), height: `${HEIGHT}px` },
        onclick: () => choose(name),
      },
      h("span.top", icon(ICONS[toneOf(state)]), h("strong.clip", title)),
      h("span.under.clip", h("span", state), about && ` · ${about}`),
    );
  });
  const stretched = {
    viewBox: `0 0 ${width} ${height}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  const style = {
    minWidth: `${width * NARROWEST}px`,
    maxWidth: `${width}px`,
    height: `${height}px`,
  };
  const drawing = h("div.graph", { style }, svg("svg", stretched, arrows), boxes);
  return h("div.scroll.canvas", { role: "group", "aria-label": "Steps" }, drawing);
}

function layOut(nodes) {
  const depth = new Map();
  for (const { name, after } of nodes)
    depth.set(name, Math.max(-1, ...after.map((n) => depth.get(n))) + 1);
  const rows = Map.groupBy(nodes, (node) => depth.get(node.name));
  const span = (row) => row.length * (WIDTH + GAP_X) - GAP_X;
  const width = Math.max(...[...rows.values()].map(span));
  const places = new Map();
  for (const [level, row] of rows) {
    const [left, y] = [(width - span(row)) / 2, level * (HEIGHT + GAP_Y)];
    row.forEach(({ name }, at) => places.set(name, { x: left + at * (WIDTH + GAP_X), y }));
  }
  return { places, width, height: rows.size * (HEIGHT + GAP_Y) - GAP_Y };
}

function arrow(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH / 2, from.y + HEIGHT, to.x + WIDTH / 2, to.y - 2];
  const [top, bottom] = [to.y - GAP_Y, y2 - 6];
  const middle = (top + bottom) / 2;
  const curve = `M${x1} ${y1}V${top}C${x1} ${middle} ${x2} ${middle} ${x2} ${bottom}V${y2}`;
  return svg("path", { d: `${curve}m-4 -4l4 4l4 -4` });
}
