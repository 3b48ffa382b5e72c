// The one way in which the page changes a job: a dialog, a dry run, its warnings, then the change.
// Polling never touches a dialog, so what is typed stays.

import { jobPath, request } from "./api.js";
import { el, fill, isolate, link, remark } from "./dom.js";
import { checkbox, input, labelled, optionalWhole, ticked, wholeInput } from "./fields.js";
import { follow, tell } from "./notice.js";
import { parseJson } from "./numbers.js";

const PREPARING_MS = 500;
const TYPING_MS = 250;
const FIT_EPOCHS = "`steps_per_epoch: auto`";

// crypto.randomUUID is missing where the page is served without TLS.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const openJob = () => new URLSearchParams(location.hash.slice(1)).get("job");
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));

/** Show what a change that needs no typing would do, and make it on Apply. `done` gets the change. */
export function confirmChange(title, body, done) {
  new ChangeForm({ id: "confirm", title, read: () => ({ body }), done, confirms: true }).open();
}

/**
 * A dialog that makes one change. A change is `{ body, basis, warnings }`, or `{ cancels: id }`.
 *
 * `load(get)` shows the present values, which `get(route, query)` reads at the form's step. It runs
 * again when the step changes, or a field that bears `data-reloads`.
 * `read()` returns the change, or throws what is wrong with the form.
 * With `confirms`, the dry run is shown at once. Otherwise Apply stops only for warnings.
 */
