// One colour for each source that the chart draws, the same in every panel.

import { el, isolate } from "./dom.js";

export const OTHERS = "var(--others)";
let charted = [];

export function setCharted(names) {
  charted = names;
}

export const colourOf = (name) =>
  charted.includes(name) ? `var(--series-${charted.indexOf(name)})` : OTHERS;

export const named = (name, colour = colourOf(name)) =>
  el("span", { class: "name", "--colour": colour }, isolate(name));
