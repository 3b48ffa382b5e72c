// Asking again and again, without becoming a load on the server.

import { Refusal } from "./api.js";

/** The extra wait for each millisecond that an answer cost: a poller takes under 1% of a core. */
const REST = 100;
const RETRY_MS = 3000;
const URGENT_MS = 3000;

export class Poller {
  #ask;
  #show;
  #fail;
  #isUrgent;
  #timer;
  #turn = 0;
  #running = false;

  /**
   * `ask` makes the request; `show` takes its data and returns the least wait before the next.
   * An urgent poller rests for 3 s at most, and tells `fail` of an answer that is 3 s late, for
   * which it still waits: a server that is only slow must get to answer.
   */
  constructor(ask, show, fail, { isUrgent = false } = {}) {
    [this.#ask, this.#show, this.#fail, this.#isUrgent] = [ask, show, fail, isUrgent];
    document.addEventListener("visibilitychange", () => this.#running && this.now());
  }

  get running() {
    return this.#running;
  }

  /** Ask at once, and go on asking. An answer that is still on its way is dropped. */
  async now() {
    this.stop();
    this.#running = true;
    if (document.hidden) return;
    const turn = this.#turn;
    const late = () => this.#fail(new Refusal(0, "The server does not answer."));
    if (this.#isUrgent) this.#timer = setTimeout(late, URGENT_MS);
    let wait = RETRY_MS;
    try {
      const { data, cost } = await this.#ask();
      const rest = Math.min(REST * cost, this.#isUrgent ? URGENT_MS : Infinity);
      if (turn === this.#turn) wait = this.#show(data) + rest;
    } catch (error) {
      if (turn === this.#turn) this.#fail(error);
    }
    if (turn !== this.#turn) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.now(), wait);
  }

  stop() {
    clearTimeout(this.#timer);
    this.#turn += 1;
    this.#running = false;
  }
}
