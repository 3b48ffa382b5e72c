// The run's ranks, as the server judges them. The worst come first, and are named at the top.

import { badge, byId, el, fill, meter, number, remark, say, table } from "./dom.js";
import { count, duration, plural } from "./format.js";

const MOST_ROWS = 32;
const MOST_NAMED = 5;
const HEADINGS = ["Rank", ">Step", ">Per step", "In its own step", "Waiting for data", ">State"];
const VERDICTS = { step: "slow step", data: "slow data" };

const share = (part) => `${count(100 * part)}%`;

export function showRanks({ run, state }) {
  const isLive = run?.live_ranks > 0;
  const readers = (run?.readers ?? []).toSorted((a, b) => urgency(b) - urgency(a));
  const troubles = isLive && state !== "finished" ? troublesOf(run, readers) : [];
  say(byId("rank-trouble"), troubles.join("\n"), "warn");
  fill(byId("rank-limits"), isLive && run.world_size > 1 && limitsOf(run));
  fill(byId("run"), run && [
    `Run ${run.generation} · ${count(run.live_ranks)} of ${count(run.world_size)} connected`,
    run.stragglers > 0 && ` · ${plural(run.stragglers, "straggler")}`,
  ]);
  if (!readers.length) return fill(byId("ranks"), remark("No trainer is connected."));
  const rows = readers.slice(0, MOST_ROWS).map((reader) => row(reader.rank, reader, verdict(reader, isLive)));
  const absent = run.world_size - run.joined_ranks;
  const more = readers.length - rows.length + run.readers_left_out;
  fill(
    byId("ranks"),
    table(HEADINGS, [
      run.median && readers.length > 2 && row("Median", { recent: run.median }),
      absent > 0 && el("tr", {},
        el("td", { colspan: HEADINGS.length }, `${listed(run.absent_ranks, absent)} `, badge("never joined", "bad"))),
      ...rows,
    ]),
    more > 0 && remark(`And ${count(more)} more.`),
  );
}

function urgency({ live, straggler, recent }) {
  if (!live) return 3;
  return straggler ? 1 + (straggler === "data" ? recent.waiting : (recent.busy ?? 1)) : 0;
}

function listed(ranks, total) {
  const named = [...new Set(ranks)].slice(0, MOST_NAMED);
  const more = total > named.length ? ` and ${count(total - named.length)} more` : "";
  return named.length ? `${total === 1 ? "Rank" : "Ranks"} ${named.join(", ")}${more}` : plural(total, "rank");
}

function troublesOf(run, readers) {
  const ranks = (test) => readers.filter(test).map(({ rank }) => rank);
  const live = new Set(ranks((reader) => reader.live));
  const [absent, lost] = [run.world_size - run.joined_ranks, run.joined_ranks - run.live_ranks];
  const worst = readers.find((reader) => reader.straggler);
  const [are, it] = run.stragglers === 1 ? ["is", "It"] : ["are", `Rank ${worst?.rank}`];
  return [
    absent > 0 && `${listed(run.absent_ranks, absent)} never joined.`,
    lost > 0 && `${listed(ranks(({ rank }) => !live.has(rank)), lost)} disconnected.`,
    worst && `${listed(ranks((reader) => reader.straggler), run.stragglers)} ${are} slower than the others. ` +
      `${it} ${evidence(worst, run.median)}.`,
  ].filter(Boolean);
}

function evidence({ straggler, recent }, median) {
  if (straggler === "data") {
    return `waits for data ${share(recent.waiting)} of the time, and the median rank ${share(median.waiting)}`;
  }
  return recent.busy === null || recent.step_seconds > 2 * median.step_seconds
    ? `takes ${duration(recent.step_seconds)} for a step, and the median rank ${duration(median.step_seconds)}`
    : `is in its own step ${share(recent.busy)} of the time, and the median rank ${share(median.busy)}`;
}

/** That no straggler is found does not show that there is none. */
function limitsOf({ live_ranks: live, timed_ranks: timed, stragglers }) {
  if (timed < live) {
    return `The own step of ${plural(live - timed, "rank")} is not measured, so a slow one may go unnamed. ` +
      "Measuring begins after some seconds, and needs clients and servers later than 0.1.0.";
  }
  return !stragglers && "No rank stands out of late. One that is slow on its GPU or in backward() would not show here.";
}

function verdict({ live, straggler }, isLive) {
  if (!live) return badge("disconnected", isLive ? "bad" : "");
  return straggler ? badge(VERDICTS[straggler], "warn") : badge("connected");
}

function row(name, { step, recent }, state) {
  const part = (value) => el("td", {}, typeof value === "number" ? meter(value, share(value), "var(--others)") : "–");
  return el("tr", state ? {} : { class: "muted" },
    el("td", {}, name),
    number(state && count(step)),
    number(recent ? duration(recent.step_seconds) : "–"),
    part(recent?.busy),
    part(recent?.waiting),
    number(state));
}
