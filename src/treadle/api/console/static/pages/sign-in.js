import { token } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { command, failure, field } from "../lib/ui.js";

/** `why` is what the server said of the last token. `enter` throws if the new one is no better. */
export function signIn(why, enter) {
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    placeholder: "tdl_…",
  });
  const problem = h("div.region", why && failure({ message: why }));

  async function onsubmit(event) {
    event.preventDefault();
    try {
      if (!/^[!-~]+$/.test(input.value.trim()))
        throw new Error("That is not a token. Check that it was copied whole.");
      token.set(input.value.trim());
      await enter();
    } catch (error) {
      token.clear();
      redraw(problem, failure(error));
      input.select();
    }
  }

  return h(
    "main.door",
    h(
      "form.card.body.stack",
      { onsubmit },
      h("img", { src: "icon.svg", alt: "", width: 36, height: 36 }),
      h(
        "div",
        h("h1", "Sign in to Treadle"),
        h("p.about", "With a key's token or a JWT. Only this tab keeps it."),
      ),
      problem,
      field("Token", input),
      h("button.primary", "Sign in"),
    ),
    h("p.muted", "No token? In the project's folder, run:"),
    command("treadle keys create --user NAME --role operator"),
  );
}
