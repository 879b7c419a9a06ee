// Calls to the server's HTTP routes, with the token.

import { Treadle, TreadleError } from "../../treadle.js";

const ROOT = new URL("../../", import.meta.url).href;
const UNAUTHENTICATED = 16;
const AWAY = "The server cannot be reached. Check that it is running.";

export const token = {
  get: () => sessionStorage.getItem("treadle.token") ?? "",
  set: (value) => sessionStorage.setItem("treadle.token", value),
  clear: () => sessionStorage.removeItem("treadle.token"),
};

/** Has the events "lost", if the token is refused, and "trouble", whose text is empty once over. */
export const access = new EventTarget();
const tell = (name, detail) => access.dispatchEvent(new CustomEvent(name, { detail }));

/** Starts, watches and stops turns, across dropped connections. */
export const turns = new Treadle({ url: ROOT, token: token.get });

export const isSignedOut = (error) => error.code === UNAUTHENTICATED;

/** Passes an error on, and has the console ask for a token if that is what it is about. */
export function noticed(error) {
  if (isSignedOut(error)) tell("lost", error.message);
  return error;
}

/** A template tag, as in route`v1/agents/${name}`, which encodes each value. */
export function route(texts, ...values) {
  if (values.some((value) => value === "." || value === "..")) {
    throw new Error("A browser cannot send a name made of dots. Use the treadle command.");
  }
  return String.raw(texts, ...values.map(encodeURIComponent));
}

/** With `user`, an operator acts as that user. The server audits each such call. */
export async function get(path, query = {}, { signal, user } = {}) {
  return (await request(`${path}?${queryText(query)}`, { signal, user })).json();
}

export async function post(path, body = {}) {
  return (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
}

/** Yields the messages of a streaming route. */
export async function* stream(path, { signal, user } = {}) {
  for await (const line of lines(chunks(await request(path, { signal, user })))) {
    const { result, error } = JSON.parse(line);
    if (error) throw noticed(new TreadleError(error, 200));
    yield result;
  }
}

/** Yields the whole lines in pieces of UTF-8. */
export async function* lines(pieces) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const piece of pieces) {
    const parts = decoder.decode(piece, { stream: true }).split("\n");
    parts[0] = rest + parts[0];
    rest = parts.pop();
    yield* parts;
  }
}

export function queryText(query) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, value]),
  );
  return String(new URLSearchParams(pairs.filter(([, value]) => value)));
}

async function* chunks(response) {
  const reader = response.body.getReader();
  for (let read = await reader.read(); !read.done; read = await reader.read()) yield read.value;
}

async function request(path, { user, ...init }) {
  const headers = new Headers();
  if (token.get()) headers.set("authorization", `Bearer ${token.get()}`);
  // A header takes only bytes, which the server reads as UTF-8.
  if (user) headers.set("x-user-id", String.fromCharCode(...new TextEncoder().encode(user)));
  let response;
  try {
    response = await fetch(ROOT + path, { ...init, headers });
  } catch (cause) {
    init.signal?.throwIfAborted();
    tell("trouble", `${AWAY} What you see may be out of date.`);
    throw new Error(AWAY, { cause });
  }
  if (response.ok) {
    tell("trouble", "");
    return response;
  }
  const error = new TreadleError(await response.json().catch(() => ({})), response.status);
  if (error.mayPass) tell("trouble", `${error.message} What you see may be out of date.`);
  throw noticed(error);
}
