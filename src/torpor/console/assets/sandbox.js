// One sandbox: its state, its moves, and a tab for each way of looking at it.

import { eventsTab, processesTab } from "./activity.js";
import { get, mayRun, post, refreshSoon } from "./api.js";
import { approvalLink, decisions } from "./decisions.js";
import { action, code, confirmed, empty, h, redraw, show, stateBadge } from "./dom.js";
import { filesTab } from "./files.js";
import { ago, size } from "./format.js";
import { fullName, labelChips, lifetime, membership, sandboxLink } from "./sandboxes.js";
import { terminalTab } from "./terminal.js";
import { timeline } from "./timeline.js";
import { tree } from "./tree.js";

const MOVES = {
  running: [["Sleep", "sleep"], ["Pause", "pause"]],
  sleeping: [["Wake", "resume"], ["Pause", "pause"]],
  paused: [["Resume", "resume"]],
  stopped: [["Start", "start"]],
  failed: [["Start", "start"]],
  terminated: [],
};
const MAX_PENDING = 5;

function overviewTab(path) {
  const parts = [timeline(path), tree(path)];
  return {
    element: h("div", {}, parts.map((each) => each.element)),
    refresh: (sandbox) => Promise.all(parts.map((each) => each.refresh(sandbox))),
  };
}

const TABS = {
  overview: { make: overviewTab },
  approvals: { make: (_, id) => decisions(id) },
  processes: { make: processesTab, polls: true, forAdmins: true },
  files: { make: filesTab, needsGuest: true },
  terminal: { make: terminalTab, needsGuest: true },
  events: { make: eventsTab },
};

function facts(sandbox, groupName) {
  const { state, files_saved_at, wake_at } = sandbox;
  return h("p.facts", {},
    sandbox.name && code(sandbox.id),
    h("span", {}, `${sandbox.image} on ${sandbox.runtime}`),
    h("span", {}, `${sandbox.cpus} CPU, ${size(sandbox.memory_mb * 2 ** 20)}`),
    h("span", {}, "created ", ago(sandbox.created_at)),
    state !== "terminated" && h("span", {}, files_saved_at ? ["files saved ", ago(files_saved_at)] : "files not saved yet"),
    lifetime(sandbox),
    state === "sleeping" && wake_at > 0 && ago(wake_at, "wakes", "was due to wake"),
    membership(sandbox, groupName),
    sandbox.source_id && h("span", {}, "fork of ", sandboxLink({ id: sandbox.source_id })),
    sandbox.awake_because && h("span", {}, `kept awake: ${sandbox.awake_because}`),
    labelChips(sandbox.labels));
}

export function sandboxPage(id, chosen) {
  const path = `/sandboxes/${id}`;
  const offered = Object.keys(TABS).filter((name) => mayRun() || !(TABS[name].needsGuest || TABS[name].forAdmins));
  const current = offered.includes(chosen) ? chosen : "overview";
  const tab = TABS[current].make(path, id);
  const [head, asleep] = [h("div"), h("div")];
  let waking = null; // the call that wakes it, while the tab already takes the keyboard
  let moves = 0;
  let groupName;

  async function move(verb) {
    const call = post(`${path}/${verb}`);
    if (tab.during && ["resume", "start"].includes(verb)) {
      tab.element.hidden = false;
      show(asleep);
      tab.during((waking = call));
    }
    await call.finally(() => ((waking = null), moves++, refreshSoon()));
  }

  async function terminate(sandbox) {
    const text = "Its processes, files and unnamed checkpoints go for good, and its approvals are cancelled.";
    if (await confirmed(`Terminate ${fullName(sandbox)}?`, text, "Terminate", "danger")) await post(path, null, "DELETE").then(refreshSoon);
  }

  const heading = ([sandbox, pending]) => [
    h("div.toolbar", {},
      h("div.title", {}, h("h1", {}, sandbox.name ?? sandbox.id), stateBadge(sandbox)),
      mayRun() && sandbox.state !== "terminated" && h("div.buttons", {},
        MOVES[sandbox.state].map(([label, verb]) => action(label, () => move(verb))),
        action("Terminate", () => terminate(sandbox), { kind: "danger" }))),
    facts(sandbox, groupName),
    sandbox.reason && h(`p.notice.${sandbox.state === "failed" ? "bad" : ""}`, {}, sandbox.reason),
    sandbox.warning && h("p.notice.warn", { tabindex: 0 }, h("span.brief", {}, `Warning: ${sandbox.warning}`)),
    pending.items.map((each) => h("p.notice.warn", {}, "Waiting for a decision: ", approvalLink(each))),
    pending.next !== null && h("p.notice.warn", {}, "More of its questions wait in ", h("a", { href: "#/" }, "the inbox"), "."),
  ];

  function notRunning(state) {
    if (state === "terminated") return empty("This sandbox is terminated", "Only its approvals, events and usage remain.");
    const [, verb] = MOVES[state][0];
    return empty(`This sandbox is ${state}`, `Its ${current} can be used once it runs. Looking around here wakes nothing.`,
      action(verb === "resume" ? "Wake" : "Start", () => move(verb), { kind: "primary" }));
  }

  async function refresh() {
    const before = moves;
    const [sandbox, pending] = await Promise.all([get(path), get("/approvals", { sandbox: id, status: "pending", limit: MAX_PENDING })]);
    if (sandbox.group_id) groupName ??= (await get(`/groups/${sandbox.group_id}`)).name ?? sandbox.group_id;
    if (!element.isConnected || moves !== before) return;
    // A name can pass to another sandbox, which the buttons would then act on.
    if (sandbox.id !== id) return location.replace(location.hash.replace(path, `/sandboxes/${sandbox.id}`));
    document.title = `${sandbox.name ?? sandbox.id} · Torpor`;
    redraw(head, [sandbox, pending], heading);
    if (waking) return;
    // Files and the terminal would wake it, so they wait until the person asks for that.
    tab.element.hidden = Boolean(TABS[current].needsGuest) && sandbox.state !== "running";
    if (tab.element.hidden) return redraw(asleep, sandbox.state, notRunning);
    show(asleep);
    await tab.refresh(sandbox);
  }

  const link = (name) => h("a", { href: `#${path}/${name}`, "aria-current": name === current && "page" }, name[0].toUpperCase() + name.slice(1));
  const element = h("div", {}, head, h("nav.tabs", { "aria-label": "Sandbox" }, offered.map(link)), asleep, tab.element);
  return { title: id, element, refresh, close: tab.close, polls: TABS[current].polls };
}
