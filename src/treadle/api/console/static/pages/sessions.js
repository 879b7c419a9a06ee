import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import {
  address,
  card,
  command,
  empty,
  facts,
  field,
  filters,
  heading,
  link,
  muted,
  pager,
  select,
  table,
  time,
} from "../lib/ui.js";
import { asOwner, listAgents } from "../parts/directory.js";

const SIZE = 50;
const FAILED_PRECONDITION = 9;

export async function sessionsPage(page) {
  const { query, caller, signal } = page;
  const [agents, found] = await Promise.all([
    listAgents(signal),
    query.q?.trim() ? search(page) : list(page),
  ]);
  const form = filters(
    "sessions",
    "",
    field(
      "Search",
      h("input", {
        type: "search",
        name: "q",
        value: query.q,
        placeholder: "Words in messages and tool results",
      }),
    ),
    caller.isOperator &&
      field(
        "User",
        h("input", {
          name: "user",
          value: query.user,
          placeholder: query.q ? caller.user : "Everyone",
        }),
      ),
    !query.q &&
      field(
        "Agent",
        select("agent", query.agent, [["", "All"], ...agents.map(({ name }) => [name, name])]),
      ),
    h("button", "Search"),
  );
  const about = caller.isOperator
    ? "Every user's conversations, the newest first."
    : "Your conversations, the newest first.";
  return [heading("Sessions", { about }), form, found];
}

async function list(page) {
  const { query, caller } = page;
  const wanted = {
    agent: query.agent,
    allUsers: caller.isOperator && !query.user,
    limit: SIZE,
    offset: query.offset,
  };
  const { sessions, nextOffset } = await get("treadle/v1/sessions", wanted, asOwner(page));
  if (!sessions && (query.agent || query.user))
    return empty("search", "No session matches", h("p", link("#/sessions", "Clear the filters")));
  if (!sessions) {
    return empty(
      "sessions",
      "No sessions yet",
      h("p", link("#/chat", "Start a chat"), ", or run:"),
      command('treadle chat -m "Hello"'),
    );
  }
  const rows = table("Sessions", sessions, {
    Session: ({ id, user, title }) =>
      h("div.lead", link(address("sessions", id, { user }), title ?? "No messages"), muted(id)),
    Agent: ({ agent }) => h("span.clip.short", agent),
    User: caller.isOperator && (({ user }) => h("span.clip.short", user)),
    "Messages#": ({ messages }) => number(messages),
    "Last used#": ({ updatedAt }) => time(updatedAt),
  });
  return [h("div.card", rows), pager("sessions", query, SIZE, nextOffset)];
}

async function search(page) {
  const { query, caller } = page;
  const user = query.user ?? caller.user;
  const { hits, refusal } = await get(
    "treadle/v1/sessions:search",
    { query: query.q, limit: SIZE },
    asOwner(page),
  ).catch((error) => {
    if (error.code === FAILED_PRECONDITION) return { refusal: error.message };
    throw error;
  });
  if (refusal) {
    const back = h("p", link("#/sessions", "List the sessions"));
    return empty("search", "Searching across sessions is off", h("p", refusal), back);
  }
  const scope = caller.isOperator && `A search covers one user's sessions: here, those of ${user}.`;
  if (!hits) return empty("search", "Nothing was found", h("p", "Try other words. ", scope));
  const words = new Set(query.q.toLowerCase().match(/[\p{L}\p{N}]+/gu));
  const marked = (text) =>
    text
      .split(/([\p{L}\p{N}]+)/u)
      .map((part) => (words.has(part.toLowerCase()) ? h("mark", part) : part));
  const item = ({ sessionId, message, speaker, at, passage = "" }) =>
    h(
      "a.hit",
      { href: address("sessions", sessionId, { user, message }) },
      h("p", marked(passage)),
      facts(speaker, sessionId, time(at)),
    );
  return card("Best matches", muted(scope), hits.map(item));
}
