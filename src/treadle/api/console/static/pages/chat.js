import { get, noticed, turns } from "../lib/api.js";
import { h, redraw, region } from "../lib/dom.js";
import { word } from "../lib/format.js";
import { inbox } from "../lib/inbox.js";
import { address, announce, command, empty, failure, field, heading, select } from "../lib/ui.js";
import { composer } from "../parts/composer.js";
import { listAgents, namer } from "../parts/directory.js";
import { readTurns } from "../parts/journal.js";
import { transcript } from "../parts/transcript.js";
import { TurnView } from "../parts/turn.js";

const RECENT = 20;

export async function chatPage({ id, query, caller, signal, reload }) {
  const listRecent = async () =>
    (await get("treadle/v1/sessions", { limit: RECENT }, { signal })).sessions ?? [];
  const [agents, sessions] = await Promise.all([listAgents(signal), listRecent()]);
  const usable = agents.filter(
    (agent) => agent.status === "running" || agent.status === "initializing",
  );
  if (!usable.length) {
    const how = caller.isOperator
      ? [h("p", "This writes a first one:"), command("treadle init")]
      : h("p", "Ask an operator to add one.");
    return [heading("Chat"), empty("chat", "No agent is running", how)];
  }
  const stored = id ? await readTurns(id, caller.user, namer(agents, "agent"), { signal }) : [];
  const wanted = query.agent ?? stored.at(-1)?.agent;
  const first = usable.find(({ name }) => name === (wanted ?? "default")) ?? usable[0];
  const picker = select(
    "agent",
    first.name,
    usable.map(({ name }) => [name, name]),
  );
  const welcome = region((name) => greeting(usable.find((agent) => agent.name === name)));
  const recent = region(recentList);
  const thread = transcript(
    stored.filter((turn) => turn.state),
    caller,
  );
  const open = new Set();
  let sessionId = id;

  async function send(text, idempotencyKey) {
    const turn = await turns.start(
      { text, agent: picker.value, sessionId, idempotencyKey },
      { signal },
    );
    welcome.node.remove();
    follow(turn);
    scroller.scrollTop = scroller.scrollHeight;
    if (sessionId) return;
    sessionId = turn.sessionId;
    history.replaceState(null, "", address("chat", sessionId));
    sessions.unshift({ id: sessionId, title: text.slice(0, 200), agent: turn.agent });
    recent.show(sessions, sessionId);
  }

  async function follow(turn) {
    const view = new TurnView(turn, caller);
    thread.append(view.node);
    box.setBusy(open.add(turn.id).size > 0);
    try {
      for await (const event of turns.watch(turn.id, { signal })) {
        view.apply(event);
        if (event.asked || event.decided) inbox.refresh();
        if (event.asked) announce("The turn waits for a person.");
        if (event.ended)
          announce(event.ended.answer?.slice(0, 1000) ?? `The turn is ${word(event.ended.state)}.`);
      }
    } catch (error) {
      if (!signal.aborted) view.say(failure(noticed(error), reload));
    }
    open.delete(turn.id);
    box.setBusy(open.size > 0);
  }

  // The newest first, or a queued turn would begin as the one before it stops.
  async function stop() {
    for (const turnId of [...open].reverse()) await turns.cancel(turnId, { signal });
  }

  const box = composer({ draftName: () => `${caller.user}/${sessionId}`, send, stop });
  const scroller = h("div.thread", h("div.measure", !id && welcome.node, thread));
  keepAtEnd(scroller, signal);
  picker.addEventListener("change", () => welcome.show(picker.value));
  welcome.show(first.name);
  recent.show(sessions, id);
  stored.filter((turn) => !turn.state).forEach(follow);
  if (wanted && wanted !== first.name)
    box.complain({ message: `"${wanted}" is not running, so ${first.name} is chosen.` });

  const actions = [
    field("Agent", picker),
    h(
      "a.button",
      { href: "#/chat", onclick: () => location.hash === "#/chat" && reload() },
      "New chat",
    ),
  ];
  return h(
    "div.chat",
    h("div.talk", heading("Chat", { actions }), scroller, box.node),
    recent.node,
  );
}

function greeting({ name, metadata }) {
  return empty(
    "chat",
    `Talk to ${name}`,
    h("p", metadata.description),
    h("p.muted", metadata.model),
  );
}

function recentList(sessions, current) {
  const item = ({ id, title, agent }) =>
    h(
      "a",
      { href: address("chat", id), "aria-current": id === current && "page" },
      h("span.clip", title ?? id),
      h("span.clip.muted", agent),
    );
  const none = !sessions.length && h("p.muted", "Your chats will be listed here.");
  return h(
    "nav.recent",
    { "aria-label": "Recent chats" },
    h("h2", "Recent"),
    sessions.map(item),
    none,
  );
}

/** Follows what is added, unless the reader has scrolled up. */
function keepAtEnd(scroller, signal) {
  let [isAtEnd, top] = [true, 0];
  scroller.addEventListener("scroll", () => {
    const isNear = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    isAtEnd = isNear || (isAtEnd && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  const observer = new ResizeObserver(
    () => isAtEnd && (scroller.scrollTop = scroller.scrollHeight),
  );
  observer.observe(scroller.firstChild);
  signal.addEventListener("abort", () => observer.disconnect());
}
