// How many approvals are open. It has the event "change" whenever they are not the same ones.

import { get } from "./api.js";
import { poll } from "./poll.js";

const SECONDS = 5;

class Inbox extends EventTarget {
  open = 0;
  #version;

  follow(signal) {
    this.#version = undefined;
    this.refresh();
    poll(signal, SECONDS, () => this.#look());
  }

  /** For when there is reason to expect a change. If it fails, the next poll makes up for it. */
  refresh() {
    this.#look().catch(() => {});
  }

  async #look() {
    const { open = 0, version } = await get("treadle/v1/approvals:count");
    if (version === this.#version) return;
    this.open = open;
    this.#version = version;
    this.dispatchEvent(new Event("change"));
  }
}

export const inbox = new Inbox();
