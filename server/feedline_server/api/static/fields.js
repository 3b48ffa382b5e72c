// The controls that the forms of changes share.

import { el, fill } from "./dom.js";
import { readWhole } from "./numbers.js";

export const input = (name, placeholder = "", more = {}) =>
  el("input", { name, placeholder, autocomplete: "off", spellcheck: "false", ...more });
export const wholeInput = (name, placeholder) => input(name, placeholder, { inputmode: "numeric" });
export const textarea = (name, placeholder) => el("textarea", { name, placeholder, rows: 2, spellcheck: "false" });
export const labelled = (label, control) => el("label", {}, label, control);
export const checkbox = (name) => el("input", { name, type: "checkbox" });
export const ticked = (box, label) => el("label", { class: "tick" }, box, el("span", {}, label));

/** Return the whole number in a field, or undefined if it is empty. */
export const optionalWhole = (label, { value }) => (value.trim() ? readWhole(label, value) : undefined);

export const pathsInput = () => textarea("path", "Files, folders, globs or URLs under a data root, one a line");
export const readPaths = ({ value }) => value.split("\n").map((line) => line.trim()).filter(Boolean);

/** Give a field its present value. What has been typed into it stays, unless `overTyping`. */
export function setPresent(field, text, overTyping = false) {
  const shown = overTyping || !isEdited(field) ? text : field.value;
  [field.defaultValue, field.value] = [text, shown];
}

export const isEdited = (field) => field.value.trim() !== field.defaultValue.trim();

/** The sources as they were written: an expanded one stands for its parts. */
export const familiesOf = ({ sources }) =>
  [...new Set(Object.entries(sources).map(([name, { family }]) => family ?? name))];

/** Offer these names. The chosen one stays chosen even if it is gone, so none takes its place unasked. */
export function offer(select, names) {
  const chosen = select.value || names[0];
  const option = (name) => el("option", { value: name }, name || "Choose…");
  fill(select, [...new Set([...names, chosen])].map(option));
  select.value = chosen;
}
