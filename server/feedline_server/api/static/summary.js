// The top of the page: a job's state, its main figures, and the data being prepared.

import { badge, byId, el, fill, link, meter, remark, say } from "./dom.js";
import { brief, count, percent } from "./format.js";
import { isFollowed } from "./notice.js";

const DISMISSED = "feedline-dismissed";
const MOST_PREPARING = 12;
const SPEED_WINDOW_MS = 10_000;
const TONES = { preparing: "busy", training: "good", failed: "bad" };

/** Return a function that takes each status in turn, and tells the steps a second of late. */
export function speedometer() {
  let seen = [];
  return ({ cursor, run }) => {
    const now = { cursor, time: performance.now(), generation: run?.generation };
    const isRecent = (then) => then === seen.at(-1) || now.time - then.time < SPEED_WINDOW_MS;
    seen = [...seen.filter((then) => then.generation === now.generation && isRecent(then)), now];
    const seconds = (now.time - seen[0].time) / 1000;
    return seconds >= 1 ? Math.max(0, cursor - seen[0].cursor) / seconds : null;
  };
}

export function showSummary(status, speed) {
  const isTraining = status.state === "ready" && status.run?.live_ranks > 0;
  const state = isTraining ? "training" : status.state;
  const isPrepared = Object.keys(status.sources).length > 0;
  fill(byId("name"), status.name);
  fill(byId("state"), badge(state, TONES[state]));
  say(byId("failure"), status.error && status.error + (isPrepared ? "" : "\nMend this, and submit the job again."));
  say(byId("warnings"), status.warnings.map((warning) => `Warning: ${warning}`).join("\n"), "warn");
  byId("prepared").hidden = byId("actions").hidden = !isPrepared;
  showFigures(status, isTraining ? speed : null);
  showPreparing(status);
}

/** Tell of the newest change if it has failed, whoever made it, until that is dismissed. */
export function showFailedChange(job, changes) {
  const banner = byId("failed-change");
  const newest = changes.toSorted((a, b) => a.id - b.id).at(-1);
  const key = `${job} ${newest?.id} ${newest?.time}`;
  const dismiss = () => {
    sessionStorage.setItem(DISMISSED, banner.dataset.key);
    say(banner, null);
  };
  const isNews = newest?.state === "failed" && !isFollowed(job, newest) && sessionStorage.getItem(DISMISSED) !== key;
  banner.dataset.key = key;
  say(banner, isNews && [
    `Change #${newest.id} failed, and the job is as it was. ${newest.error} `,
    link("Dismiss", dismiss),
  ]);
}

function showFigures({ cursor, horizon, steps, sources, state }, speed) {
  const all = Object.values(sources);
  const drawing = all.filter(({ share }) => share > 0).length;
  const figure = (label, value, detail) =>
    el("div", { class: "card" },
      el("dt", {}, label),
      el("dd", {}, el("b", {}, value), " ", el("span", { class: "muted" }, detail)));
  fill(
    byId("figures"),
    figure("Step", count(cursor), steps === null ? "" : `of ${count(steps)}`),
    figure("Speed", speed === null ? "–" : brief(speed), speed === null ? "" : "steps/s"),
    figure("A change would land at", state === "finished" ? "–" : count(horizon)),
    figure("Sources in use", count(drawing), `of ${count(all.length)}`),
  );
}

function showPreparing({ state, preparing }) {
  const sources = Object.entries(preparing);
  const isDone = ([, { done, total }]) => total > 0 && done >= total;
  const shown = sources.sort((a, b) => isDone(a) - isDone(b)).slice(0, MOST_PREPARING);
  byId("preparing").hidden = state !== "preparing" && !sources.length;
  fill(
    byId("progress"),
    shown.map(([name, { stage, done, total }]) =>
      el("div", {},
        el("b", {}, name),
        el("span", { class: "muted" }, stage),
        total > 0 && meter(done / total, percent(done / total)))),
    sources.length > shown.length && remark(`And ${count(sources.length - shown.length)} more.`),
    !sources.length && remark("Looking at the sources…"),
  );
}
