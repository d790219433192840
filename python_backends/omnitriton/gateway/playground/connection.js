// The connection's one state, and every HTTP call to the gateway.

import { keep, kept } from "./drafts.js";
import { BrokenOff, Problem, Unreachable } from "./problems.js";
import { State } from "./state.js";

const POLL_MS = 1500;
const CHECK_TIMEOUT_MS = 10_000; // the gateway gives Triton 5 s to answer
const PROXY_FAILURES = [502, 504];

/** "connecting" until the first answer. Then "ready", "unready" (the gateway is up, its models are not), "offline" or "locked". */
export const connection = new State("connecting");
/** `{ names, can }` of the loaded models. They stay as they were while the server is away. */
export const models = new State(null);

let checks = 0;

/** The key's UTF-8, one character a byte: a header can hold nothing else. */
export const keyBytes = () => String.fromCharCode(...new TextEncoder().encode(kept("key") ?? ""));

export function tryKey(key) {
  keep("key", key.replace(/\p{Cc}/gu, ""));
  return check();
}

/** A browser reports every failure of the network as a TypeError. */
async function overNetwork(promise, Failure = Unreachable) {
  try {
    return await promise;
  } catch (error) {
    throw error instanceof TypeError ? new Failure() : error;
  }
}

async function request(path, { body, method = body ? "POST" : "GET", signal }) {
  const json = body && !(body instanceof FormData);
  const headers = { ...(keyBytes() && { authorization: `Bearer ${keyBytes()}` }), ...(json && { "content-type": "application/json" }) };
  const response = await overNetwork(fetch(path, { method, headers, body: json ? JSON.stringify(body) : body, signal, cache: "no-store" }));
  if (response.ok) return response;
  if (PROXY_FAILURES.includes(response.status)) throw new Unreachable();
  const { error } = await response.json().catch(() => ({}));
  throw new Problem(error?.message ? error : { message: `It answered with the status ${response.status}` }, response.status);
}

const isOutage = (error) => error instanceof Unreachable || error.status === 401 || error.status === 503;

/** A failure that is the server's shows in the state at once. */
async function watched(promise) {
  try {
    return await promise;
  } catch (error) {
    if (isOutage(error)) check();
    throw error;
  }
}

const call = (path, options) => watched(request(`v1/${path}`, options));
export const json = async (path, options = {}) => watched(overNetwork((await call(path, options)).json()));
export const blob = async (path, options = {}) => watched(overNetwork((await call(path, options)).blob()));

/** The events of a stream. A comment comes as `{ comment }`. */
export async function* events(path, options) {
  const reader = (await call(path, options)).body.getReader();
  const decoder = new TextDecoder();
  for (let rest = "", piece; !(piece = await overNetwork(reader.read(), BrokenOff)).done; ) {
    const blocks = (rest + decoder.decode(piece.value, { stream: true })).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      options.signal?.throwIfAborted();
      const event = block.startsWith("data: ") ? JSON.parse(block.slice(6)) : { comment: block };
      if (event.error) throw new Problem(event.error, event.error.type === "server_error" ? 500 : 400);
      yield event;
    }
  }
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Tries `action` again for as long as the server is away. What fails three times on a ready server is not an outage. */
export async function patiently(action, signal) {
  for (let strikes = 0; ; await sleep(POLL_MS)) {
    signal?.throwIfAborted();
    try {
      return await action();
    } catch (error) {
      if (!isOutage(error) || ((await check()) === "ready" && ++strikes === 3)) throw error;
    }
  }
}

async function probe() {
  const signal = AbortSignal.timeout(CHECK_TIMEOUT_MS);
  try {
    const { data } = await (await request("v1/models", { signal })).json();
    await request("health", { signal }); // the list of models outlives them
    return { state: "ready", loaded: { names: data.map((model) => model.id), can: data[0].server } };
  } catch (error) {
    return { state: { 401: "locked", 503: "unready" }[error.status] ?? "offline" };
  }
}

/** Asks the server, and gives its state. Of checks that overlap, the one that began last counts. */
export async function check() {
  const number = ++checks;
  const { state, loaded } = await probe();
  if (number !== checks) return state;
  if (loaded && JSON.stringify(loaded) !== JSON.stringify(models.value)) models.set(loaded);
  connection.set(state);
  return state;
}

export async function keepChecking() {
  for (const event of ["online", "offline", "visibilitychange"]) addEventListener(event, check);
  await check();
  for (;;) {
    await sleep(POLL_MS);
    if (!document.hidden) await check();
  }
}
