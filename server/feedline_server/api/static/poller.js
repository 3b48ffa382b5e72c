// Asking again and again, without becoming a load on the server.

/** The extra wait for each millisecond that an answer cost: a poller takes under 1% of a core. */
const REST = 100;
const RETRY_MS = 3000;

export class Poller {
  #ask;
  #show;
  #fail;
  #timer;
  #turn = 0;
  #running = false;

  /** `ask` makes the request; `show` takes its data and returns the least wait before the next. */
  constructor(ask, show, fail) {
    [this.#ask, this.#show, this.#fail] = [ask, show, fail];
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
    let wait = RETRY_MS;
    try {
      const { data, cost } = await this.#ask();
      if (turn === this.#turn) wait = this.#show(data) + REST * cost;
    } catch (error) {
      if (turn === this.#turn) this.#fail(error);
    }
    if (turn === this.#turn) this.#timer = setTimeout(() => this.now(), wait);
  }

  stop() {
    clearTimeout(this.#timer);
    this.#turn += 1;
    this.#running = false;
  }
}
