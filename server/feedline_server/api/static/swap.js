// New data for a source.

import { jobPath } from "./api.js";
import { byId, el } from "./dom.js";
import { openFixedForm } from "./form.js";

export function openSwap(status, done) {
  const dialog = byId("swap");
  const { source, path, keys } = dialog.querySelector("form").elements;
  source.replaceChildren(...Object.keys(status.sources).map((name) => el("option", { value: name }, name)));
  const read = () => {
    const spec = parseKeys(keys.value);
    if (path.value.trim()) spec.path = path.value.trim();
    return { sources: Object.fromEntries([[source.value, spec]]) };
  };
  // The name goes in the body: in a URL, the browser would resolve a `..` in it.
  openFixedForm(dialog, { method: "POST", path: `${jobPath(status.name)}/changes`, read, done });
}

function parseKeys(text) {
  try {
    const keys = JSON.parse(text.trim() || "{}");
    if (keys && typeof keys === "object" && !Array.isArray(keys)) return keys;
  } catch (error) {
    throw new Error(`The other keys are not valid JSON: ${error.message}`);
  }
  throw new Error('The other keys must be a JSON object, such as {"text": "body"}.');
}
