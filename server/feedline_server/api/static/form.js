// A dialog that sends a change. Polling never touches it, so what is typed stays.

import { request } from "./api.js";
import { fill } from "./dom.js";

// crypto.randomUUID is missing where the page is served without TLS.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** `read` returns the body, or throws what is wrong with the form. `done` gets the answer. */
export function openForm(dialog, { method, path, read, done }) {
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
