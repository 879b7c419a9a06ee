// Shows the page that the address names: #/SECTION, or #/SECTION/ID, each with a ?query.

import { h, redraw } from "./lib/dom.js";
import { empty, failure, heading, link } from "./lib/ui.js";
import { agentPage } from "./pages/agent.js";
import { agentsPage } from "./pages/agents.js";
import { approvalsPage } from "./pages/approvals.js";
import { chatPage } from "./pages/chat.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { sessionPage } from "./pages/session.js";
import { sessionsPage } from "./pages/sessions.js";
import { usagePage } from "./pages/usage.js";

// For each section, its page without an id and with one. A page is given { id, query, caller,
// signal, reload } and returns its nodes. The signal aborts when the page is left.
const PAGES = new Map([
  ["agents", [agentsPage, agentPage]],
  ["chat", [chatPage, chatPage]],
  ["approvals", [approvalsPage]],
  ["sessions", [sessionsPage, sessionPage]],
  ["runs", [runsPage, runPage]],
  ["usage", [usagePage]],
]);

export function followAddress({ main, mark }, caller, visit) {
  let current = new AbortController();
  let shown = null;

  async function show() {
    current.abort();
    const { signal } = (current = new AbortController());
    const [, path, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
    const [section, ...rest] = (path || (caller.isOperator ? "agents" : "chat")).split("/");
    const query = Object.fromEntries(new URLSearchParams(search));
    mark(section);
    main.setAttribute("aria-busy", "true");
    let nodes;
    try {
      const id = decodeURIComponent(rest.join("/"));
      const page = PAGES.get(section)?.[id ? 1 : 0] ?? missingPage;
      nodes = await page({ id, query, caller, signal, reload: show });
    } catch (error) {
      nodes = [heading("This page cannot be shown"), failure(error, show)];
    }
    if (signal.aborted) return;
    main.removeAttribute("aria-busy");
    // A filter or a tab keeps the focus, and a new page starts at its heading.
    const keptFocus = redraw(main, nodes) && path === shown;
    const title = main.querySelector("h1");
    document.title = `${title.textContent.slice(0, 80)} · Treadle`;
    if (!keptFocus && shown !== null) {
      (main.querySelector("[data-first-focus]") ?? title).focus({ preventScroll: true });
    }
    if (path !== shown) scrollTo(0, 0);
    main.querySelector("[data-scroll-to]")?.scrollIntoView({ block: "center" });
    shown = path;
  }

  addEventListener("hashchange", show, { signal: visit });
  visit.addEventListener("abort", () => current.abort());
  show();
}

function missingPage() {
  const back = h("p", link("#/", "Go to the first page"));
  return [heading("No such page"), empty("search", "The address names no page", back)];
}
