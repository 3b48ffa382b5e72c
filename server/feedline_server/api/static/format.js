// Numbers as people read them, and names as people type them.

export const count = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 0 });
export const brief = (value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
export const rounded = (value) => Number(value.toPrecision(4));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** A tiny share keeps its digits, so that it is not taken for a paused source. */
export function percent(share) {
  const value = 100 * share;
  return `${value > 0 && value < 0.1 ? value.toPrecision(1) : value.toFixed(1)}%`;
}

export function duration(seconds) {
  if (seconds < 1) return seconds < 0.001 ? "< 1 ms" : `${count(1000 * seconds)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${count(seconds / 60)} min`;
}

export const moment = (time) =>
  new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

const folded = (text) => text.normalize("NFKC").toLowerCase().toUpperCase().normalize("NFKC");

/** Whether a filter finds a name, whatever its case, its Unicode form and the spaces around it. */
export const matches = (name, query) => folded(name).includes(folded(query).trim());
