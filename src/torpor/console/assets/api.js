// Calls to the daemon. The session is a header, not a cookie: a cookie would go to every port of this
// address, and a guest may be listening on one of them.

export const session = { caller: null, onEnd: () => {} };
export const mayRun = () => session.caller.role !== "reviewer";
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

const MAX_WAIT = 60; // seconds that a call waits for the rate limit

export async function send(url, options) {
  for (let waited = 0; ; ) {
    try {
      return await sendOnce(url, options);
    } catch (error) {
      if (error.status !== 429 || (waited += error.retryAfter) > MAX_WAIT) throw error;
      await pause(1000 * (error.retryAfter + Math.random() / 4));
    }
  }
}

async function sendOnce(url, { method = "GET", body, key, signal } = {}) {
  const headers = { accept: "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  if (body && !(body instanceof Uint8Array)) [body, headers["content-type"]] = [JSON.stringify(body), "application/json"];
  const reply = await fetch(url, { method, headers, body, signal, cache: "no-store", referrerPolicy: "strict-origin" }).catch((error) => {
    const message = "the daemon does not answer; if it has stopped, any torpor command starts it again";
    throw signal?.aborted ? error : Object.assign(new Error(message), { code: "connection_lost", retryable: true });
  });
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  const details = error ?? { message: `the server answered ${reply.status}`, retryable: reply.status >= 500 };
  throw Object.assign(new Error(), details, { status: reply.status, retryAfter: Math.max(Number(reply.headers.get("retry-after")) || 1, 1) });
}

export async function request(path, { query = {}, ...options } = {}) {
  const given = Object.entries(query).flatMap(([name, value]) => [value ?? []].flat().map((each) => [name, each]));
  const key = localStorage.session;
  try {
    return await send(`/v1${path}?${new URLSearchParams(given)}`, { key, ...options });
  } catch (error) {
    if (error.status === 401 && key && key === localStorage.session) session.onEnd(error);
    throw error;
  }
}

export const get = async (path, query) => (await request(path, { query })).json();

export async function post(path, body, method = "POST") {
  const reply = await request(path, { method, body });
  return reply.status === 204 ? null : reply.json();
}

export async function* pieces(reply) {
  const reader = reply.body.getReader();
  try {
    for (let next; !(next = await reader.read()).done; ) yield next.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

export async function* jsonLines(reply) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const piece of pieces(reply)) {
    const lines = (rest + decoder.decode(piece, { stream: true })).split("\n");
    rest = lines.pop();
    yield* lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}

/** End a session on the server. One that has ended already is no failure. */
export async function endSession(key) {
  await send("/v1/console/sign-out", { method: "POST", key }).catch((error) => {
    if (error.status !== 401) throw error;
  });
}

export async function signIn(code) {
  const former = localStorage.session;
  localStorage.session = (await (await send("/console/session", { method: "POST", body: { code } })).json()).key;
  if (former) await endSession(former); // signing out could no longer reach it
}

/** Swap an API key for a session that expires. The key itself is never stored. */
export async function signInWithKey(key) {
  if (!/^[!-~]+$/.test(key)) throw Object.assign(new Error("that is not an API key"), { code: "unauthorized" });
  await signIn((await (await send("/v1/console/sign-in", { method: "POST", key })).json()).code);
}
