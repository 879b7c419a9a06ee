// The pieces that every page is made of.

import { queryText } from "./api.js";
import { h } from "./dom.js";
import { relative, shortHash } from "./format.js";
import { icon } from "./icons.js";

const TONES = {
  good: "serving live restored completed ok passed approved answered done",
  bad: "error failed denied invalid withdrawn",
  warn: "waiting interrupted compensating expired unknown degraded",
  info: "running queued checking canary initializing retry",
};

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(state)) ?? "plain";
}

export function address(section, id = "", query = {}) {
  const search = queryText(query);
  return `#/${section}${id && `/${encodeURIComponent(id)}`}${search && `?${search}`}`;
}

export const link = (href, ...content) => h("a", { href }, content);
export const badge = (state, text = state) => h(`span.badge.${toneOf(state)}`, text);
export const hash = (revision) => h("code.hash", { title: revision }, shortHash(revision));
export const command = (text) => h("pre.command", text);
export const muted = (...content) => h("span.muted", content);

export function button(text, onclick, kind = "plain") {
  return h(`button.${kind}`, { type: "button", onclick }, text);
}

export function time(at) {
  const date = new Date(at * 1000);
  return h("time", { datetime: date.toISOString(), title: date.toLocaleString() }, relative(at));
}

/** Short facts on one line. */
export function facts(...items) {
  return h(
    "div.facts",
    items.filter(Boolean).map((item) => h("span", item)),
  );
}

/** The server's messages put commands in backquotes. */
export function withCode(text = "") {
  return text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));
}

export function heading(title, { about, back, state, actions } = {}) {
  const named = h("div.title", h("h1", { tabindex: -1 }, title), state);
  const words = h("div", back && h("div.back", back), named, about && h("div.about", about));
  return h("div.heading", words, actions && h("div.actions", actions));
}

export function card(title, aside, ...content) {
  return h("section.card", h("header", h("h2", title), aside), content);
}

export function notice(tone, title, ...content) {
  return h(`div.notice.${tone}`, icon(tone), h("div", h("strong", title), content));
}

export function empty(picture, title, ...content) {
  return h("div.empty", icon(picture), h("h2", title), content);
}

export function operatorsOnly(what, caller) {
  const why = h("p", `Your role is ${caller.role}. An operator can make a key that shows more:`);
  const how = command("treadle keys create --user NAME --role operator");
  return empty("lock", `Only operators see ${what}`, why, how);
}

export function failure(error, retry) {
  const again = retry && h("p", button("Try again", retry));
  const shown = notice("bad", withCode(error.message), again);
  shown.role = "alert";
  return shown;
}

/** `columns` maps each title to a function of a row. A title that ends in # is of numbers. */
export function table(label, rows, columns) {
  const given = Object.entries(columns).filter(([, cell]) => cell);
  const kind = (title) => ({ class: title.endsWith("#") && "numeric" });
  const head = given.map(([title]) =>
    h("th", { scope: "col", ...kind(title) }, title.replace("#", "")),
  );
  const line = (row) =>
    h(
      "tr",
      given.map(([title, cell]) => h("td", kind(title), cell(row))),
    );
  const whole = h(
    "table",
    { "aria-label": label },
    h("thead", h("tr", head)),
    h("tbody", rows.map(line)),
  );
  return h("div.scroll", whole);
}

/** Each is [label, value, remark]. */
export function figures(...items) {
  const figure = ([label, value, remark]) =>
    h("div", h("dt", label), h("dd.value", value), remark && h("dd.remark", remark));
  return h("dl.figures", items.map(figure));
}

export function tabs(label, current, choices) {
  const tab = ([key, text, href]) =>
    h("a", { href, "aria-current": key === current && "page" }, text);
  return h("nav.tabs", { "aria-label": label }, choices.map(tab));
}

export const field = (label, control) => h("label.field", h("span", label), control);

/** Each option is [value, text]. */
export function select(name, chosen, options) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { name }, options.map(option));
}

/** A form whose fields are the address's query. */
export function filters(section, id, ...fields) {
  const apply = (event) => {
    event.preventDefault();
    location.hash = address(section, id, Object.fromEntries(new FormData(event.currentTarget)));
  };
  const onchange = (event) => event.target.matches("select") && apply(event);
  return h("form.filters", { onsubmit: apply, onchange }, fields);
}

export function pager(section, query, size, nextOffset) {
  const offset = Number(query.offset ?? 0);
  const to = (text, at) =>
    h("a.button", { href: address(section, "", { ...query, offset: at }) }, text);
  const links = [
    offset > 0 && to("Newer", Math.max(offset - size, 0)),
    nextOffset && to("Older", nextOffset),
  ];
  return links.some(Boolean) && h("nav.pager", { "aria-label": "More" }, links);
}

/** Read out by screen readers, and not shown. */
export const announcer = h("div.unseen", { role: "status" });
export const announce = (text) => (announcer.textContent = text);
