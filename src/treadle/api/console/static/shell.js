// What surrounds every page: the navigation, who is signed in, and whether the server is there.

import { access, token } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { icon } from "./lib/icons.js";
import { inbox } from "./lib/inbox.js";
import { announcer, button } from "./lib/ui.js";

const SECTIONS = {
  agents: "Agents",
  chat: "Chat",
  approvals: "Approvals",
  sessions: "Sessions",
  runs: "Workflow runs",
  usage: "Usage",
};
const NEXT_THEME = { system: "light", light: "dark", dark: "system" };

export function shell(caller, signal, signIn) {
  const main = h("main", { tabindex: -1 });
  const links = new Map(
    Object.entries(SECTIONS).map(([name, title]) => [
      name,
      h("a", { href: `#/${name}` }, icon(name), h("span", title)),
    ]),
  );
  links.get("approvals").append(waitingCount(signal));

  const side = h(
    "header.side",
    h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), "Treadle"),
    h("nav", { "aria-label": "Pages" }, [...links.values()]),
    h("div.account", identity(caller), themeButton(), accountButton(caller, signIn)),
  );
  const mark = (section) => {
    for (const [name, link] of links) link.ariaCurrent = name === section ? "page" : null;
  };
  const content = h("div.content", connectionNotice(signal), main);
  return { main, mark, nodes: [skipLink(main), side, content, announcer] };
}

function skipLink(main) {
  const onclick = (event) => {
    event.preventDefault(); // the address is the router's
    main.focus();
  };
  return h("a.skip", { href: "#/", onclick }, "Skip to content");
}

function waitingCount(signal) {
  const count = h("span.count", { hidden: true });
  const show = () => {
    count.hidden = !inbox.open;
    count.replaceChildren(inbox.open > 99 ? "99+" : inbox.open, h("span.unseen", " waiting"));
  };
  inbox.addEventListener("change", show, { signal });
  inbox.follow(signal);
  return count;
}

function connectionNotice(signal) {
  const notice = h("div.away", { role: "status" });
  access.addEventListener("trouble", (event) => (notice.textContent = event.detail), { signal });
  return notice;
}

function identity({ user, role, via }) {
  const standing = via === "open" ? "open server" : role;
  return h("div.identity", h("strong.clip", { title: user }, user), h("span", standing));
}

function themeButton() {
  const root = document.documentElement;
  const toggle = h("button.quiet.square", { type: "button" });
  const show = (theme) => {
    root.dataset.theme = theme;
    toggle.title = toggle.ariaLabel = `Theme: ${theme}. Switch to ${NEXT_THEME[theme]}`;
    toggle.replaceChildren(icon(theme));
  };
  toggle.addEventListener("click", () => {
    show(NEXT_THEME[root.dataset.theme]);
    localStorage.setItem("treadle.theme", root.dataset.theme);
  });
  show(root.dataset.theme);
  return toggle;
}

function accountButton({ via }, signIn) {
  if (via === "open") return null;
  if (via === "anonymous") return button("Sign in", signIn);
  const onclick = () => {
    token.clear();
    location.hash = "";
    location.reload(); // so that nothing of this user's stays in memory
  };
  const named = { type: "button", title: "Sign out", "aria-label": "Sign out" };
  return h("button.quiet.square", { ...named, onclick }, icon("leave"));
}
