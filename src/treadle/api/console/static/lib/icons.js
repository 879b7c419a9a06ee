// Line drawings on a grid of 20 by 20.

import { svg } from "./dom.js";

const RING = "M10 3a7 7 0 1 0 0 14a7 7 0 0 0 0-14z";
const PATHS = {
  agents: "M10 2.5l6.5 3.7v7.6L10 17.5l-6.5-3.7V6.2zM3.7 6.4L10 10l6.3-3.6M10 10v7.3",
  chat: "M5 4h10a2 2 0 0 1 2 2v6a2 2 0 0 1-2 2H9l-4 3v-3a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2z",
  approvals: "M3 11l2-7h10l2 7v5H3zM3 11h4l1 2h4l1-2h4",
  sessions: `${RING}M10 6v4l2.5 2`,
  runs: "M3 3h5v5H3zM12 12h5v5h-5zM8 5.5h4.5a2 2 0 0 1 2 2V12M5.5 8v4.5a2 2 0 0 0 2 2H12",
  usage: "M4 16v-5M8 16V4M12 16V8M16 16v-3",
  search: "M9 3.5a5.5 5.5 0 1 0 0 11a5.5 5.5 0 0 0 0-11zM13 13l4 4",
  lock: "M5 9h10v8H5zM7 9V6a3 3 0 0 1 6 0v3",
  leave: "M8 4H4v12h4M9 10h8M14 7l3 3l-3 3",
  system: `${RING}M10 3v14M10 7h6M10 10h7M10 13h6`,
  light:
    "M10 7a3 3 0 1 0 0 6a3 3 0 0 0 0-6zM10 2v2M10 16v2M2 10h2M16 10h2M4.5 4.5l1 1M14.5 14.5l1 1M4.5 15.5l1-1M14.5 5.5l1-1",
  dark: "M16.5 12A7 7 0 0 1 8 3.5A7 7 0 1 0 16.5 12z",
  ring: RING,
  good: `${RING}M7 10.2l2 2l4-4.4`,
  bad: `${RING}M7.7 7.7l4.6 4.6M12.3 7.7l-4.6 4.6`,
  warn: "M10 3l7.5 13h-15zM10 8v3.5M10 13.8v.1",
  info: `${RING}M10 9.5v4M10 6.8v.1`,
};

export function icon(name) {
  const box = { viewBox: "0 0 20 20", "aria-hidden": "true" };
  return svg("svg.icon", box, svg("path", { d: PATHS[name] }));
}
