// Requests to the server. Paths are relative, so the page works under a proxy's prefix.

const TOKEN = "feedline-token";
const PATIENCE_MS = 60_000;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** A request that failed. Its status is 0 if no answer came. */
export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const jobPath = (job) => `v1/jobs/${encodeURIComponent(job)}`;

/** Return the answer as `data`, and the milliseconds of CPU that it cost the server. */
export async function request(path, { method = "GET", body, key, patience = PATIENCE_MS, parse = JSON.parse } = {}) {
  const headers = {};
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers["Idempotency-Key"] = key;
  const signal = AbortSignal.timeout(patience);
  const answer = await fetch(path, { method, headers, body, signal, cache: "no-store" }).catch(() => {
    throw new Refusal(0, "The server does not answer.");
  });
  const data = await answer.text().then(parse).catch(() => null);
  if (!answer.ok) {
    throw new Refusal(answer.status, data?.detail ?? `The server answered ${answer.status}.`);
  }
  if (data === null) throw new Refusal(0, "The server's answer was cut short.");
  const cost = /cpu;dur=([\d.]+)/.exec(answer.headers.get("Server-Timing"));
  return { data, cost: Number(cost?.[1] ?? 0) };
}
