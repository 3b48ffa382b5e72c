// The dialog that shows the rows of one step, a page at a time.

import { jobPath, request } from "./api.js";
import { bookmark, byId, fill } from "./dom.js";
import { optionalWhole } from "./fields.js";
import { count, plural } from "./format.js";
import { rowArticle } from "./row.js";

const PAGE = 50;
const WHOLE_PAGE = 10;

const dialog = byId("inspect");
const form = dialog.querySelector("form");
const { step: stepInput, row: rowInput, whole } = form.elements;
let overview, giveFocusBack;
/** The page on show: what was asked, the answer, and the `basis` on which that was given. */
let shown = null;
let turn = 0;

export function openStep(step) {
  giveFocusBack = bookmark();
  fill(byId("inspect-job"), overview.status.name);
  dialog.showModal();
  go(step, 0);
  stepInput.select(); // Or a step typed at once would be joined to this one.
}

/** Take a job's latest overview, by which the step may have been trained on or changed. */
export function followStep(latest) {
  overview = latest;
  if (!shown) return;
  summarize();
  if (shown.basis !== basisOf(shown.step)) readAgain();
}

/** While this stays the same, so do a step's rows. */
function basisOf(step) {
  const { status, changes } = overview;
  if (step < status.cursor) return "trained";
  return [step < status.horizon, changes.filter((c) => c.step !== null && c.step <= step).map(({ id }) => id)].join();
}

const read = async (step, query) =>
  (await request(`${jobPath(overview.status.name)}/steps/${step}?${new URLSearchParams(query)}`)).data;

/** Show a step from a row on. If a record is `sought`, that row is shown whole. */
async function go(step, offset, sought) {
  [stepInput.value, rowInput.value] = [step, offset || ""];
  const query = { offset, limit: whole.checked ? WHOLE_PAGE : PAGE, full: whole.checked };
  const [mine, basis] = [++turn, basisOf(step)];
  shown = null;
  fill(byId("step-summary"), "Reading…");
  fill(form.querySelector(".error"));
  try {
    const report = await read(step, query);
    if (mine !== turn) return;
    if (!report.rows.length) throw new Error(`Step ${count(step)} has only rows 0 to ${count(report.total_rows - 1)}.`);
    show({ step, query, basis, report }, sought);
  } catch (error) {
    if (mine !== turn) return;
    clear();
    fill(form.querySelector(".error"), error.message);
  }
}

/** Rows that are still the same stay as the operator has opened them. */
async function readAgain() {
  const page = Object.assign(shown, { basis: basisOf(shown.step) });
  try {
    const report = await read(page.step, page.query);
    if (page !== shown) return;
    fill(form.querySelector(".error"));
    if (JSON.stringify(report) !== JSON.stringify(page.report)) show({ ...page, report, isAltered: true });
  } catch (error) {
    if (page !== shown) return;
    page.basis = null;
    fill(form.querySelector(".error"), `These rows may be out of date. ${error.message}`);
  }
}

function show(page, sought) {
  const { step, query, report: { rows, offset, total_rows: total } } = (shown = page);
  const readWhole = async (number) => (await read(step, { offset: number, limit: 1, full: true })).rows[0];
  const context = { job: overview.status.name, step, readWhole, go };
  const hadFocus = byId("rows").contains(document.activeElement);
  byId("rows").replaceChildren(...rows.map((row, at) => rowArticle(row, offset + at, context, !at && sought)));
  byId("rows").scrollTop = 0;
  if (hadFocus) byId("rows").focus();
  // Whole rows may come fewer at a time than were asked for, so going back by more would skip some.
  const stop = offset + rows.length;
  const back = stop < total ? rows.length : query.limit;
  turner("earlier-rows", offset > 0, () => go(step, Math.max(0, offset - back)));
  turner("later-rows", stop < total, () => go(step, stop));
  summarize();
}

function turner(id, leadsOn, onclick) {
  if (!leadsOn && byId(id) === document.activeElement) byId("rows").focus();
  Object.assign(byId(id), { hidden: !leadsOn, onclick });
}

function summarize() {
  const { step, isAltered, report: { rows, offset, total_rows: total } } = shown;
  const { cursor, horizon } = overview.status;
  fill(byId("step-summary"),
    `Step ${count(step)} has ${plural(total, "row")}, over all ranks`,
    rows.length < total ? `; these are rows ${count(offset)} to ${count(offset + rows.length - 1)}. ` : ". ",
    step < cursor ? "It has been trained on."
    : step < horizon ? "It is ahead of training, but too close for a change from here to alter it."
    : "It is past the horizon, so a change may still alter it.",
    isAltered && " A change has altered its rows since they were first shown.");
}

function clear() {
  [shown, turn] = [null, turn + 1];
  for (const id of ["step-summary", "rows"]) fill(byId(id));
  for (const id of ["earlier-rows", "later-rows"]) turner(id, false, null);
}

/** Show the step that is typed, from the row that is typed, or else a step beside it. */
function goToTyped(move) {
  try {
    const step = optionalWhole("Step", stepInput) ?? 0;
    go(Math.max(0, step + move), move ? 0 : (optionalWhole("From row", rowInput) ?? 0));
  } catch (refusal) {
    clear();
    fill(form.querySelector(".error"), refusal.message);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  goToTyped(0);
});
whole.addEventListener("change", () => form.requestSubmit());
for (const button of form.querySelectorAll("[data-move]")) {
  button.addEventListener("click", () => goToTyped(Number(button.dataset.move)));
}
dialog.addEventListener("close", () => {
  if (dialog.open) return; // It has been opened again already.
  clear();
  giveFocusBack();
});
