// A record's text, with its labelled parts marked. A long one comes a piece at a time.

import { el, link } from "./dom.js";
import { plural } from "./format.js";

/** The most characters in a paragraph. A browser takes seconds to lay out a long one of mixed scripts. */
const PARAGRAPH = 5000;
const LATER_PIECE = 200_000;

/** Control characters would show as nothing. */
const visible = (text) => new Text(
  text.replace(/[^\P{Cc}\t\n]/gu, (control) => `\\x${control.codePointAt(0).toString(16).padStart(2, "0")}`),
);

/** `labelled` has the start and stop of each part, in code points. */
export function excerpt(text, labelled = []) {
  const characters = Array.from(text);
  const block = el("pre", { tabindex: -1 });
  let done = 0;

  function upTo(stop) {
    const part = visible(characters.slice(done, stop).join(""));
    done = Math.max(done, stop);
    return part;
  }

  /** It ends at a line's end or a space, if there is one. */
  function paragraph() {
    const next = characters.slice(done, done + PARAGRAPH);
    const gap = next.length === PARAGRAPH && (next.lastIndexOf("\n") + 1 || next.lastIndexOf(" ") + 1);
    const end = done + (gap > PARAGRAPH / 2 ? gap : next.length);
    const parts = labelled.filter(([start, stop]) => start < end && stop > done);
    return el("div", {}, parts.flatMap(([start, stop]) => [upTo(start), el("mark", {}, upTo(Math.min(stop, end)))]), upTo(end));
  }

  function extend(length) {
    const end = Math.min(done + length, characters.length);
    while (done < end) block.append(paragraph());
    if (done === characters.length) return;
    const more = link(`… ${plural(characters.length - done, "more character")}`, () => {
      block.focus({ preventScroll: true });
      more.remove();
      extend(LATER_PIECE);
    });
    block.append(more);
  }

  extend(1);
  return block;
}
