// Shares over steps: lines for the target, dots for what was delivered, flags for the changes.

import { OTHERS, colourOf, named } from "./colours.js";
import { byId, el, fill, remark, svg } from "./dom.js";
import { brief, count, percent, rounded } from "./format.js";

const MARGIN = { left: 42, right: 12, top: 26, bottom: 22 };
const MOST_DWARFING = 5;
/** The least pixels between two sources. */
const GAP = 3;
const box = byId("chart");
let report = null;
let inspect;
/** The step under the pointer or the keyboard, if any. */
let pointed = null;

export function showChart(shares, onStep) {
  [report, inspect] = [shares, onStep];
  draw();
}

const lastStep = () => Math.max(1, report.cursor, report.target.at(-1).step);
const plotWidth = () => box.clientWidth - MARGIN.left - MARGIN.right;
const x = (step) => MARGIN.left + (plotWidth() * step) / lastStep();

/** Round values from 0 up, about so many to the top, and one more if that reaches it. */
function ticks(top, about) {
  const unit = 10 ** Math.floor(Math.log10(top / about));
  const gap = unit * [1, 2, 5, 10].find((times) => times * unit >= top / about);
  return Array.from({ length: Math.ceil(top / gap - 1e-9) + 1 }, (_, index) => index * gap);
}

/** The spans that can be pointed at: those delivered, then the planned ones. */
function spans() {
  const ahead = report.target.filter(({ step }) => step >= report.cursor);
  const planned = ahead.map(({ step, shares }, index) => (
    { start: step, stop: ahead[index + 1]?.step ?? step + 1, shares, isPlanned: true }
  ));
  return [...report.delivered, ...planned];
}

const spanAt = (step) => spans().findLast(({ start }) => start <= step);

/** The highest share that any of the first so many series comes to. */
const peak = (many) =>
  Math.max(...[...report.target, ...report.delivered, ...report.ranges]
    .flatMap(({ shares, high }) => (shares ?? high ?? []).slice(0, many)));

/** Move heights that would hide each other apart, each group around its own mean. */
function apart(heights) {
  const groups = [];
  const top = (group) => group.reduce((sum, n) => sum + heights[n], 0) / group.length - (GAP * (group.length - 1)) / 2;
  for (const index of [...heights.keys()].sort((a, b) => heights[a] - heights[b])) {
    let group = [index];
    while (groups.length && top(groups.at(-1)) + GAP * groups.at(-1).length > top(group)) {
      group = [...groups.pop(), ...group];
    }
    groups.push(group);
  }
  const moved = [];
  for (const group of groups) group.forEach((index, place) => (moved[index] = top(group) + GAP * place));
  return moved;
}

function draw() {
  if (!report || !box.clientWidth) {
    fill(byId("legend"));
    return fill(box, remark("Drawing…"));
  }
  const series = report.sources.map((name) => ({ name, colour: colourOf(name) }));
  if (report.others) series.push({ name: "others", colour: OTHERS });
  // Where the others would flatten the named sources, only the legend has them.
  const drawn = peak(series.length) > MOST_DWARFING * peak(report.sources.length) ? series.slice(0, -1) : series;
  const levels = ticks(Math.min(1, peak(drawn.length) || 1), 5);
  const [top, bottom] = [MARGIN.top, box.clientHeight - MARGIN.bottom];
  const y = (share) => bottom - ((bottom - top) * share) / levels.at(-1);
  const band = (kind, start, stop) => {
    const width = Math.max(1, x(Math.min(stop, lastStep())) - x(start));
    return svg("rect", { class: kind, x: x(start), width, y: top, height: bottom - top });
  };
  const span = pointed === null ? null : spanAt(pointed);
  fill(box, svg("svg", { width: box.clientWidth, height: box.clientHeight, "aria-hidden": true },
    band("future", report.cursor, lastStep()),
    report.ranges.filter(({ low }) => !low).map(({ start, stop }) => band("unread", start, stop - 1)),
    span && band("pointed", span.start, span.stop),
    axes(levels, y),
    marks(top, bottom),
    svg("line", { class: "now", x1: x(report.cursor), x2: x(report.cursor), y1: top, y2: bottom }),
    curves(drawn, y)));
  showLegend(series, span ?? report.delivered.at(-1) ?? spanAt(0));
}

