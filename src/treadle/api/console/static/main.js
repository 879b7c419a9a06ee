// Finds out who is calling, and then shows the console or the sign-in form.

import { access, get, isSignedOut, token } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { failure } from "./lib/ui.js";
import { signIn } from "./pages/sign-in.js";
import { followAddress } from "./router.js";
import { shell } from "./shell.js";

let visit = new AbortController();

async function enter() {
  const caller = await get("treadle/v1/caller");
  caller.role = caller.role.replace("ROLE_", "").toLowerCase();
  caller.isOperator = caller.role === "operator";
  caller.isApprover = caller.role !== "caller";
  visit = new AbortController();
  const frame = shell(caller, visit.signal, () => askForToken(""));
  document.body.replaceChildren(...frame.nodes);
  followAddress(frame, caller, visit.signal);
  access.addEventListener("lost", (event) => askForToken(event.detail), { signal: visit.signal });
}

function askForToken(why) {
  visit.abort();
  const hadToken = Boolean(token.get());
  token.clear();
  document.title = "Sign in · Treadle";
  document.body.replaceChildren(signIn(hadToken ? why : "", enter));
  document.querySelector("input").focus();
}

async function start() {
  try {
    await enter();
  } catch (error) {
    if (isSignedOut(error)) askForToken(error.message);
    else document.body.replaceChildren(h("main.door", failure(error, start)));
  }
}

start();
