// The stored turns of a session. Only the latest are drawn at first.

import { h } from "../lib/dom.js";
import { button } from "../lib/ui.js";
import { TurnView } from "./turn.js";

const AT_ONCE = 30;

/** `found` is the number of a message to scroll to. */
export function transcript(turns, caller, found = 0) {
  const wanted = turns.findIndex((turn) => turn.numbers.includes(found));
  const draw = (turn) => {
    const view = new TurnView(turn, caller);
    for (const event of turn.events) view.apply(event);
    if (!turn.state) view.say(h("span.muted", "This turn had not ended when the page was loaded."));
    view.node.toggleAttribute("data-scroll-to", turn === turns[wanted]);
    return view.node;
  };
  let first = Math.max(Math.min(turns.length - AT_ONCE, wanted < 0 ? Infinity : wanted), 0);
  const earlier = button("Show earlier turns", () => {
    const from = Math.max(first - AT_ONCE, 0);
    earlier.after(...turns.slice(from, first).map(draw));
    first = from;
    if (!first) earlier.remove();
  });
  return h("div.transcript", first > 0 && earlier, turns.slice(first).map(draw));
}
