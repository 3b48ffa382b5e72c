// The smaller changes: appending files, removing a source, the batch size, and taking a change back.

import { el, fill, remark } from "./dom.js";
import { familiesOf, isEdited, labelled, offer, pathsInput, readPaths, setPresent, wholeInput } from "./fields.js";
import { ChangeForm } from "./form.js";
import { count, plural } from "./format.js";
import { readWhole } from "./numbers.js";
import { weightText } from "./weights.js";

const MOST_LINES = 50;
const SETTINGS = ["ramp_steps", "batch_size", "seq_len", "steps", "steps_per_epoch", "skip_steps"];

function chosen(select) {
  if (!select.value) throw new Error(`Choose a ${select.name}.`);
  return select.value;
}

export function openAppend() {
  const [source, path] = [el("select", { name: "source" }), pathsInput()];
  const fields = [
    remark("The files are read with the source's keys, and join the rest of its epoch. Those that it has are passed over."),
    labelled("Source", source), labelled("Path", path),
  ];
  const load = async (get) => offer(source, ["", ...familiesOf(await get("mixture"))]);
  function read() {
    const [name, paths] = [chosen(source), readPaths(path)];
    if (!paths.length) throw new Error("Path: it is empty. Name the files to append.");
    return { body: { append: { [name]: paths } } };
  }
  new ChangeForm({ id: "append", title: "Append files", fields, load, read }).open();
}

export function openRemove() {
  const source = el("select", { name: "source" });
  const fields = [remark("Its share goes to the other sources. To pause it instead, give it the weight 0."), labelled("Source", source)];
  let basis;
  async function load(get) {
    const mixture = await get("mixture");
    basis = mixture.basis;
    offer(source, ["", ...familiesOf(mixture), ...Object.keys(mixture.sources)]);
  }
  const read = () => ({ body: { sources: { [chosen(source)]: null } }, basis });
  new ChangeForm({ id: "remove", title: "Remove a source", verb: "Remove", fields, load, read }).open();
}

export function openBatchSize() {
  const [size, about] = [wholeInput("size"), remark()];
  let mixture, seen;
  async function load(get) {
    mixture = await get("mixture");
    const { step, batch_size: rows } = mixture;
    if (rows === null) throw new Error("In mode bucket, the job's buckets give the rows of each step. They cannot change.");
    if (!isEdited(size)) seen = rows;
    setPresent(size, String(rows));
    fill(about, `Step ${count(step)} has ${plural(rows, "row")}, over all ranks. Every source goes on where it was.`);
  }
  function read() {
    const [rows, present] = [readWhole("Rows in a step", size.value, 1), mixture.batch_size];
    if (rows === present) throw new Error("That is the batch size already, so there is nothing to apply.");
    const warnings = seen === present ? [] : [`The batch size is ${count(present)} at this step. It was ${count(seen)} when you edited it.`];
    return { body: { batch_size: rows }, basis: mixture.basis, warnings };
  }
  const fields = [about, labelled("Rows in a step", size)];
  new ChangeForm({ id: "batch-size", title: "Change the batch size", fields, load, read }).open();
}

function cancelForm(options) {
  const fields = [...options.fields, remark("It is taken out of the log, and no step will meet it.")];
  new ChangeForm({ ...options, id: "cancel", verb: "Cancel the change", fields, bare: true }).open();
}

export function openCancel({ id, does }) {
  cancelForm({ title: `Cancel change #${id}`, fields: [el("p", {}, does.join(" · "))], read: () => ({ cancels: id }) });
}

/** The log shows only some of the changes to come. This offers them all. */
export function openCancelAny() {
  const does = el("pre", { class: "scroll", hidden: "" });
  const select = el("select", { name: "change", onchange: show });
  const label = ({ id, state, step, note }) =>
    [`#${id}`, step === null ? state : `step ${count(step)}`, note].filter(Boolean).join(" · ");
  let changes;
  async function load(get) {
    const [{ step: horizon }, all] = await Promise.all([get("mixture"), get("changes")]);
    const toCome = all.filter(({ state, step }) => (step === null ? state === "preparing" : step >= horizon));
    if (!toCome.length) throw new Error("No change is still to come.");
    changes = new Map(toCome.map((change) => [label(change), change]));
    if (!changes.has(select.value)) select.value = "";
    offer(select, ["", ...changes.keys()]);
    show();
  }
  function show() {
    does.hidden = !select.value;
    fill(does, select.value && describe(changes.get(select.value)));
  }
  const read = () => ({ cancels: changes.get(chosen(select)).id });
  cancelForm({ title: "Cancel a change", fields: [labelled("Change", select), does], load, read });
}

export function openUndo({ id }) {
  const does = el("pre", { class: "scroll" });
  let undo;
  async function load(get) {
    undo = await get(`changes/${id}/undo`, { step: undefined });
    fill(does, describe(undo.change));
  }
  const fields = [remark("A new change sets these back. The steps in between stay as they were trained."), does];
  const read = () => ({ body: undo.change, basis: undo.basis, warnings: undo.warnings });
  const note = `Undo change ${id}`;
  new ChangeForm({ id: "undo", title: `Undo change #${id}`, fields, note, load, read, confirms: true }).open();
}

/** What a change sets, a line for each thing. */
function describe(change) {
  const each = (key, line) => Object.entries(change[key] ?? {}).map(([name, value]) => line(name, value));
  const lines = [
    ...each("sources", (name, keys) => (keys ? `Data of ${name}: ${JSON.stringify(keys)}` : `Remove ${name}`)),
    ...each("append", (name, paths) => `Append to ${name}: ${[paths].flat().join(", ")}`),
    ...each("exclude", (name, records) => `Exclude ${plural(records, "record")} of ${name}`),
    ...each("weights", (name, weight) => `Weight of ${name}: ${weightText(weight)}`),
    ...SETTINGS.filter((key) => change[key]).map((key) => `${key}: ${count(change[key])}`),
  ];
  const more = lines.splice(MOST_LINES).length;
  return lines.join("\n") + (more ? `\nAnd ${count(more)} more` : "");
}
