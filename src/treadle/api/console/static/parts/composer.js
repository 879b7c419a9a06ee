// The box that a message is written in.

import { noticed } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { button, failure, muted } from "../lib/ui.js";

// What was typed and not sent outlasts a visit to another page, or to the sign-in form.
const drafts = new Map();

/** `send` takes the text and an idempotency key, which stays the same until it has worked. */
export function composer({ draftName, send, stop }) {
  const problem = h("div.region");
  const complain = (error) => redraw(problem, failure(noticed(error)));
  let key = newKey();

  async function onsubmit(event) {
    event.preventDefault();
    if (text.readOnly || !text.value.trim()) return;
    const name = draftName();
    text.readOnly = true;
    submit.textContent = "Sending…";
    redraw(problem);
    try {
      await send(text.value, key);
      drafts.delete(name);
      text.value = "";
      key = newKey();
    } catch (error) {
      complain(error);
    }
    text.readOnly = false;
    submit.textContent = "Send";
  }

  function onkeydown(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) onsubmit(event);
  }

  function oninput() {
    drafts.set(draftName(), text.value);
    key = newKey();
  }

  const named = {
    "aria-label": "Message",
    placeholder: "Write a message",
    "data-first-focus": true,
  };
  const text = h("textarea", { ...named, rows: 2, onkeydown, oninput }, drafts.get(draftName()));
  const submit = h("button.primary", "Send");
  const halt = button("Stop", () => stop().catch(complain));
  const setBusy = (isBusy) => {
    if (!isBusy && document.activeElement === halt) text.focus();
    halt.hidden = !isBusy;
  };
  setBusy(false);
  const row = h("div.actions", muted("Enter sends. Shift+Enter starts a line."), halt, submit);
  const node = h(
    "div.compose",
    h("div.measure.stack", problem, h("form.composer", { onsubmit }, text, row)),
  );
  return { node, setBusy, complain };
}

// Not randomUUID, which a page served over plain HTTP lacks.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
