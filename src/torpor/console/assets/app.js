// The console's frame: signing in, choosing a view by the address, and keeping it up to date.

import { endSession, get, jsonLines, pause, request, session, signIn, signInWithKey } from "./api.js";
import { action, brand, empty, h, problem, redraw, show, themeSwitch } from "./dom.js";
import { inbox, oneApproval } from "./inbox.js";
import { sandboxPage } from "./sandbox.js";
import { sandboxList } from "./sandboxes.js";

const [SOONEST, POLLED, LATEST] = [300, 2000, 15000]; // milliseconds between refreshes

const [menu, account, banner] = [h("nav", { "aria-label": "Main" }), h("div.account"), h("div")];
const main = h("main", { tabindex: -1 });
const content = h("div");
main.append(banner, content);
document.body.append(h("header.top", {}, brand("#/"), menu, h("span.grow"), account, themeSwitch()), main);

let view = null;
let following = null;
let stale = false;
let nudge = () => {};

function refreshSoon() {
  stale = true;
  nudge();
}

function viewFor(address) {
  const [, section, id, tab] = address.match(/^#\/(\w+)(?:\/(\w[\w.-]*))?(?:\/(\w+))?$/) ?? [];
  if (section === "sandboxes") return id ? sandboxPage(id, tab, refreshSoon) : sandboxList(refreshSoon);
  if (section === "approvals" && id) return oneApproval(id);
  if (["", "#", "#/", "#/approvals"].includes(address)) return inbox();
  return { title: "Not found", element: empty("There is no such page"), refresh() {} };
}

function leave() {
  view?.close?.();
  view = null;
  show(banner);
}

function askToSignIn(error) {
  leave();
  following?.abort();
  session.caller = null;
  localStorage.removeItem("session");
  const errors = h("div", {}, error && problem(error));
  const key = h("input", { type: "password", autocomplete: "off", "aria-label": "API key", placeholder: "torpor_…", onkeydown: (event) => event.key === "Enter" && button.click() });
  const button = action("Sign in", () => signInWithKey(key.value.trim()).then(navigate), { kind: "primary", fail: (why) => show(errors, problem(why)) });
  show(menu);
  show(account);
  show(content, h("div.card.sign-in", {}, h("h1", {}, "Sign in"),
    h("p", {}, "Run ", h("code", {}, "torpor open"), " in a terminal, or paste an API key."), errors, key, button));
}

async function navigate() {
  const offer = new URLSearchParams(location.hash.slice(1));
  if (offer.has("code")) {
    history.replaceState(null, "", offer.has("sandbox") ? `#/sandboxes/${offer.get("sandbox")}` : "#/");
    try {
      await signIn(offer.get("code"));
      session.caller = null;
    } catch (error) {
      if (!localStorage.session) return askToSignIn(error);
    }
  }
  if (!localStorage.session) return askToSignIn();
  const onTabs = document.activeElement.closest(".tabs");
  leave();
  show(content, session.caller && (view = viewFor(location.hash)).element);
  if (view) document.title = `${view.title} · Torpor`;
  if (onTabs) document.querySelector(".tabs [aria-current]")?.focus();
  else if (document.activeElement === document.body) main.focus({ preventScroll: true });
  refreshSoon();
}

/** Follow the event stream, and refresh after each event. */
async function follow(after) {
  const mine = (following = new AbortController());
  try {
    for await (const _ of jsonLines(await request("/events/follow", { query: { after }, signal: mine.signal }))) refreshSoon();
  } catch {
    // The refresh that comes next says what is wrong, and follows again.
  }
  await pause(1000);
  following = null;
  refreshSoon();
}

async function refresh() {
  if (!session.caller) {
    const { name, role, project } = (session.caller = await get("/whoami"));
    show(account, h("span.faint", {}, `${name} · ${role}${project === "default" ? "" : ` · ${project}`}`), action("Sign out", () => endSession(localStorage.session).then(() => askToSignIn()), { kind: "quiet" }));
    await navigate();
  }
  const overview = await get("/console/overview");
  if (!following) follow(overview.last_event);
  redraw(menu, [overview.pending, location.hash.startsWith("#/sandboxes")], ([pending, atSandboxes]) => [
    h("a", { href: "#/", "aria-current": !atSandboxes && "page" }, "Inbox", pending > 0 && h("span.count", {}, pending)),
    h("a", { href: "#/sandboxes", "aria-current": atSandboxes && "page" }, "Sandboxes"),
  ]);
  await view?.refresh(overview);
}

/** Refresh in a loop, one at a time, so that an old answer never covers a new one. */
async function keepFresh() {
  for (;;) {
    let failed = false;
    stale = false;
    if (localStorage.session && !document.hidden) {
      try {
        await refresh();
        show(banner);
      } catch (error) {
        failed = true;
        if (error.status !== 401) redraw(banner, error.message, () => problem(error));
      }
    }
    const shown = view;
    await new Promise((resolve) => {
      const since = Date.now();
      setTimeout(resolve, failed || view?.polls ? POLLED : LATEST);
      nudge = () => setTimeout(resolve, view === shown ? since + SOONEST - Date.now() : 0);
      if (stale) nudge();
    });
  }
}

let lastKey = "";
addEventListener("keydown", (event) => {
  if (event.target.closest("input, textarea, dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  const place = lastKey === "g" && { i: "#/", s: "#/sandboxes" }[event.key];
  const search = event.key === "/" && document.querySelector("[type=search]");
  if (place) location.hash = place;
  if (search) (event.preventDefault(), search.focus());
  lastKey = event.key;
});
// A browser has only six connections to a server, so hidden tabs give theirs up.
addEventListener("visibilitychange", () => (document.hidden ? following?.abort() : refreshSoon()));
addEventListener("hashchange", navigate);
addEventListener("storage", ({ key }) => key === "session" && location.reload());
session.onEnd = askToSignIn;
await navigate();
keepFresh();
