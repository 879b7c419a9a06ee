// What a tool was given and gave back.

import { h } from "../lib/dom.js";
import { visible } from "../lib/format.js";
import { button } from "../lib/ui.js";

const FIRST_CHARACTERS = 20_000;

/** A long text is cut, and says so. */
export function verbatim(text) {
  const shown = h("pre.verbatim", visible(text.slice(0, FIRST_CHARACTERS)));
  if (text.length <= FIRST_CHARACTERS) return shown;
  const more = button("Show the rest", () => {
    shown.textContent = visible(text);
    more.remove();
  });
  return h("div.stack", shown, h("div", more));
}

/** A JSON object as its fields, and anything else as it is. */
export function fields(json = "") {
  const entries = Object.entries(objectIn(json) ?? {});
  if (!entries.length || entries.length > 100) return verbatim(json);
  const text = (value) =>
    typeof value === "string" && value ? value : JSON.stringify(value, null, 2);
  return pairs(entries.map(([name, value]) => [visible(name), verbatim(text(value))]));
}

export function pairs(entries) {
  return h(
    "dl.pairs",
    entries.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

export function objectIn(json) {
  const withoutTexts = json.replace(/\\./g, "").replace(/"[^"]*"/g, "");
  if (/\d{16}/.test(withoutTexts)) return null; // JavaScript would round such a number
  try {
    const value = JSON.parse(json);
    return Object.getPrototypeOf(value) === Object.prototype ? value : null;
  } catch {
    return null;
  }
}
