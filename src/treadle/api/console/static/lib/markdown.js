// A safe subset of Markdown, built as nodes. HTML stays text, an image is a link to it, and only
// http and https make links. Lengths and nesting are bounded, as a model may write anything.

import { h } from "./dom.js";

const MOST_CHARACTERS = 60_000;
const DEEPEST = 6;
const FENCE = /^ {0,3}(`{3,}|~{3,})/;
const HEADING = /^#{1,6} (.*)/;
const RULE = /^ {0,3}(-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) /;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /`(?<code>[^`\n]{1,500})`/,
    /\\(?<escaped>[\\`*_[\]|#])/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<target>[^\s()]{1,2000})\)/,
    /(?<bare>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)'"*])/,
    /\*\*(?<strong>\S.{0,500}?)\*\*/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_][^*_\n]{0,500})\k<mark>(?!\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function markdown(text) {
  if (text.length > MOST_CHARACTERS) return h("div.prose", h("p", text));
  return h("div.prose", blocks(text.split(/\r?\n/), 0));
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return h("p", lines.join("\n"));
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

/** Takes one block from the start of `lines`. */
function block(lines, depth) {
  const [first] = lines;
  if (FENCE.test(first)) return fenced(lines);
  if (HEADING.test(first)) return h("h3", inline(lines.shift().match(HEADING)[1]));
  if (RULE.test(first)) return lines.shift() && h("hr");
  if (QUOTE.test(first)) {
    const quoted = take(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return h("blockquote", blocks(quoted, depth + 1));
  }
  if (ITEM.test(first)) return list(lines, depth);
  if (startsTable(lines)) return table(lines);
  const goesOn = (line) =>
    line.trim() && !startsTable(lines) && ![FENCE, HEADING, QUOTE, ITEM].some((p) => p.test(line));
  return h("p", inline([lines.shift(), ...take(lines, goesOn)].join("\n")));
}

function take(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

function fenced(lines) {
  const [, fence] = lines.shift().match(FENCE);
  const code = take(lines, (line) => !line.trimStart().startsWith(fence));
  lines.shift();
  return h("pre", code.join("\n"));
}

function list(lines, depth) {
  const [, start] = lines[0].match(ITEM);
  const items = [];
  for (let found; (found = lines[0]?.match(ITEM)) && !found[1] === !start;) {
    const indent = new RegExp(`^ {0,${found[0].length}}`);
    const first = lines.shift().slice(found[0].length);
    const more = take(
      lines,
      (line) => !line.trim() || line.search(/\S/) >= found[0].search(/\S/) + 2,
    );
    items.push(
      h("li", blocks([first, ...more.map((line) => line.replace(indent, ""))], depth + 1)),
    );
  }
  return start ? h("ol", { start }, items) : h("ul", items);
}

const startsTable = ([first, second = ""]) => first.includes("|") && TABLE_RULE.test(second);

function table(lines) {
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
  const row = (tag, line) =>
    h(
      "tr",
      cells(line).map((cell) => h(tag, inline(cell.trim()))),
    );
  const [head] = lines.splice(0, 2);
  const body = take(lines, (line) => line.includes("|")).map((line) => row("td", line));
  return h("div.scroll", h("table", h("thead", row("th", head)), h("tbody", body)));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const found of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, found.index), span(found[0], found.groups));
    end = found.index + found[0].length;
  }
  return [nodes, text.slice(end)];
}

function span(whole, { code, escaped, label, target, bare, strong, em }) {
  if (code) return h("code", code);
  if (strong) return h("strong", inline(strong));
  if (em) return h("em", inline(em));
  return escaped ?? outsideLink(target ?? bare, label) ?? whole;
}

function outsideLink(target, label) {
  if (!/^https?:\/\//i.test(target) || !URL.canParse(target)) return null;
  const { href, host, origin } = new URL(target);
  const link = h(
    "a",
    { href, title: href, target: "_blank", rel: "noopener noreferrer" },
    label || target,
  );
  // A label can claim any address, and so can what stands before an @ or a look-alike letter.
  const isPlain = !label && target.startsWith(origin);
  // The text around a bdi cannot reverse it.
  return [h("bdi", link), !isPlain && h("span.muted", " (", h("bdi", host), ")")];
}
