// One sandbox: its state, its moves, and a tab for each way of looking at it.

import { get, mayRun, post } from "./api.js";
import { action, confirmed, empty, h, redraw, show, stateBadge } from "./dom.js";
import { filesTab } from "./files.js";
import { ago, size } from "./format.js";
import { approvalLink } from "./inbox.js";
import { labelChips, sandboxLink } from "./sandboxes.js";
import { terminalTab } from "./terminal.js";
import { timeline } from "./timeline.js";
import { eventsTab, processesTab } from "./activity.js";
import { tree } from "./tree.js";

const MOVES = {
  running: [["Sleep", "sleep"], ["Pause", "pause"]],
  sleeping: [["Wake", "resume"]],
  paused: [["Resume", "resume"]],
  stopped: [["Start", "start"]],
  failed: [["Start", "start"]],
  terminated: [],
};

function overviewTab(path, refreshSoon) {
  const parts = [timeline(path), tree(path, refreshSoon)];
  return {
    element: h("div", {}, parts.map((each) => each.element)),
    refresh: (sandbox) => Promise.all(parts.map((each) => each.refresh(sandbox))),
  };
}

const TABS = {
  overview: { make: overviewTab },
  processes: { make: processesTab, polls: true, forAdmins: true },
  files: { make: filesTab, needsGuest: true },
  terminal: { make: terminalTab, needsGuest: true },
  events: { make: eventsTab },
};

export function sandboxPage(id, chosen, refreshSoon) {
  const path = `/sandboxes/${id}`;
  const offered = Object.keys(TABS).filter((name) => mayRun() || !(TABS[name].needsGuest || TABS[name].forAdmins));
  const current = offered.includes(chosen) ? chosen : "overview";
  const tab = TABS[current].make(path, refreshSoon);
  const [head, asleep] = [h("div"), h("div")];
  const move = ([label, verb], kind) => action(label, () => post(`${path}/${verb}`).then(refreshSoon), { kind });

  async function terminate() {
    const text = "Its processes, files and unnamed checkpoints go for good, and its approvals are cancelled.";
    if (await confirmed("Terminate this sandbox?", text, "Terminate", "danger")) await post(path, null, "DELETE").then(refreshSoon);
  }

  const heading = ([sandbox, pending]) => [
    h("div.toolbar", {},
      h("div.title", {}, h("h1", {}, sandbox.name ?? sandbox.id), stateBadge(sandbox)),
      mayRun() && sandbox.state !== "terminated" &&
        h("div.buttons", {}, MOVES[sandbox.state].map((each) => move(each)), action("Terminate", terminate, { kind: "danger" }))),
    h("p.facts", {},
      sandbox.name && h("code", {}, sandbox.id),
      h("span", {}, `${sandbox.image} on ${sandbox.runtime}`),
      h("span", {}, `${sandbox.cpus} CPU, ${size(sandbox.memory_mb * 2 ** 20)}`),
      h("span", {}, "created ", ago(sandbox.created_at)),
      sandbox.source_id && h("span", {}, "fork of ", sandboxLink({ id: sandbox.source_id })),
      sandbox.awake_because && h("span", {}, `awake because of ${sandbox.awake_because}`),
      labelChips(sandbox.labels)),
    sandbox.reason && h(`p.notice.${sandbox.state === "failed" ? "bad" : ""}`, {}, sandbox.reason),
    pending.map((each) => h("p.notice.warn", {}, "Waiting for a decision: ", approvalLink(each))),
  ];

  async function refresh() {
    const [sandbox, pending] = await Promise.all([get(path), get("/approvals", { sandbox: id, status: "pending", limit: 5 })]);
    document.title = `${sandbox.name ?? sandbox.id} · Torpor`;
    redraw(head, [sandbox, pending.items], heading);
    // Files and the terminal would wake it, so they wait until the person asks for that.
    tab.element.hidden = Boolean(TABS[current].needsGuest) && sandbox.state !== "running";
    if (!tab.element.hidden) {
      show(asleep);
      return tab.refresh(sandbox);
    }
    redraw(asleep, sandbox.state, (state) =>
      empty(`This sandbox is ${state}`, MOVES[state].length ? `Its ${current} can be used once it runs. Looking around here wakes nothing.` : "Only its events and usage remain.",
        ...MOVES[state].map(([, verb]) => move([verb === "resume" ? "Wake" : "Start", verb], "primary"))));
  }

  const link = (name) => h("a", { href: `#${path}/${name}`, "aria-current": name === current && "page" }, name[0].toUpperCase() + name.slice(1));
  const element = h("div", {}, head, h("nav.tabs", { "aria-label": "Sandbox" }, offered.map(link)), asleep, tab.element);
  return { title: id, element, refresh, close: tab.close, polls: TABS[current].polls };
}