function axes(levels, y) {
  const steps = ticks(lastStep(), Math.max(2, plotWidth() / 110));
  const label = lastStep() < 1e6 ? count : brief;
  return [
    ...levels.flatMap((share) => [
      svg("line", { class: "grid", x1: x(0), x2: x(lastStep()), y1: y(share), y2: y(share) }),
      svg("text", { x: x(0) - 7, y: y(share) + 4, "text-anchor": "end" }, `${rounded(100 * share)}%`),
    ]),
    ...steps.filter((step) => Number.isInteger(step) && x(step) < x(lastStep()) - 10).map((step) =>
      svg("text", { x: x(step), y: y(0) + 17, "text-anchor": "middle" }, step ? label(step) : "step 0")),
  ];
}

/** A line for each change, and a flag where there is room for one. */
function marks(top, bottom) {
  let taken = -Infinity;
  return report.marks.map(({ id, step }) => {
    const [at, width] = [x(step), 16 + 7 * String(id).length];
    const fits = at - width / 2 > taken;
    if (fits) taken = at + width / 2;
    return svg("g", { class: "mark" },
      svg("line", { x1: at, x2: at, y1: top - 6, y2: bottom }),
      fits && svg("rect", { x: at - width / 2, y: top - 24, width, height: 18, rx: 5 }),
      fits && svg("text", { x: at, y: top - 11, "text-anchor": "middle" }, `#${id}`));
  });
}

/** Bands where changes are too dense to tell apart, then the lines, then the dots. */
function curves(series, y) {
  const heights = (shares) => apart(shares.slice(0, series.length).map(y));
  const targets = report.target.map(({ step, shares }) => ({ step, ys: heights(shares) }));
  const line = (kind, isIn) => series.map(({ colour }, index) => {
    const points = targets.filter(isIn).map(({ step, ys }) => `${x(step)},${ys[index]}`);
    return svg("polyline", { class: kind, stroke: colour, points: points.join(" ") });
  });
  const range = ({ start, stop, low, high }) => series.map(({ colour }, index) => svg("rect", {
    class: "range", fill: colour, x: x(start), width: x(stop - 1) - x(start),
    y: y(high[index]), height: Math.max(0, y(low[index]) - y(high[index])),
  }));
  const r = plotWidth() < 500 ? 2 : 3;
  const dots = ({ start, stop, shares }) => heights(shares).map((cy, index) =>
    svg("circle", { class: "delivered", fill: series[index].colour, r, cx: x((start + stop - 1) / 2), cy }));
  return [
    ...report.ranges.filter(({ low }) => low).flatMap(range),
    ...line("target", ({ step }) => step <= report.cursor),
    ...line("planned", ({ step }) => step >= report.cursor),
    ...report.delivered.flatMap(dots),
  ];
}

/** Say what the chart has had to sum up. */
function caveats() {
  const { ranges, marks, marks_left_out: leftOut } = report;
  return [
    leftOut > 0 && `${count(marks.length)} of ${count(marks.length + leftOut)} changes are flagged.`,
    ranges.length > 0 && "Where changes are too dense to draw, a band spans the target's least and most.",
    ranges.some(({ low }) => !low) && "The changes in the grey steps are still being read.",
  ].filter(Boolean).join(" ");
}

function showLegend(series, { start, stop, shares, isPlanned }) {
  const steps = stop - start > 1 ? `steps ${count(start)}–${count(stop - 1)}` : `step ${count(start)}`;
  fill(
    byId("legend"),
    series.map(({ name, colour }, index) => el("span", {}, named(name, colour), percent(shares[index]))),
    el("span", { class: "spacer" }),
    el("span", { class: "muted" }, isPlanned ? `Planned at step ${count(start)}` : `Delivered in ${steps}`),
    caveats() && el("p", { class: "muted small" }, caveats()),
  );
}

function point(step) {
  pointed = step;
  draw();
}

function stepUnder({ clientX }) {
  const part = (clientX - box.getBoundingClientRect().left - MARGIN.left) / plotWidth();
  return Math.min(report.target.at(-1).step, Math.round(Math.max(0, part) * lastStep()));
}

box.addEventListener("pointermove", (event) => report && point(stepUnder(event)));
for (const leaving of ["pointerleave", "blur"]) {
  // The keyboard comes back to the same step from the step's dialog.
  box.addEventListener(leaving, () => byId("inspect").open || point(null));
}
box.addEventListener("click", (event) => report && inspect(stepUnder(event)));
box.addEventListener("keydown", (event) => {
  if (!report || !["ArrowLeft", "ArrowRight", "Enter"].includes(event.key)) return;
  event.preventDefault();
  const { start, stop } = spanAt(pointed ?? Math.max(0, report.cursor - 1));
  if (event.key === "Enter") inspect(start);
  else point(event.key === "ArrowLeft" ? Math.max(0, start - 1) : stop);
});
new ResizeObserver(draw).observe(box);
