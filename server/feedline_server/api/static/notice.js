// What has become of the last change that was made on this page.

import { jobPath, request } from "./api.js";
import { byId, say } from "./dom.js";
import { count, plural } from "./format.js";

let followed = null;

export function follow(change, job) {
  followed = change && { ...change, job };
  if (!change) return say(byId("notice"), null);
  const { id, state, step, error, later } = change;
  if (state === "failed") {
    say(byId("notice"), `Change #${id} failed, and the job is as it was. ${error}`, "bad");
  } else if (state === "preparing") {
    say(byId("notice"), `Change #${id} gets its step once its data is prepared.`, "busy");
  } else {
    const rest = later.length ? ` The log has ${plural(later.length, "later change")}, still to apply.` : "";
    say(byId("notice"), `Change #${id} takes effect at step ${count(step)}.${rest}`, "good");
  }
}

/** Look the change up once it is no longer among those being prepared. */
export async function showNotice(changes) {
  const asked = followed;
  if (asked?.state !== "preparing") return;
  if (changes.some(({ id, state }) => id === asked.id && state === "preparing")) return;
  try {
    const { data } = await request(`${jobPath(asked.job)}/changes/${asked.id}`);
    if (followed === asked) follow(data, asked.job);
  } catch (error) {
    // It has been cancelled. After any other error, the next poll asks again.
    if (error.status === 404 && followed === asked) follow(null);
  }
}
