// The console's frame: signing in, choosing a view by the address, and keeping it up to date.

import { place } from "./address.js";
import { connect, endSession, get, refreshSoon, session, signIn, signInWithKey } from "./api.js";
import { forgetDrafts } from "./approval.js";
import { action, brand, closeDialogs, empty, h, problem, redraw, show, themeSwitch } from "./dom.js";
import { groupList, groupPage } from "./groups.js";
import { inbox, oneApproval } from "./inbox.js";
import { sandboxPage } from "./sandbox.js";
import { sandboxList } from "./sandboxes.js";
import { usagePage } from "./usage.js";

const [SOONEST, POLLED, LATEST] = [300, 2000, 15000]; // milliseconds between refreshes
const SECTIONS = {
  approvals: { name: "Inbox", href: "#/", key: "i", view: (id) => (id ? oneApproval(id) : inbox()) },
  sandboxes: { name: "Sandboxes", href: "#/sandboxes", key: "s", view: (id, tab) => (id ? sandboxPage(id, tab) : sandboxList()) },
  groups: { name: "Groups", href: "#/groups", key: "g", view: (id) => (id ? groupPage(id) : groupList()) },
  usage: { name: "Usage", href: "#/usage", key: "u", view: usagePage },
};

const [menu, account, banner] = [h("nav", { "aria-label": "Main" }), h("div.account"), h("div")];
const main = h("main", { tabindex: -1 });
const content = h("div");
main.append(banner, content);
document.body.append(h("header.top", {}, brand("#/"), menu, h("span.grow"), account, themeSwitch()), main);

let view = null;
let following = null;
let stale = false;
let nudge = () => {};

/** The section that the address names, and the id and the tab within it. */
function route() {
  const [, name, ...within] = place().replace(/^#?$/, "#/approvals").match(/^#\/(\w+)(?:\/(\w[\w.-]*))?(?:\/(\w+))?$/) ?? [];
  return [Object.hasOwn(SECTIONS, name) && SECTIONS[name], ...within];
}

function viewNow() {
  const [section, id, tab] = route();
  return section ? section.view(id, tab) : { title: "Not found", element: empty("There is no such page"), refresh() {} };
}

function leave() {
  closeDialogs();
  view?.close?.();
  view = null;
  show(banner);
}

async function signOut() {
  await endSession(localStorage.session);
  forgetDrafts();
  askToSignIn();
}

function askToSignIn(error) {
  leave();
  following?.close();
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
  const offer = new URLSearchParams(place().slice(1));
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
  show(content, session.caller && (view = viewNow()).element);
  if (view) document.title = `${view.title} · Torpor`;
  if (onTabs) document.querySelector(".tabs [aria-current]")?.focus();
  else if (document.activeElement === document.body) main.focus({ preventScroll: true });
  refreshSoon();
}

/** Refresh after each event. If the connection ends, the next refresh says what is wrong, and follows again. */
function follow(after) {
  following = connect("/console/live", { after });
  following.onmessage = refreshSoon;
  following.onclose = () => setTimeout(() => ((following = null), refreshSoon()), 1000);
}

async function refresh() {
  if (!session.caller) {
    const { name, role, project } = (session.caller = await get("/whoami"));
    show(account, h("span.faint", {}, `${name} · ${role}${project === "default" ? "" : ` · ${project}`}`), action("Sign out", signOut, { kind: "quiet" }));
    await navigate();
  }
  const overview = await get("/console/overview");
  if (!following) follow(overview.last_event);
  redraw(menu, [overview.pending, route()[0].name], ([pending, current]) =>
    Object.values(SECTIONS).map(({ name, href }) =>
      h("a", { href, "aria-current": name === current && "page" }, name, href === "#/" && pending > 0 && h("span.count", {}, pending))));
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
      nudge = () => setTimeout(resolve, view === shown ? since + (document.hasFocus() ? SOONEST : POLLED) - Date.now() : 0);
      if (stale) nudge();
    });
  }
}

let lastKey = "";
addEventListener("keydown", (event) => {
  if (event.target.closest("input, select, textarea, dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  const section = lastKey === "g" && Object.values(SECTIONS).find(({ key }) => key === event.key);
  const search = event.key === "/" && document.querySelector("[type=search]");
  if (section) location.hash = section.href;
  if (search) (event.preventDefault(), search.focus());
  lastKey = section ? "" : event.key;
});
addEventListener("stale", () => ((stale = true), nudge()));
for (const change of ["visibilitychange", "online", "offline"]) addEventListener(change, refreshSoon);
addEventListener("hashchange", navigate);
addEventListener("storage", ({ key }) => key === "session" && location.reload());
session.onEnd = askToSignIn;
await navigate();
keepFresh();
