// The log of changes, the latest first.

import { openCancel, openCancelAny, openUndo } from "./changes.js";
import { badge, byId, el, fill, link, remark } from "./dom.js";
import { count, moment } from "./format.js";
import { editButton } from "./notice.js";

export function showLog({ status, changes, changes_left_out: leftOut }, inspect) {
  const items = changes.map((change) => item(change, status, inspect)).reverse();
  fill(byId("log"), items.length ? el("ol", {}, items) : remark("The mixture has not been changed."));
  fill(byId("left-out"), leftOut > 0 && [
    `And ${count(leftOut)} more, which \`feedline history\` lists. `,
    link("Cancel any that is to come", openCancelAny, { id: "open-cancel", "data-writes": "" }),
  ]);
}

function item(change, status, inspect) {
  const { id, state, step, origin, time, does, note, error } = change;
  const where =
    step === null
      ? badge(state, state === "failed" ? "bad" : "busy")
      : link(`Step ${count(step)}`, () => inspect(step), { class: "link step" });
  return el("li", {},
    badge(`#${id}`),
    el("div", {},
      el("div", { class: "row" },
        where,
        step !== null && step >= status.cursor && (status.state === "finished" ? badge("not reached") : badge("to come", "busy")),
        el("span", { class: "spacer" }),
        action(change, status)),
      el("p", {}, does.join(" · ")),
      note && el("q", {}, note),
      error && el("p", { class: "error" }, error),
      el("p", { class: "muted small" }, `${origin} · ${moment(time)}`)));
}

/** A change can be cancelled until a reader may have been sent its step, and undone after that. */
function action(change, { name, horizon }) {
  if (change.state === "failed") return editButton(name, change);
  const isPast = change.step !== null && change.step < horizon;
  const [label, open] = isPast ? ["Undo", openUndo] : ["Cancel", openCancel];
  return link(label, () => open(change), { "data-writes": "", "aria-label": `${label} change ${change.id}` });
}
