// Which job is shown, and keeping it fresh. The job's name is in the URL's fragment.

import { jobPath, request, token } from "./api.js";
import { openAppend, openBatchSize, openRemove } from "./changes.js";
import { showChart } from "./chart.js";
import { setCharted } from "./colours.js";
import { badge, byId, el, fill, say, setReadOnly } from "./dom.js";
import { followStep, openStep } from "./inspect.js";
import { showLog } from "./log.js";
import { dropNotice, showNotice } from "./notice.js";
import { Poller } from "./poller.js";
import { showRanks } from "./ranks.js";
import { openReweight } from "./reweight.js";
import { showSources } from "./sources.js";
import { showFailedChange, showSummary, speedometer } from "./summary.js";
import { openAdd, openSwap } from "./swap.js";

// benchmarks/throughput/watched.py asks at the same pace.
const OVERVIEW_MS = 2000;
const PREPARING_MS = 500;
const CHART_MS = 6000;
const PATIENCE_MS = 15_000;

let job, overview, heardAt, speedAt;

const watch = (path, show) =>
  new Poller(() => request(path(), { patience: PATIENCE_MS }), show, showTrouble, { isUrgent: true });
const finder = watch(() => "v1/jobs", showFirstJob);
const watcher = watch(() => `${jobPath(job)}/overview`, showJob);
const charter = new Poller(() => request(`${jobPath(job)}/shares`), showShares, showChartTrouble);

function showOnly(page) {
  for (const id of ["login", "empty", "missing", "job"]) byId(id).hidden = id !== page;
  document.title = page === "job" ? `${job} · Feedline` : "Feedline";
  byId("jobs").hidden = page !== "job";
  byId("forget").hidden = !token.get();
  document.body.classList.remove("stale");
  say(byId("trouble"), null);
}

function forgetJob() {
  charter.stop();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  [overview, speedAt] = [null, speedometer()];
  byId("job").hidden = true;
  byId("source-filter").value = "";
  showNotice(null);
  setCharted([]);
  showChart(null);
}

function stop() {
  for (const poller of [finder, watcher]) poller.stop();
  forgetJob();
}

function start() {
  stop();
  job = new URLSearchParams(location.hash.slice(1)).get("job");
  (job ? watcher : finder).now();
}

const fragmentOf = (name) => `#${new URLSearchParams({ job: name })}`;

function showFirstJob(statuses) {
  if (statuses.length) location.replace(fragmentOf(statuses[0].name));
  else showOnly("empty");
  return OVERVIEW_MS;
}

function showJob(next) {
  const { status, changes, jobs } = next;
  const outline = (of) => of?.changes.map((change) => `${change.id}@${change.step}`).join();
  // A trainer may change the mixture at every step, and the chart must not follow that fast.
  const logMoved = outline(next) !== outline(overview) && !next.changes_left_out;
  [overview, heardAt] = [next, new Date()];
  showOnly("job");
  fill(byId("jobs"), jobs.map((name) => el("option", { value: name }, name)));
  byId("jobs").value = job;
  const speed = speedAt(status);
  setReadOnly(next.read_only || status.state === "finished");
  byId("read-only").hidden = !next.read_only;
  showSummary(status, speed);
  showFailedChange(status.name, changes);
  showSources(status);
  showRanks(status);
  showLog(next, openStep);
  followStep(next);
  showNotice(next);
  if (byId("prepared").hidden) charter.stop();
  else if (logMoved || !charter.running) charter.now();
  const isPreparing = [status, ...changes].some(({ state }) => state === "preparing");
  return isPreparing ? PREPARING_MS : OVERVIEW_MS;
}

function showShares(shares) {
  setCharted(shares.sources);
  showChart(shares, openStep);
  showSources(overview.status);
  return CHART_MS;
}

function showChartTrouble(error) {
  fill(byId("legend"), el("span", { class: "error" }, `The chart is out of date. ${error.message}`));
}

function showTrouble(error) {
  if (error.status === 401) return askForToken(token.get() ? error.message : "");
  if (error.status === 404 && job) return showMissing();
  document.body.classList.add("stale");
  fill(byId("state"), badge("unknown"));
  const aged = overview ? ` What is shown is from ${heardAt.toLocaleTimeString()}.` : "";
  say(byId("trouble"), `${error.message}${aged} Trying again…`);
}

/** No other job takes its place unasked: the operator's next change would go to that one. */
function showMissing() {
  forgetJob();
  dropNotice(job);
  showOnly("missing");
  fill(byId("missing").querySelector("h1"), `There is no job “${job}”`);
}

/** Nothing is asked of the server until another token has been given. */
function askForToken(reason) {
  stop();
  token.forget();
  showOnly("login");
  const form = byId("login");
  form.reset();
  fill(form.querySelector(".error"), reason);
  form.elements.token.focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(event.target.elements.token.value.trim());
  start();
});
byId("forget").addEventListener("click", () => askForToken(""));
byId("jobs").addEventListener("change", (event) => location.assign(fragmentOf(event.target.value)));
byId("source-filter").addEventListener("input", () => showSources(overview.status));
byId("open-reweight").addEventListener("click", openReweight);
byId("open-swap").addEventListener("click", openSwap);
byId("open-add").addEventListener("click", openAdd);
byId("open-append").addEventListener("click", openAppend);
byId("open-remove").addEventListener("click", openRemove);
byId("open-batch-size").addEventListener("click", openBatchSize);
byId("open-inspect").addEventListener("click", () => openStep(Math.max(0, overview.status.cursor - 1)));
for (const button of document.querySelectorAll("[data-close]")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}
fill(byId("submit"), `feedline submit job.yaml --url ${new URL(".", location).href.slice(0, -1)}`);
addEventListener("changed", () => [watcher, charter].forEach((poller) => poller.running && poller.now()));
addEventListener("hashchange", start);
start();
