// One record of a row: its text, the steps that hold it, and excluding it.

import { jobPath, request } from "./api.js";
import { el, fill, isolate, link } from "./dom.js";
import { confirmChange } from "./form.js";
import { count, plural } from "./format.js";
import { excerpt } from "./text.js";

const MOST_PLACES = 12;
const STREAMED =
  "A streamed source keeps no index of its records, so this one can be neither traced nor excluded. " +
  "Pause the source, or swap it for one with a `where` that leaves the record out.";

export const origin = ({ file, row }) => [isolate(file), `, record ${count(row)}`];

export function recordSection(record, { source, streamed }, context, isSought) {
  const { file, row, text, labelled, answer, tokens } = record;
  const told = el("p", { class: "small", role: "status", tabindex: -1 });

  async function trace(lead) {
    fill(told, lead, "Searching…");
    try {
      const { data } = await request(`${jobPath(context.job)}/find?${new URLSearchParams({ source, file, row })}`);
      showPlaces(told, lead, data, record, context, MOST_PLACES);
    } catch (refusal) {
      fill(told, lead, el("span", { class: "error" }, refusal.message));
    }
  }

  const exclude = () => confirmChange(
    `Exclude record ${count(row)} of ${file} from ${source}`,
    { exclude: { [source]: [{ file, row }] } },
    ({ id, step }) => trace(el("b", {}, `Change #${id} was made, to exclude it from step ${count(step)} on. `)),
  );
  const whyNot = () => fill(told, STREAMED);
  const size = tokens && `${plural(tokens, "token")} here${trained(record)}${elsewhere(record)}`;
  return el("section", { class: isSought ? "record sought" : "record", tabindex: -1 },
    el("div", { class: "row small" },
      el("span", { class: "spacer" }, el("b", {}, origin(record)), size && el("span", { class: "muted" }, ` · ${size}`)),
      streamed ? link("Why can it not be traced or excluded?", whyNot)
      : [link("Where else?", () => trace()), link("Exclude", exclude, { "data-writes": "" })]),
    told,
    excerpt(text, labelled),
    answer !== undefined && [el("span", { class: "muted small" }, "Its target or label"), excerpt(answer, [[0, Infinity]])]);
}

function trained({ labelled, answer }) {
  if (labelled.length) return ", trained on where underlined";
  return answer === undefined ? ", none trained on" : "";
}

function elsewhere({ begins_earlier: beginsEarlier, continues }) {
  const verbs = [beginsEarlier && "begins", continues && "continues"].filter(Boolean);
  return verbs.length ? ` · it ${verbs.join(" and ")} elsewhere` : "";
}

/** Tell the latest so many places at which a record was served, and the next. */
function showPlaces(told, lead, report, record, context, most) {
  const { served, next, served_earlier: hasEarlier } = report;
  const place = ({ step, row }) => {
    const text = `step ${count(step)}${row === null ? "" : ` row ${count(row)}`}`;
    if (step === context.step && row === context.number) return `${text} (this one)`;
    return link(text, () => context.go(step, row ?? 0, row !== null && record));
  };
  const all = () => showPlaces(told, lead, report, record, context, Infinity);
  fill(told, lead,
    served.length ? `Served ${hasEarlier ? "over " : ""}${plural(served.length, "time")}: ` : "Not served yet",
    served.length > most ? [link(`${count(served.length - most)} earlier`, all), ", "] : hasEarlier && "…, ",
    served.slice(-most).flatMap((each, at) => [at > 0 && ", ", place(each)]),
    next ? [". Next at ", place(next), "."] : ". It does not come again.");
}
