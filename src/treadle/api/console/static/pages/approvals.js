import { get } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { inbox } from "../lib/inbox.js";
import { empty, failure, heading, pager, tabs } from "../lib/ui.js";
import { approvalCard } from "../parts/approval.js";

const SIZE = 50;

export async function approvalsPage({ query, caller, signal, reload }) {
  const showsAll = query.show === "all";
  const [list, foot] = [h("div.region"), h("div.region")];
  const cards = new Map();

  // Cards are added and removed one by one, so that none is redrawn while someone types in it.
  async function look() {
    const wanted = {
      allUsers: caller.isApprover,
      includeDecided: showsAll,
      limit: SIZE,
      offset: query.offset,
    };
    const { approvals = [], nextOffset } = await get("treadle/v1/approvals", wanted, { signal });
    for (const [id, { node, settle }] of cards) {
      const now = approvals.find((approval) => approval.id === id);
      if (now?.verdict) settle(now);
      if (now || !node.matches(".open")) continue; // one that was decided here stays, as a receipt
      node.remove();
      cards.delete(id);
    }
    // New ones go last, so that no button moves under the pointer.
    for (const approval of approvals.filter(({ id }) => !cards.has(id))) {
      cards.set(approval.id, approvalCard(approval, caller, { withOrigin: true }));
      list.append(cards.get(approval.id).node);
    }
    redraw(foot, !cards.size && nothing(showsAll), pager("approvals", query, SIZE, nextOffset));
  }

  await look();
  // An operator's look at everyone's is audited, so it is repeated only when they have changed.
  inbox.addEventListener(
    "change",
    () => look().catch((error) => redraw(foot, failure(error, reload))),
    { signal },
  );
  const about = caller.isApprover
    ? "What every user's turns wait for a person to say."
    : "What your turns wait for. You answer questions, and an approver decides the rest.";
  const choices = [
    ["open", "Waiting", "#/approvals"],
    ["all", "All", "#/approvals?show=all"],
  ];
  return h(
    "div.narrow.stack",
    heading("Approvals", { about }),
    tabs("Approvals", showsAll ? "all" : "open", choices),
    list,
    foot,
  );
}

function nothing(showsAll) {
  const how = [
    "A call waits here if its tool has ",
    h("code", "requires_approval"),
    ", or a rule under ",
    h("code", "tools.hooks"),
    " says to ask.",
  ];
  return empty(
    "approvals",
    showsAll ? "Nothing has been asked yet" : "Nothing is waiting",
    h("p", how),
  );
}