export class ChangeForm {
  #job = openJob();
  #options;
  #dialog;
  #step = wholeInput("step", "The earliest");
  #note = input("note", "Why, for the log", { spellcheck: "true" });
  #fit = checkbox("fit");
  #fitLabel = ticked(this.#fit, `Make an epoch one pass through the data (${FIT_EPOCHS})`);
  #fields = el("fieldset", { class: "fields", hidden: "" });
  #review = el("div", { class: "review", role: "status", tabindex: -1 });
  #error = el("p", { class: "error", role: "alert", tabindex: -1 });
  #close = el("button", { type: "button", name: "close", onclick: () => this.#dialog.close() });
  // The second click of a double click would apply warnings that nobody has read.
  #apply = el("button", {
    type: "submit", class: "primary", "data-writes": "", onclick: (event) => event.detail > 1 && event.preventDefault(),
  });
  /** The change whose dry run is on show. Apply sends this one, and an edit drops it. */
  #reviewed = null;
  /** Counts edits and tries. An answer to an earlier turn is dropped. */
  #turn = 0;
  #isLoaded = false;
  #isSending = false;
  #mayBeMade = false;
  // The same body goes under the same key, so a retry after a lost answer changes nothing twice.
  #keys = new Map();

  constructor(options) {
    const { id, title, fields = [], beside, note = "", bare } = (this.#options = options);
    this.#note.value = note;
    this.#fitLabel.hidden = true;
    this.#step.dataset.reloads = "";
    const when = el("div", { class: "pair" }, labelled("At step", this.#step), beside);
    fill(this.#fields, fields, !bare && [when, labelled("Note", this.#note), this.#fitLabel]);
    const onsubmit = (event) => (event.preventDefault(), this.#try(() => this.#submit()));
    const oncancel = (event) => this.#isSending && event.preventDefault();
    const onclose = () => (this.#turn++, this.#dialog.remove());
    this.#dialog = el("dialog", { id, "aria-labelledby": `${id}-title`, oncancel, onclose },
      el("form", { onsubmit, oninput: (event) => this.#edited(event.target) },
        el("h2", { id: `${id}-title` }, title, el("span", { class: "muted" }, " in ", isolate(this.#job))),
        this.#fields,
        this.#review,
        this.#error,
        el("footer", {}, this.#close, this.#apply)));
  }

  /** Show the dialog, with all that was typed into it before. */
  open() {
    if (this.#dialog.open) return;
    document.body.append(this.#dialog);
    this.#dialog.showModal();
    this.#isLoaded = false;
    this.#reset();
    this.#try(() => this.#begin());
  }

  async #begin() {
    await this.#load();
    if (this.#options.confirms) return this.#dryRun(false);
    const first = this.#fields.querySelector(":is(input, select, textarea):not([hidden])");
    first?.focus();
    first?.select?.(); // Or a 0 typed at once would make 10 of a weight of 1.
  }

  #reset() {
    this.#turn += 1;
    this.#reviewed = null;
    fill(this.#review);
    fill(this.#error);
    this.#offer();
  }

  #offer(label = this.#options.verb ?? "Apply") {
    fill(this.#close, this.#mayBeMade || this.#options.bare ? "Close" : "Cancel");
    fill(this.#apply, label);
    this.#apply.disabled = false;
  }

  #edited(field) {
    if (field === this.#note || field.type === "search") return;
    this.#reset();
    if ("reloads" in field.dataset) this.#isLoaded = false;
    if (this.#isLoaded) return;
    const typing = pause(field === this.#step ? TYPING_MS : 0);
    this.#try(() => this.#current(typing).then(() => this.#load()), { takesFocus: false });
  }

  /** Do something as a new turn, and show why it fails. */
  async #try(action, { takesFocus = true } = {}) {
    const turn = ++this.#turn;
    fill(this.#error);
    try {
      await action();
    } catch (refusal) {
      if (turn !== this.#turn) return;
      if (!this.#mayBeMade) this.#reviewed = null;
      const reload = () => (this.#step.focus(), this.#edited(this.#step));
      const isConflict = refusal.status === 409 && this.#isLoaded && this.#options.load;
      fill(this.#review);
      fill(this.#error, refusal.message,
        isConflict && [" ", link("Show the present values", reload)]);
      this.#offer();
      if (takesFocus) this.#error.focus();
    }
  }

  /** Wait for a promise, and go no further if another turn has begun meanwhile. */
  async #current(promise) {
    const turn = this.#turn;
    const result = await promise;
    if (turn !== this.#turn) throw new Error("The form has changed.");
    return result;
  }

  async #load() {
    if (this.#isLoaded) return;
    const step = optionalWhole("At step", this.#step);
    await this.#options.load?.((route, query) => this.#current(this.#request(route, { step, ...query })));
    this.#isLoaded = true;
    this.#fields.hidden = false;
  }

  async #submit() {
    if (this.#reviewed) return this.#send(this.#reviewed);
    if (this.#fields.hidden) return this.#begin();
    await this.#load();
    await this.#dryRun(true);
  }

  /** Try the change for as long as its data is being prepared. */
  async #dryRun(mayApply) {
    const change = this.#options.read();
    const step = optionalWhole("At step", this.#step);
    change.body = { step, steps_per_epoch: this.#fit.checked ? "auto" : undefined, ...change.body };
    fill(this.#review, remark("Trying it out…"));
    this.#review.focus();
    this.#apply.disabled = true;
    for (;;) {
      const tried = change.cancels ? { warnings: [] } : await this.#current(this.#post(change, true));
      const warnings = [...(change.warnings ?? []), ...tried.warnings];
      const isPreparing = tried.state === "preparing";
      const isNews = !this.#reviewed || !isPreparing;
      this.#reviewed = change;
      if (mayApply && !isPreparing && !warnings.length) return this.#send(change);
      const then = mayApply && !warnings.length ? ", and it will be applied if that brings no warning" : "";
      const outcome = isPreparing ? `Its data is being prepared${then}.` : "";
      fill(this.#review, warnings.map((text) => el("p", { class: "banner warn" }, text)),
        remark(`This has not been applied yet. ${outcome}`));
      this.#offer(isPreparing ? "Apply without waiting" : warnings.length ? "Apply anyway" : undefined);
      if (warnings.some((text) => text.includes(FIT_EPOCHS))) this.#fitLabel.hidden = false;
      if (isNews) this.#apply.scrollIntoView({ block: "nearest" });
      if (!isPreparing) return;
      await this.#current(pause(PREPARING_MS));
    }
  }

  /** From here on the change may be made, so the notice tells of it even if the dialog goes. */
  async #send(change) {
    tell(this.#job, "A change has been sent…", "busy");
    fill(this.#review, remark("It has been sent. Waiting for the answer…"));
    this.#setSending(true);
    try {
      const { cancels } = change;
      const answer = await (cancels ? this.#request(`changes/${cancels}`, {}, { method: "DELETE" }) : this.#post(change, false));
      this.#keys.clear();
      this.#mayBeMade = false;
      follow(this.#job, answer, () => this.open());
      this.#dialog.close();
      this.#options.done?.(answer);
    } catch (refusal) {
      this.#mayBeMade = refusal.status === 0 || refusal.status >= 500;
      if (this.#mayBeMade) refusal.message += " The change may have been made: see the log.";
      tell(this.#job, this.#mayBeMade || !this.#dialog.open ? refusal.message : null, "bad");
      if (this.#mayBeMade) refusal.message += " Sending it again from here will not make it twice.";
      throw refusal;
    } finally {
      this.#setSending(false);
      dispatchEvent(new Event("changed"));
    }
  }

  #setSending(isSending) {
    this.#isSending = this.#fields.disabled = this.#close.disabled = this.#apply.disabled = isSending;
    // A browser lets a page refuse only the first Escape.
    this.#dialog.setAttribute("closedby", isSending ? "none" : "closerequest");
    if (isSending) this.#review.focus();
  }

  #post({ body, basis }, isDry) {
    const text = JSON.stringify({ ...body, note: this.#note.value || body.note });
    if (!this.#keys.has(text)) this.#keys.set(text, newKey());
    const sending = { method: "POST", body: text, key: !isDry && this.#keys.get(text) };
    return this.#request(isDry ? "dry-run" : "changes", { partial: true, basis }, sending);
  }

  async #request(route, query, options) {
    const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== undefined));
    return (await request(`${jobPath(this.#job)}/${route}?${given}`, { ...options, parse: parseJson })).data;
  }
}
