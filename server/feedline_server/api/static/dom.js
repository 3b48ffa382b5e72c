// Building the page. Strings become text nodes here, and nothing is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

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

export const el = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace a node's content only if it differs, so that a poll keeps focus and selection. */
export function fill(node, ...children) {
  const next = node.cloneNode(false);
  next.append(...present(children));
  if (!next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}

/** Show a message in a banner, or hide the banner if there is none. */
export function say(banner, message, tone = "bad") {
  banner.hidden = !message;
  banner.className = `banner ${tone}`;
  fill(banner, message);
}

export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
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
