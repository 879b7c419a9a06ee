// Building the page from nodes. A text is only ever a text node, so nothing in it is markup.

const SVG = "http://www.w3.org/2000/svg";
const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";

/** As in h("a.big", { href }, "text", nodes). Children that are null, false or "" are left out. */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElement(tag), classes, parts);
}

export function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElementNS(SVG, tag), classes, parts);
}

function filled(element, classes, parts) {
  element.classList.add(...classes);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children(parts)) element.append(child);
  return element;
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;
const children = (parts) => parts.flat(Infinity).filter((part) => isGiven(part) && part !== "");

/** Replaces what an element holds. Says whether the focus found the same control in it again. */
export function redraw(element, ...parts) {
  const focused = document.activeElement;
  const before = focused !== element && element.contains(focused) && likeness(focused);
  element.replaceChildren(...children(parts));
  const same =
    before && [...element.querySelectorAll(FOCUSABLE)].find((c) => likeness(c) === before);
  if (same) same.focus({ preventScroll: true });
  return Boolean(same);
}

function likeness(control) {
  return `${control.tagName} ${control.dataset.key ?? (control.name || control.textContent)}`;
}

/** A part of a page that is drawn again only when its data has changed. */
export function region(draw) {
  const node = h("div.region");
  let drawn;
  const show = (...data) => {
    const wanted = JSON.stringify(data);
    if (wanted !== drawn) redraw(node, draw(...data));
    drawn = wanted;
  };
  return { node, show };
}
