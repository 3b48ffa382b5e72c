// The smaller changes: appending files, removing a source, the batch size, and taking a change back.

import { el, fill, remark } from "./dom.js";
import { familiesOf, isEdited, labelled, offer, pathsInput, readPaths, setPresent, wholeInput } from "./fields.js";
import { ChangeForm } from "./form.js";
import { count, plural } from "./format.js";
import { readWhole } from "./numbers.js";
import { weightText } from "./weights.js";

const MOST_LINES = 50;

function chosen(select) {
  if (!select.value) throw new Error("Choose a source.");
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

export function openCancel({ id, does }) {
  const fields = [el("p", {}, does.join(" · ")), remark("It is taken out of the log, and no step will meet it.")];
  const read = () => ({ cancels: id });
  new ChangeForm({ id: "cancel", title: `Cancel change #${id}`, verb: "Cancel the change", fields, read, bare: true }).open();
}

export function openUndo({ id }) {
  const does = el("pre", { class: "scroll" });
  let undo;
  async function load(get) {
    undo = await get(`changes/${id}/undo`, { step: undefined });
    const lines = describe(undo.change);
    const more = lines.splice(MOST_LINES).length;
    fill(does, lines.join("\n"), more > 0 && `\nAnd ${count(more)} more`);
  }
  const fields = [remark("A new change sets these back. The steps in between stay as they were trained."), does];
  const read = () => ({ body: undo.change, basis: undo.basis, warnings: undo.warnings });
  const note = `Undo change ${id}`;
  new ChangeForm({ id: "undo", title: `Undo change #${id}`, fields, note, load, read, confirms: true }).open();
}

function describe({ sources = {}, weights = {}, note, ...settings }) {
  return [
    ...Object.entries(sources).map(([name, keys]) => (keys ? `Data of ${name}: ${JSON.stringify(keys)}` : `Remove ${name}`)),
    ...Object.entries(weights).map(([name, weight]) => `Weight of ${name}: ${weightText(weight)}`),
    ...Object.entries(settings).map(([key, value]) => `${key}: ${count(value)}`),
  ];
}
