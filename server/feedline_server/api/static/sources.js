// The table of sources: share, epochs and skips.

import { colourOf, named } from "./colours.js";
import { byId, el, fill, meter, number, remark, table } from "./dom.js";
import { brief, count, matches, percent, rounded } from "./format.js";

export const MOST_ROWS = 100;
export const FILTER_FROM = 9;
const HEADINGS = ["Source", ">Weight", ">Share", ">Samples", "Epochs", ">Skipped"];

export function showSources(status) {
  const all = Object.entries(status.sources);
  const filter = byId("source-filter");
  filter.hidden = all.length < FILTER_FROM && !filter.value;
  const wanted = all.filter(([name]) => matches(name, filter.value));
  const rows = wanted.sort(([, a], [, b]) => b.share - a.share).slice(0, MOST_ROWS).map(row);
  fill(
    byId("sources"),
    rows.length ? table(HEADINGS, rows) : remark("No source has such a name."),
    wanted.length > rows.length &&
      remark(`And ${count(wanted.length - rows.length)} smaller ones. Filter to find one.`),
  );
}

function row([name, { weight, share, samples, drawn, epochs, skipped }]) {
  const reasons = Object.entries(skipped).map(([reason, times]) =>
    el("div", {}, el("span", { class: "muted small" }, reason), ` ${count(times)}`),
  );
  const progress =
    epochs === null
      ? el("span", { class: "muted" }, `${brief(drawn)} drawn`)
      : meter(epochs % 1 || Math.min(epochs, 1), epochs < 100 ? epochs.toFixed(2) : count(epochs), colourOf(name));
  return el("tr", {},
    el("td", {}, named(name)),
    number(rounded(weight)),
    number(share > 0 ? percent(share) : weight > 0 ? "ran out" : "paused"),
    number(samples === null ? "streamed" : brief(samples)),
    el("td", { title: `${count(drawn)} samples drawn` }, progress),
    number(reasons.length ? reasons : "–"));
}
