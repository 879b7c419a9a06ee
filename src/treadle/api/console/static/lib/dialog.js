// Asking before something is changed.

import { h, redraw } from "./dom.js";
import { button, failure } from "./ui.js";

/** Says whether `act` was agreed to and has worked. If it fails, the dialog stays and says why. */
export function confirmed({ title, content, verb, act, signal }) {
  const problem = h("div.region");
  const agree = async () => {
    if (yes.ariaDisabled) return;
    yes.ariaDisabled = "true"; // `disabled` would drop the focus
    try {
      await act();
      dialog.close("done");
    } catch (error) {
      redraw(problem, failure(error));
      yes.ariaDisabled = null;
    }
  };
  const no = button("Cancel", () => dialog.close());
  const yes = button(verb, agree, "primary");
  const dialog = h(
    "dialog",
    { "aria-labelledby": "dialog-title" },
    h(
      "div.stack",
      h("h2", { id: "dialog-title" }, title),
      content,
      problem,
      h("div.actions", no, yes),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  no.focus();
  signal.addEventListener("abort", () => dialog.close());
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "done");
    });
  });
}
