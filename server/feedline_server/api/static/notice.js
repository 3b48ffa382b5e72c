// What has become of the last change that this page made to each job.

import { jobPath, request } from "./api.js";
import { byId, link, say } from "./dom.js";
import { count } from "./format.js";

/** By job: `{ change }`, or `{ text, tone }` while no answer has come. */
const notices = new Map();
/** What opens a change's form again as it was typed, for as long as the change may fail or has. */
const forms = new Map();
let shown = null;

// A job that is made again counts its changes from 1 again.
const keyOf = (job, { id, time }) => JSON.stringify([job, id, time]);

export function follow(job, change, reopen) {
  if (change.state === "preparing") forms.set(keyOf(job, change), reopen);
  notices.set(job, { change });
  draw();
}

export function tell(job, text, tone) {
  notices.set(job, { text, tone });
  draw();
}

/** A job that has been deleted leaves no notice for the next of its name. */
export const dropNotice = (job) => notices.delete(job);

/** Whether the notice tells of this change. */
export function isFollowed(job, change) {
  const followed = notices.get(job)?.change;
  return Boolean(followed) && keyOf(job, followed) === keyOf(job, change);
}

/** Return the button that brings back the form of a change that has failed, if it was made here. */
export function editButton(job, change) {
  const onclick = change.state === "failed" && forms.get(keyOf(job, change));
  return onclick && link("Edit and send again", onclick, { "data-writes": "" });
}

/** Show the notice of the job in an overview, or none. Its change is looked up if the log differs. */
export async function showNotice(overview) {
  shown = overview?.status;
  draw();
  const job = shown?.name;
  const notice = notices.get(job);
  const { id, time, state, step } = notice?.change ?? {};
  const line = overview?.changes.find((each) => each.id === id);
  if (!id || (line ? line.time === time && line.state === state && line.step === step : state === "cancelled")) return;
  try {
    const { data } = await request(`${jobPath(job)}/changes/${id}`);
    const isOld = !line && data.step !== null && data.step < overview.status.cursor;
    if (notices.get(job) === notice) notices.set(job, data.time !== time || isOld ? {} : { change: data });
  } catch (error) {
    // After any other error, the next poll asks again.
    if (error.status === 404) notice.change = { id, time, state: "cancelled" };
  }
  draw();
}

function draw() {
  const { change, text, tone } = notices.get(shown?.name) ?? {};
  if (!change) return say(byId("notice"), text, tone);
  const [words, colour] = wordsOn(change);
  // The job's own warnings have their banner, and those of a cancelled change no longer hold.
  const own = change.state === "cancelled" ? [] : change.warnings.filter((warning) => !shown.warnings.includes(warning));
  const warnings = own.map((warning) => `\nWarning: ${warning}`).join("");
  say(byId("notice"), [`Change #${change.id} ${words} `, editButton(shown.name, change), warnings], colour);
}

function wordsOn({ state, step, error }) {
  if (state === "cancelled") return ["was cancelled.", "warn"];
  if (state === "failed") return [`failed, and the job is as it was. ${error}`, "bad"];
  if (state === "preparing") return ["gets its step once its data is prepared.", "busy"];
  if (step < shown.cursor) return [`took effect at step ${count(step)}.`, "good"];
  return [`takes effect at step ${count(step)}.`, "good"];
}
