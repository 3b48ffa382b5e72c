// New weights, with the shares that they lead to shown while they are typed.

import { jobPath } from "./api.js";
import { colourOf, named } from "./colours.js";
import { byId, el, fill, meter, number } from "./dom.js";
import { openFixedForm } from "./form.js";
import { percent, rounded } from "./format.js";

export function openReweight(status, done) {
  const dialog = byId("reweight");
  const { step, ramp } = dialog.querySelector("form").elements;
  const rows = Object.entries(status.sources).map(rowOf);
  const body = dialog.querySelector("tbody");
  body.replaceChildren(...rows.map(({ node }) => node));
  body.oninput = () => preview(rows);
  const read = () => ({
    weights: Object.fromEntries(rows.map(({ name, weight }) => [name, weight()])),
    step: step.value ? step.valueAsNumber : null,
    ramp_steps: ramp.valueAsNumber || 0,
  });
  openFixedForm(dialog, { method: "PUT", path: `${jobPath(status.name)}/mixture`, read, done });
  preview(rows);
}

function rowOf([name, source]) {
  const shown = rounded(source.weight);
  const input = el("input", {
    type: "number", min: 0, step: "any", required: "", value: shown, "aria-label": `Weight of ${name}`,
  });
  const outcome = el("td", { class: "outcome" });
  return {
    name,
    outcome,
    hasRunOut: source.weight > 0 && source.share === 0,
    // A weight that is left alone keeps the digits that are not shown.
    weight: () => (input.valueAsNumber === shown ? source.weight : Math.max(0, input.valueAsNumber || 0)),
    node: el("tr", {}, el("td", {}, named(name)), el("td", {}, input), number(percent(source.share)), outcome),
  };
}

function preview(rows) {
  const total = rows.reduce((sum, { hasRunOut, weight }) => sum + (hasRunOut ? 0 : weight()), 0);
  for (const { name, outcome, hasRunOut, weight } of rows) {
    const share = total ? weight() / total : 0;
    fill(outcome, hasRunOut ? "ran out" : meter(share, percent(share), colourOf(name)));
  }
}
