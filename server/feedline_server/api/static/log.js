// The log of changes, the latest first.

import { badge, byId, el, fill, remark } from "./dom.js";
import { count, moment } from "./format.js";

export function showLog({ status, changes, changes_left_out: leftOut }, inspect) {
  const items = changes.map((change) => item(change, status.cursor, inspect)).reverse();
  fill(
    byId("log"),
    items.length ? el("ol", {}, items) : remark("The mixture has not been changed."),
    leftOut > 0 && remark(`And ${count(leftOut)} more, which \`feedline history\` lists.`),
  );
}

function item({ id, state, step, origin, time, does, note, error }, cursor, inspect) {
  const where =
    step === null
      ? badge(state, state === "failed" ? "bad" : "busy")
      : el("button", { class: "link step", onclick: () => inspect(step) }, `Step ${count(step)}`);
  return el("li", {},
    badge(`#${id}`),
    el("div", {},
      el("div", { class: "row" },
        where,
        step !== null && step >= cursor && badge("to come", "busy"),
        el("span", { class: "spacer" }),
        el("span", { class: "muted small" }, `${origin} · ${moment(time)}`)),
      el("p", {}, does.join(" · ")),
      note && el("q", {}, note),
      error && el("p", { class: "error" }, error)));
}
