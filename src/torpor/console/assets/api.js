// Calls to the daemon. The session is a header, not a cookie: a cookie would go to every port of this
// address, and a guest may be listening on one of them.

export const session = { caller: null, onEnd: () => {} };
export const mayRun = () => session.caller.role !== "reviewer";
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Have the page brought up to date. */
export const refreshSoon = () => void dispatchEvent(new Event("stale"));

// Seconds to wait: for the rate limit, for a sign of life before an action, and for the start of an answer.
const [MAX_WAIT, PROBE, READ, ACTION] = [10, 5, 20, 60];

const queryString = (query) =>
  new URLSearchParams(Object.entries(query).flatMap(([name, value]) => [value ?? []].flat().map((each) => [name, each])));

function unreachable(consequence) {
  const onItsMachine = ["127.0.0.1", "localhost", "[::1]"].includes(location.hostname) && location.pathname.startsWith("/console");
  const advice = onItsMachine ? "if the daemon has stopped, any torpor command starts it again" : "check your connection";
  const message = navigator.onLine ? `the server does not answer${consequence}; ${advice}` : `this device is offline${consequence}`;
  return Object.assign(new Error(message), { code: "connection_lost" });
}

async function fetchWithin(seconds, url, options, consequence = "") {
  const giveUp = new AbortController();
  const timer = setTimeout(() => giveUp.abort(), 1000 * seconds);
  try {
    return await fetch(url, { ...options, signal: giveUp.signal, cache: "no-store", referrerPolicy: "strict-origin" });
  } catch {
    throw unreachable(consequence);
  } finally {
    clearTimeout(timer);
  }
}

/** Make a call. A read waits out the rate limit. An action goes now or never, so that it cannot take effect unwatched. */
export async function send(url, { method = "GET", query = {}, body, key, seconds } = {}) {
  const headers = { accept: "application/json", ...(key && { authorization: `Bearer ${key}` }), ...(body && { "content-type": "application/json" }) };
  const [address, options] = [`${url}?${queryString(query)}`, { method, headers, body: body && JSON.stringify(body) }];
  if (method !== "GET") {
    // A browser does not say whether a request has left, and a stalled server would carry it out later.
    await fetchWithin(PROBE, "/v1/health", { priority: "high" }, ", so nothing was sent");
    return checked(await fetchWithin(ACTION, address, { ...options, priority: "high" }, ", and this may or may not have taken effect"));
  }
  for (let waited = 0; ; ) {
    const reply = await fetchWithin(seconds ?? READ, address, options);
    const wait = Math.max(Number(reply.headers.get("retry-after")) || 1, 1);
    if (reply.status !== 429 || (waited += wait) > MAX_WAIT) return checked(reply);
    await pause(1000 * (wait + Math.random() / 4));
  }
}

async function checked(reply) {
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(), error ?? { message: `the server answered ${reply.status}` }, { status: reply.status });
}

export async function request(path, options) {
  const key = localStorage.session;
  try {
    return await send(`/v1${path}`, { key, ...options });
  } catch (error) {
    if (error.status === 401 && key && key === localStorage.session) session.onEnd(error);
    throw error;
  }
}

/** Open a WebSocket. Whatever stays open must be one: a browser has only six plain connections for all its tabs. */
export function connect(path, query) {
  const url = `${location.origin.replace("http", "ws")}/v1${path}?${queryString(query)}`;
  return Object.assign(new WebSocket(url, ["torpor", `bearer.${localStorage.session}`]), { binaryType: "arraybuffer" });
}

export const get = async (path, query) => (await request(path, { query })).json();

export async function post(path, body, method = "POST") {
  const reply = await request(path, { method, body });
  return reply.status === 204 ? null : reply.json();
}

async function* pieces(reply) {
  const reader = reply.body.getReader();
  try {
    for (let next; !(next = await reader.read()).done; ) yield next.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Hand a reply to the browser as a download. */
export async function saveAs(name, reply) {
  const blob = await reply.blob().catch(() => Promise.reject(new Error("the download broke off, and nothing was saved")));
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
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
