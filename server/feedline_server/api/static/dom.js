// Building the page. Strings become text nodes here, and nothing is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

const RTL = String.raw`\u0590-\u08ff\u200f\u202b\u202e\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}`;
const RTL_WORDS = new RegExp(`([${RTL}](?:[${RTL}\\p{M}\\u200c _./-]*[${RTL}])?)`, "u");
const CONTROLS = "a, button, input, select, summary, textarea, [tabindex]";

let isReadOnly = false;

function build(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("--")) node.style.setProperty(key, value);
    else if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else node.setAttribute(key, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat().filter((child) => child || child === 0);

/** A user's name, note or record, which runs in its own direction and moves nothing beside it. */
export const isolate = (text) => build(document.createElement("bdi"), {}, [text]);

/** Isolate the right-to-left names inside sentences, or they would swap places with numbers. */
const inOrder = (children) =>
  children.flat().flatMap((child) =>
    typeof child === "string" ? child.split(RTL_WORDS).map((part, at) => (at % 2 ? isolate(part) : part)) : child,
  );

export const el = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, ["option", "textarea"].includes(tag) ? children : inOrder(children));

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace a node's content if it differs. The keyboard stays on its control, or else goes to the node. */
export function fill(node, ...children) {
  const focused = document.activeElement;
  const place = focused !== node && node.contains(focused) && placeOf(focused);
  const next = build(node.cloneNode(false), {}, inOrder(children));
  lock(next);
  if (next.isEqualNode(node)) return;
  node.replaceChildren(...next.childNodes);
  if (place) focusAt(node, place);
}

/** Return a function that takes the keyboard back to its control, even if `fill` has replaced that. */
export function bookmark() {
  const focused = document.activeElement;
  const [panel, place] = [focused.closest("[id]"), placeOf(focused)];
  return () => (focused.isConnected ? focused.focus({ preventScroll: true }) : panel && focusAt(panel, place));
}

function focusAt(node, place) {
  const twin = [...node.querySelectorAll(CONTROLS)].find((control) => placeOf(control) === place);
  (twin ?? node).focus({ preventScroll: true });
}

/** A control is known by its label, and by the first cell of its row. */
const placeOf = (control) =>
  [control.closest("li, tr, article")?.firstChild.textContent, control.ariaLabel ?? control.textContent].join("\n");

/** Disable every control that bears `data-writes`, now and from now on, or enable them again. */
export function setReadOnly(value) {
  if (value === isReadOnly) return;
  isReadOnly = value;
  for (const control of document.querySelectorAll("[data-writes]")) control.disabled = value;
}

function lock(root) {
  if (isReadOnly) for (const control of root.querySelectorAll("[data-writes]:enabled")) control.disabled = true;
}

new MutationObserver(() => lock(document))
  .observe(document.body, { subtree: true, childList: true, attributeFilter: ["disabled"] });

/** Show a message in a banner, or hide the banner if there is none. */
export function say(banner, message, tone = "bad") {
  banner.hidden = !message;
  banner.className = `banner ${tone}`;
  fill(banner, message);
}

export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
export const link = (text, onclick, attributes = {}) =>
  el("button", { type: "button", class: "link", onclick, ...attributes }, text);
export const remark = (text) => el("p", { class: "muted" }, text);
export const number = (text) => el("td", { class: "number" }, text);

export function meter(part, text, colour = "var(--accent)") {
  const bar = el("i", { "--part": `${100 * part}%`, "--colour": colour });
  return el("div", { class: "meter" }, el("span", {}, text), bar);
}

/** A heading that starts with ">" is of a column of numbers. */
export function table(headings, rows) {
  const cells = headings.map((text) =>
    text.startsWith(">") ? el("th", { class: "number" }, text.slice(1)) : el("th", {}, text),
  );
  return el("table", {}, el("thead", {}, el("tr", {}, cells)), el("tbody", {}, rows));
}
