// The rows of one step, each with its source, its records and its text.

import { jobPath, request } from "./api.js";
import { named } from "./colours.js";
import { byId, el, fill } from "./dom.js";
import { count, plural } from "./format.js";

const PAGE = 100;
const MOST_RECORDS = 4;

const form = byId("inspect").querySelector("form");
const input = form.elements.step;
let status;
let unshown = [];
let turn = 0;

export function openStep(ofJob, step) {
  status = ofJob;
  input.value = step;
  byId("inspect").showModal();
  load();
}

async function load() {
  const [mine, step] = [++turn, input.valueAsNumber];
  const show = (summary, error, rows = []) => {
    if (mine !== turn) return;
    fill(byId("step-summary"), summary);
    fill(form.querySelector(".error"), error);
    unshown = [...rows.entries()];
    byId("rows").replaceChildren();
    showMore();
  };
  fill(byId("step-summary"), "Reading…");
  try {
    const { rows } = (await request(`${jobPath(status.name)}/steps/${step}`)).data;
    const caveat = step >= status.horizon ? " It is past the horizon, so a change may still alter it." : "";
    show(`Step ${count(step)} has ${plural(rows.length, "row")}, over all ranks.${caveat}`, null, rows);
  } catch (error) {
    show(null, error.message);
  }
}

function showMore() {
  byId("rows").append(...unshown.splice(0, PAGE).map(article));
  byId("more-rows").hidden = !unshown.length;
}

function article([number, { source, epoch, records, preview }]) {
  const places = records.slice(0, MOST_RECORDS).map(({ file, row }) => `${file}, record ${count(row)}`);
  if (records.length > MOST_RECORDS) places.push(`and ${count(records.length - MOST_RECORDS)} more`);
  return el("article", {},
    el("div", { class: "row" }, named(source), el("span", { class: "muted" }, `Row ${number} · epoch ${epoch}`)),
    el("pre", {}, preview),
    el("p", { class: "muted small" }, places.join(" · ")));
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  load();
});
for (const button of form.querySelectorAll("[data-move]")) {
  button.addEventListener("click", () => {
    input.value = Math.max(0, (input.valueAsNumber || 0) + Number(button.dataset.move));
    load();
  });
}
byId("more-rows").addEventListener("click", showMore);
byId("inspect").addEventListener("close", () => byId("rows").replaceChildren());
