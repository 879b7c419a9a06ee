// Starts and watches Treadle's turns from a web page. It needs nothing but fetch.

// gRPC's UNAVAILABLE, and the statuses of a proxy whose server is away.
const UNAVAILABLE = 14;
const PASSING = new Set([408, 502, 503, 504]);

/** A refusal by the server. `code` is gRPC's number, and `status` is HTTP's. */
export class TreadleError extends Error {
  constructor(body, status) {
    super(body.message ?? `HTTP ${status}`);
    this.name = "TreadleError";
    this.code = body.code;
    this.status = status;
    this.facts = body.details?.[0]?.metadata ?? {};
  }

  get mayPass() {
    return this.code === UNAVAILABLE || PASSING.has(this.status) || "retry_after" in this.facts;
  }
}

class Dropped extends Error {
  mayPass = true;
}

export class Treadle {
  #options;

  /**
   * `token` is a text, or a function that gives one for each request. A connection that is silent
   * for `silenceMs` counts as dropped. After `giveUpMs` without progress, the last error is thrown.
   */
  constructor({ url = "", token = "", retryMs = 250, silenceMs = 45000, giveUpMs = 300000 } = {}) {
    this.#options = { url: url.replace(/\/$/, ""), token, retryMs, silenceMs, giveUpMs };
  }

  /** Takes a StartTurnRequest, and gives the turn. Its key makes trying again safe. */
  start(request, { signal } = {}) {
    const key = request.idempotencyKey || request.idempotency_key || randomKey();
    const { idempotency_key, ...rest } = request;
    return this.#post("/treadle/v1/turns", { ...rest, idempotencyKey: key }, signal);
  }

  /** Stops a turn, and gives it as it ended. */
  cancel(id, { signal } = {}) {
    return this.#post("/treadle/v1/turns:cancel", { id }, signal);
  }

  /** Yields each WatchTurnResponse after `cursor` once, up to the one that has `ended`. */
  async *watch(id, { cursor = "", signal } = {}) {
    const patience = new Patience(this.#options, signal);
    const path = `/treadle/v1/turns:watch?id=${encodeURIComponent(id)}`;
    for (;;) {
      const headers = { accept: "text/event-stream", ...(cursor && { "last-event-id": cursor }) };
      try {
        for await (const { name, data } of events(this.#read(path, { headers }, signal))) {
          if (name === "failure") throw new TreadleError(data, 200);
          if (name !== "message") continue;
          patience.reset();
          cursor = data.cursor;
          if (!data.heartbeat) yield data;
          if (data.ended) return;
        }
        throw new Dropped("The stream ended before the turn did.");
      } catch (error) {
        await patience.waitOrThrow(error);
      }
    }
  }

  async #post(path, body, signal) {
    const patience = new Patience(this.#options, signal);
    const headers = { "content-type": "application/json" };
    const init = { method: "POST", headers, body: JSON.stringify(body) };
    for (;;) {
      try {
        let text = "";
        for await (const piece of this.#read(path, init, signal)) text += piece;
        return JSON.parse(text).turn;
      } catch (error) {
        await patience.waitOrThrow(error);
      }
    }
  }

  /** Yields the text of one response as it comes. */
  async *#read(path, init, signal) {
    const { url, token, silenceMs } = this.#options;
    const bearer = typeof token === "function" ? await token() : token;
    const headers = { ...init.headers, ...(bearer && { authorization: `Bearer ${bearer}` }) };
    const link = new AbortController();
    const cut = () => link.abort();
    // Made here, so that a bad URL or token is not taken for a network failure.
    const request = new Request(url + path, { ...init, headers });
    const heard = async (promise) => {
      const timer = setTimeout(cut, silenceMs);
      try {
        return await promise;
      } catch (cause) {
        throw new Dropped("The server cannot be reached, or does not allow this page.", { cause });
      } finally {
        clearTimeout(timer);
      }
    };
    signal?.throwIfAborted();
    signal?.addEventListener("abort", cut);
    try {
      const response = await heard(fetch(request, { signal: link.signal }));
      if (!response.ok) {
        throw new TreadleError(await heard(response.json().catch(() => ({}))), response.status);
      }
      const reader = response.body.getReader();
      const decoder = new TextDecoder();
      for (;;) {
        const { done, value } = await heard(reader.read());
        if (done) return;
        yield decoder.decode(value, { stream: true });
      }
    } finally {
      signal?.removeEventListener("abort", cut);
      cut();
    }
  }
}

/** Only whole events come out: the half of one that a drop leaves is sent again. */
async function* events(pieces) {
  let rest = "";
  for await (const piece of pieces) {
    const blocks = (rest + piece).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const lines = block.split("\n");
      const field = (name) => lines.find((line) => line.startsWith(name))?.slice(name.length);
      const data = field("data: ");
      if (data) yield { name: field("event: ") ?? "message", data: JSON.parse(data) };
    }
  }
}

class Patience {
  constructor(options, signal) {
    Object.assign(this, { options, signal });
    this.reset();
  }

  reset() {
    this.failures = 0;
  }

  async waitOrThrow(error) {
    const { options, signal } = this;
    signal?.throwIfAborted();
    if (this.failures === 0) this.since = Date.now();
    if (!error.mayPass || Date.now() - this.since >= options.giveUpMs) throw error;
    const backoff = options.retryMs * 2 ** Math.min(this.failures++, 5) * (0.5 + Math.random() / 2);
    await new Promise((resolve) => {
      const wake = () => {
        clearTimeout(timer);
        signal?.removeEventListener("abort", wake);
        resolve();
      };
      const timer = setTimeout(wake, Math.max(backoff, 1000 * (error.facts?.retry_after ?? 0)));
      signal?.addEventListener("abort", wake);
    });
  }
}

function randomKey() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
