// The dialogs that change which revision is live. Each says whether it did.

import { get, post, route } from "../lib/api.js";
import { confirmed } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { announce, hash } from "../lib/ui.js";
import { diffView, widenings } from "./diff.js";

const pathOf = ({ agentId }) => route`treadle/v1/agents/${agentId}`;

/** Always with the revision that the dialog showed, as the server's default may have changed. */
const makeLive = (deployment, how, revision) => post(`${pathOf(deployment)}:${how}`, { revision });

async function diffFromLive(deployment, toRevision, signal) {
  const wanted = { fromRevision: deployment.live, toRevision };
  return (await get(`${pathOf(deployment)}/diff`, wanted, { signal })).diff;
}

export async function rollBack(deployment, signal, revision = deployment.previous) {
  const effect = [hash(revision), " goes live at once, in place of ", hash(deployment.live)];
  const { candidate } = deployment;
  const dropped = candidate && h("p", "The candidate ", hash(candidate), " is dropped too.");
  const diff = diffView(await diffFromLive(deployment, revision, signal));
  return confirmed({
    title: `Roll back ${deployment.name}?`,
    content: [h("p", effect, ". That holds until the agent's file changes."), dropped, diff],
    verb: "Roll back",
    act: () => makeLive(deployment, "rollback", revision).then(() => announce("Rolled back.")),
    signal,
  });
}

export function withdraw(deployment, signal) {
  const effect = [" takes no more turns, and every session goes to ", hash(deployment.live), "."];
  return confirmed({
    title: `Withdraw the canary of ${deployment.name}?`,
    content: h("p", hash(deployment.candidate), effect),
    verb: "Withdraw",
    act: async () => {
      // The call cannot name the canary, and would drop a newer one just as well.
      const { deployment: now } = await get(`${pathOf(deployment)}/deployment`);
      if (now.candidate !== deployment.candidate || now.stage !== "canary") {
        throw new Error("That canary has ended meanwhile, so nothing was changed.");
      }
      await makeLive(deployment, "rollback", deployment.live);
      announce("Withdrawn.");
    },
    signal,
  });
}

export async function promote(deployment, signal) {
  const effect = " goes live for every session, without waiting for the canary's verdict.";
  const wider = widenings(await diffFromLive(deployment, deployment.candidate, signal));
  return confirmed({
    title: `Promote ${deployment.name}?`,
    content: [h("p", hash(deployment.candidate), effect), wider],
    verb: "Promote",
    act: () =>
      makeLive(deployment, "promote", deployment.candidate).then(() => announce("Promoted.")),
    signal,
  });
}
