// The one way in which the page changes a job: a dialog, a dry run, its warnings, then the change.
// Polling never touches a dialog, so what is typed stays.

import { jobPath, request } from "./api.js";
import { el, fill, remark } from "./dom.js";
import { follow } from "./notice.js";

const PREPARING_MS = 500;

// crypto.randomUUID is missing where the page is served without TLS.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const openJob = () => new URLSearchParams(location.hash.slice(1)).get("job");

/** Show what a change that needs no typing would do, and make it on Apply. `done` gets the change. */
export function confirmChange(title, body, done) {
  new ChangeForm({ id: "confirm", title, read: () => ({ body }), done, confirms: true }).open().submit();
}

export class ChangeForm {
  #job = openJob();
  #options;
  #dialog;
  #note = el("input", { name: "note", placeholder: "Why, for the log", autocomplete: "off" });
  #review = el("div", { class: "review", role: "status", tabindex: -1 });
  #error = el("p", { class: "error", role: "alert" });
  #close = el("button", { type: "button", onclick: () => this.#dialog.close() });
  #apply = el("button", { type: "submit", class: "primary", "data-writes": "" });
  /** The change whose dry run is on show. Apply sends this one, and an edit drops it. */
  #reviewed = null;
  #turn = 0;
  #isSending = false;
  // The same body goes under the same key, so a retry after a lost answer changes nothing twice.
  #keys = new Map();

  constructor(options) {
    const { id, title, fields = [] } = (this.#options = options);
    const onsubmit = (event) => (event.preventDefault(), this.submit());
    this.#dialog = el("dialog", { id, "aria-labelledby": `${id}-title` },
      el("form", { onsubmit },
        el("h2", { id: `${id}-title` }, title, el("span", { class: "muted" }, " in ", el("bdi", {}, this.#job))),
        el("div", { class: "fields", oninput: () => this.#edit() }, fields),
        el("label", {}, "Note", this.#note),
        this.#review,
        this.#error,
        el("footer", {}, this.#close, this.#apply)));
    this.#dialog.oncancel = (event) => this.#isSending && event.preventDefault();
    this.#dialog.onclose = () => (this.#edit(), this.#dialog.remove());
  }

  open() {
    this.#edit();
    document.body.append(this.#dialog);
    this.#dialog.showModal();
    return this;
  }

  #edit() {
    this.#turn += 1;
    this.#reviewed = null;
    fill(this.#review);
    fill(this.#error);
    fill(this.#close, "Cancel");
    fill(this.#apply, "Apply");
    this.#apply.disabled = false;
  }

  async submit() {
    const turn = ++this.#turn;
    fill(this.#error);
    this.#apply.disabled = true;
    try {
      if (this.#reviewed) return await this.#send(this.#reviewed);
      const change = await this.#options.read();
      for (;;) {
        const { warnings, state } = await this.#ask(change, true);
        if (turn !== this.#turn) return;
        this.#reviewed = change;
        this.#apply.disabled = false;
        fill(this.#review, warnings.map((text) => el("p", { class: "banner warn" }, text)),
          !warnings.length && remark("There are no warnings."));
        if (state !== "preparing") return;
        await new Promise((resume) => setTimeout(resume, PREPARING_MS));
      }
    } catch (refusal) {
      fill(this.#error, refusal.message);
      this.#apply.disabled = false;
    }
  }

  async #send(change) {
    this.#isSending = this.#close.disabled = true;
    try {
      const made = await this.#ask(change, false);
      follow(made, this.#job);
      this.#dialog.close();
      this.#options.done?.(made);
    } finally {
      this.#isSending = this.#close.disabled = false;
    }
  }

  async #ask(change, isDry) {
    const body = JSON.stringify({ ...change.body, note: this.#note.value || null });
    if (!this.#keys.has(body)) this.#keys.set(body, newKey());
    const path = `${jobPath(this.#job)}/changes?partial=true&dry_run=${isDry}`;
    return (await request(path, { method: "POST", body, key: !isDry && this.#keys.get(body) })).data;
  }
}

/** `read` returns the body, or throws what is wrong with the form. `done` gets the answer. */
export function openFixedForm(dialog, { method, path, read, done }) {
  const form = dialog.querySelector("form");
  const error = form.querySelector(".error");
  const button = form.querySelector("[type=submit]");
  // The same body goes under the same key, so a retry after a lost answer changes nothing twice.
  const keys = new Map();
  form.onsubmit = async (event) => {
    event.preventDefault();
    fill(error);
    button.disabled = true;
    try {
      const body = JSON.stringify({ ...read(), note: form.elements.note.value || null });
      if (!keys.has(body)) keys.set(body, newKey());
      const { data } = await request(path, { method, body, key: keys.get(body) });
      dialog.close();
      done(data);
    } catch (refusal) {
      fill(error, refusal.message, refusal.status === 0 && " It is safe to send this again.");
    } finally {
      button.disabled = false;
    }
  };
  form.reset();
  fill(error);
  dialog.showModal();
}
