// New data: in place of a source's, or as a new source.

import { el, fill, remark } from "./dom.js";
import {
  checkbox, familiesOf, input, isEdited, labelled, offer, pathsInput, readPaths, setPresent, textarea, ticked,
} from "./fields.js";
import { ChangeForm } from "./form.js";
import { parseJson, readWeight } from "./numbers.js";

const keysText = (keys) => (Object.keys(keys).length ? JSON.stringify(keys, null, 2) : "");

export function openSwap() {
  const source = el("select", { name: "source", "data-reloads": "" });
  const [spec, again] = [new SpecFields(), checkbox("again")];
  const present = el("div");
  let basis, started, hasMoved;

  async function load(get) {
    offer(source, familiesOf(await get("mixture")));
    const name = source.value;
    const answer = await get("source", { name });
    const [keys, isOther] = [keysText(answer.spec), name !== started?.name];
    if (isOther || !spec.isEdited) started = { name, keys };
    [basis, hasMoved] = [answer.basis, keys !== started.keys];
    spec.setPresent(answer.spec, isOther);
    fill(present, hasMoved && [remark("Its keys at this step:"), el("pre", {}, keys)]);
    present.hidden = !hasMoved;
  }

  function read() {
    if (!spec.isEdited && !again.checked) throw new Error("No key has been edited, so there is nothing to apply.");
    const warnings = hasMoved ? [`The keys of ${source.value} are no longer those that you began to edit.`] : [];
    // The name goes in the body: in a URL, the browser would resolve a `..` in it.
    return { body: { sources: { [source.value]: spec.read() } }, basis, warnings };
  }

  const fields = [
    remark("Training goes on while the new data is prepared. It replaces all the source's files, appended ones too, and the weight stays."),
    labelled("Source", source), present, ...spec.nodes,
    ticked(again, "Swap even with the same keys, to take up files that have changed"),
  ];
  new ChangeForm({ id: "swap", title: "Swap a source", fields, load, read }).open();
}

export function openAdd() {
  const [name, weight, spec] = [input("source"), input("weight", "", { inputmode: "decimal" }), new SpecFields()];
  const about = remark();
  let mixture;

  async function load(get) {
    mixture = await get("mixture");
    const total = Object.values(mixture.sources).reduce((sum, each) => sum + each.weight, 0);
    fill(about, `Training goes on while its data is prepared. The other weights add up to ${Number(total.toPrecision(6))}.`);
  }

  function read() {
    const added = name.value.trim();
    if (!added) throw new Error("Name: it is empty. Give the source a name.");
    // A source `a` would take the place of `a/b` too.
    const names = [...familiesOf(mixture), ...Object.keys(mixture.sources)];
    const taken = names.find((each) => `${each}/`.startsWith(`${added}/`));
    if (taken) throw new Error(`The job has a source ${taken} already. Choose another name, or swap that one.`);
    const keys = spec.read({ weight: readWeight("Weight", weight.value) });
    return { body: { sources: { [added]: keys } }, basis: mixture.basis };
  }

  const fields = [about, el("div", { class: "pair" }, labelled("Name", name), labelled("Weight", weight)), ...spec.nodes];
  new ChangeForm({ id: "add", title: "Add a source", fields, load, read }).open();
}

/** A source's keys: where its data is, and the rest as JSON. */
class SpecFields {
  #path = pathsInput();
  #hub = input("hub", "owner/name");
  #keys = textarea("keys", 'None. For example: {"text": "body", "max_epochs": 2}');
  nodes = [
    labelled("Path", this.#path), labelled("Or a dataset on the Hub", this.#hub), labelled("Other keys, as JSON", this.#keys),
  ];

  get isEdited() {
    return [this.#path, this.#hub, this.#keys].some(isEdited);
  }

  setPresent({ path = [], hub = "", ...keys }, overTyping) {
    setPresent(this.#path, [path].flat().join("\n"), overTyping);
    setPresent(this.#hub, hub, overTyping);
    setPresent(this.#keys, keysText(keys), overTyping);
  }

  read(more = {}) {
    const [paths, hub, keys] = [readPaths(this.#path), this.#hub.value.trim(), parseKeys(this.#keys.value)];
    if (paths.length && hub) throw new Error("Both a path and a dataset on the Hub are given. Empty one of the two.");
    const own = { ...(paths.length && { path: paths.length > 1 ? paths : paths[0] }), ...(hub && { hub }), ...more };
    const twice = Object.keys(own).find((key) => key in keys);
    if (twice) throw new Error(`\`${twice}\` has a field of its own. Take it out of the other keys.`);
    return { ...own, ...keys };
  }
}

function parseKeys(text) {
  try {
    const keys = parseJson(text.trim() || "{}");
    if (keys && typeof keys === "object" && !Array.isArray(keys)) return keys;
  } catch (error) {
    throw new Error(`The other keys are not valid JSON: ${error.message}`);
  }
  throw new Error('The other keys must be a JSON object, such as {"text": "body"}.');
}
