// One row of a step: its start, or all of it record by record.

import { named } from "./colours.js";
import { el, fill, link } from "./dom.js";
import { count, plural } from "./format.js";
import { origin, recordSection } from "./record.js";
import { excerpt } from "./text.js";

const MOST_PLACES = 4;
const MOST_RECORDS = 200;

/** `context` has the `job` and the `step`, `readWhole(number)`, and `go(step, row, sought)`. */
export function rowArticle(row, number, context, sought) {
  const [heading, body] = [el("span", { class: "row spacer" }), el("div")];
  const error = el("p", { class: "error", role: "alert" });
  const toggle = link("", () => (toggle.ariaExpanded === "true" ? close() : open()));
  const article = el("article", {}, el("header", { class: "row" }, heading, toggle), error, body);

  function show(isWhole, content) {
    fill(heading, named(row.source),
      el("span", { class: "muted" }, `Row ${count(number)} · epoch ${row.epoch} · ${plural(row.records.length, "record")}`));
    fill(toggle, isWhole ? "Show less" : "Show whole");
    toggle.ariaExpanded = isWhole;
    body.replaceChildren(...content);
  }

  function close() {
    show(false, start(row));
    article.scrollIntoView({ block: "nearest" });
  }

  async function open() {
    try {
      fill(error);
      if (!hasText(row)) {
        fill(toggle, "Reading…");
        row = (await context.readWhole(number)) ?? row;
      }
      if (!hasText(row)) throw new Error("The step no longer has this row.");
      show(true, records(row, { ...context, number }, sought));
    } catch (refusal) {
      fill(toggle, "Show whole");
      fill(error, refusal.message);
    }
  }

  show(false, start(row));
  if (sought || hasText(row)) open().then(() => article.querySelector(".sought")?.focus());
  return article;
}

const hasText = (row) => "text" in row.records[0];

function start({ preview, records }) {
  const places = records.slice(0, MOST_PLACES).flatMap((record, at) => [at > 0 && " · ", ...origin(record)]);
  const more = records.length - MOST_PLACES;
  return [excerpt(preview), el("p", { class: "muted small" }, places, more > 0 && ` · and ${count(more)} more`)];
}

/** The sections of some hundred records, and a button for the next. One that is sought is among them. */
function records(row, context, sought, from = 0) {
  const found = row.records.findIndex((record) => record.file === sought?.file && record.row === sought?.row);
  const stop = Math.max(from + MOST_RECORDS, found + 1);
  const sections = row.records.slice(from, stop).map((record, at) => recordSection(record, row, context, from + at === found));
  const more = link(`… ${plural(row.records.length - stop, "more record")}`, () => {
    const next = records(row, context, null, stop);
    more.replaceWith(...next);
    next[0].focus();
  });
  return stop < row.records.length ? [...sections, more] : sections;
}
