// The weights of a mixture, and what has been typed over them.

import { readWeight } from "./numbers.js";

const MOST_SHOWN_CHARACTERS = 9;

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** A weight as a field shows it. One that is left alone is not sent, so it keeps its other digits. */
export function weightText(weight) {
  const short = Number(weight.toPrecision(4));
  if (String(weight).length <= MOST_SHOWN_CHARACTERS) return String(weight);
  return String(short).length <= MOST_SHOWN_CHARACTERS ? String(short) : short.toExponential();
}

class Entry {
  typed = null;
  /** Its weight when the typing began, which another change or another step may have moved since. */
  seen = null;

  constructor(name) {
    this.name = name;
  }

  get text() {
    return this.typed ?? weightText(this.weight);
  }

  /** The typed number, or NaN. */
  get typedWeight() {
    try {
      return this.read();
    } catch {
      return NaN;
    }
  }

  read() {
    return readWeight(`Weight of ${this.name}`, this.typed);
  }

  type(text) {
    this.typed = text.trim() === weightText(this.present) ? null : text;
  }
}

/** A source, or a part of an expanded one. */
class Source extends Entry {
  /** Its weight before its family is scaled. */
  get own() {
    return this.typed === null ? this.present : this.typedWeight;
  }

  get weight() {
    return this.family?.scaled?.get(this) ?? this.own;
  }

  get text() {
    return this.family?.scaled ? weightText(this.weight || 0) : super.text;
  }

  get newDraw() {
    return this.present > 0 && this.share === 0 ? 0 : this.weight;
  }

  type(text) {
    this.family?.settle();
    super.type(text);
    this.seen = this.typed === null ? null : (this.seen ?? this.present);
  }
}

/** An expanded source. Its weight is the sum of its parts', and typing one scales them all. */
class Family extends Entry {
  parts = [];
  scaled = null;

  get present() {
    return sum(this.parts.map((part) => part.present));
  }

  get share() {
    return sum(this.parts.map((part) => part.share));
  }

  get weight() {
    return sum(this.parts.map((part) => part.weight));
  }

  get newDraw() {
    return sum(this.parts.map((part) => part.newDraw));
  }

  type(text) {
    super.type(text);
    if (this.parts.some((part) => part.typed !== null)) this.typed = text;
    for (const part of this.parts) part.seen = (this.typed ?? part.typed) === null ? null : (part.seen ?? part.present);
    this.scale();
  }

  /** Parts that are all paused have no proportions, and get those of their sizes. */
  scale() {
    const [whole, total] = [this.typedWeight, sum(this.parts.map((part) => part.own))];
    const weigh = (part) => (total === 0 ? whole * part.portion : part.own * (whole / total));
    this.scaled = this.typed === null ? null : new Map(this.parts.map((part) => [part, weigh(part)]));
  }

  /** Hand the scaled weights to the parts, so that one of them can be set alone. */
  settle() {
    for (const [part, weight] of this.scaled ?? []) {
      if (Number.isFinite(weight)) part.typed = weight === part.present ? null : String(weight);
    }
    this.typed = this.scaled = null;
  }
}

export class Weights {
  #sources = new Map();
  #families = new Map();
  /** The plain sources and the families, in the job's order. */
  entries = [];

  /** Take the present weights. What was typed stays, also for a source that is gone at this step. */
  setPresent(sources) {
    const find = (known, Kind, name) => known.get(name) ?? known.set(name, new Kind(name)).get(name);
    const entries = new Set();
    for (const family of this.#families.values()) family.parts = [];
    for (const source of this.#sources.values()) Object.assign(source, { isGone: true, family: null });
    for (const [name, { weight, share, family, portion }] of Object.entries(sources)) {
      const source = Object.assign(find(this.#sources, Source, name), { present: weight, share, portion, isGone: false });
      if (family !== null) (source.family = find(this.#families, Family, family)).parts.push(source);
      entries.add(source.family ?? source);
    }
    for (const family of this.#families.values()) family.scale();
    this.entries = [...entries];
  }

  get total() {
    return sum(this.entries.map((entry) => entry.newDraw));
  }

  get edited() {
    return [...this.#sources.values()].filter((source) => !source.isGone && source.weight !== source.present);
  }

  /** Return the edited weights and what to warn of, or throw what cannot be read. */
  read() {
    const isTyped = (entry) => entry.typed !== null;
    for (const entry of this.entries.flatMap((each) => [...(each.parts ?? []), each]).filter(isTyped)) entry.read();
    const gone = [...this.#sources.values()].filter((source) => source.isGone && source.seen !== null);
    const moved = this.edited.filter(({ seen, present }) => seen !== null && seen !== present);
    const warnings = [
      ...gone.map(({ name }) => `${name} is not in the job at this step, so its weight is left out.`),
      ...moved.map(({ name, seen, present }) =>
        `The weight of ${name} is ${weightText(present)} at this step. It was ${weightText(seen)} when you edited it.`),
    ];
    return { weights: Object.fromEntries(this.edited.map(({ name, weight }) => [name, weight])), warnings };
  }
}
