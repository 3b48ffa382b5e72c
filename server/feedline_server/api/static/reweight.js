// New weights, with the shares that they lead to shown while they are typed.

import { colourOf, named } from "./colours.js";
import { el, fill, link, meter, remark, table } from "./dom.js";
import { input, labelled, optionalWhole, wholeInput } from "./fields.js";
import { ChangeForm } from "./form.js";
import { count, matches, percent, plural } from "./format.js";
import { FILTER_FROM, MOST_ROWS } from "./sources.js";
import { Weights, weightText } from "./weights.js";

const MOST_WARNINGS = 5;

export function openReweight() {
  const weights = new Weights();
  const list = new WeightList(weights);
  const ramp = wholeInput("ramp", "0");
  const about = remark();
  let basis;

  async function load(get) {
    const mixture = await get("mixture");
    basis = mixture.basis;
    weights.setPresent(mixture.sources);
    fill(about, `These are the weights at step ${count(mixture.step)}. They are relative, and 0 pauses a source.`);
    list.filter.hidden = Object.keys(mixture.sources).length < FILTER_FROM && !list.filter.value;
    list.show();
  }

  function read() {
    const { weights: edited, warnings } = weights.read();
    if (!Object.keys(edited).length) throw new Error("No weight has been edited, so there is nothing to apply.");
    const more = warnings.splice(MOST_WARNINGS).length;
    if (more) warnings.push(`And so for ${plural(more, "more source")}.`);
    return { body: { weights: edited, ramp_steps: optionalWhole("Ramp over steps", ramp) }, basis, warnings };
  }

  const fields = [about, ...list.nodes];
  new ChangeForm({ id: "reweight", title: "Reweight", fields, beside: labelled("Ramp over steps", ramp), load, read }).open();
}

/** The table of weights. It holds at most 100 rows, so typing is as quick with any number of sources. */
class WeightList {
  filter = input("filter", "Filter", {
    type: "search", "aria-label": "Filter the weights", oninput: () => this.show(),
    onkeydown: (event) => event.key === "Enter" && event.preventDefault(),
  });
  #weights;
  #table = el("div", { class: "scroll" });
  #edited = el("p", { class: "muted small" });
  #opened = new Set();
  #rows = [];

  constructor(weights) {
    this.#weights = weights;
    this.nodes = [this.filter, this.#table, this.#edited];
  }

  show() {
    const wanted = this.#weights.entries.flatMap((entry) => this.#found(entry));
    const focused = this.#rows.find(({ node }) => node.contains(document.activeElement))?.entry;
    const wasField = document.activeElement.tagName === "INPUT";
    this.#rows = wanted.slice(0, MOST_ROWS).map((entry) => this.#row(entry));
    this.#table.replaceChildren(
      wanted.length
        ? table(["Source", ">Now", "Weight", "New share"], this.#rows.map(({ node }) => node))
        : remark("No source has such a name."),
      wanted.length > MOST_ROWS ? remark(`And ${count(wanted.length - MOST_ROWS)} more. Filter to find one.`) : "",
    );
    this.#rows.find(({ entry }) => entry === focused)?.node.querySelector(wasField ? "input" : "button").focus();
    this.#preview();
  }

  /** A family shows its parts if it has been opened, or those that the filter finds by their own names. */
  #found(entry) {
    const isWanted = ({ name }) => matches(name, this.filter.value);
    if (isWanted(entry)) return [entry, ...(this.#opened.has(entry) ? entry.parts : [])];
    const parts = entry.parts?.filter(isWanted) ?? [];
    return parts.length ? [entry, ...parts] : [];
  }

  #row(entry) {
    const field = input("", "", {
      inputmode: "decimal", "aria-label": `Weight of ${entry.name}`,
      oninput: () => (entry.type(field.value), this.#preview(field)),
    });
    const isOpen = this.#opened.has(entry);
    const onclick = () => (this.#opened[isOpen ? "delete" : "add"](entry), this.show());
    const parts = entry.parts && matches(entry.name, this.filter.value) &&
      link(plural(entry.parts.length, "part"), onclick, { class: "link small", "aria-expanded": isOpen });
    const outcome = el("td");
    const node = el("tr", { class: entry.family ? "part" : "" },
      el("td", {}, named(entry.name), parts),
      el("td", { class: "number" }, weightText(entry.present), el("div", { class: "muted small" }, percent(entry.share))),
      el("td", {}, field),
      outcome);
    return { entry, field, outcome, node };
  }

  #preview(typedIn) {
    const { total, edited } = this.#weights;
    for (const { entry, field, outcome, node } of this.#rows) {
      const { name, text, weight, present, newDraw } = entry;
      const share = total ? newDraw / total : 0;
      if (field !== typedIn && field.value !== text) field.value = text;
      field.ariaInvalid = Number.isNaN(weight);
      node.classList.toggle("edited", weight !== present);
      fill(outcome, Number.isNaN(total) ? "–" : weight && !newDraw ? "ran out" : meter(share, percent(share), colourOf(name)));
    }
    fill(this.#edited, `${plural(edited.length, "weight")} edited. The others are not sent, and stay as they are.`);
  }
}
