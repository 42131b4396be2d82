// A sandbox's processes and its events. Neither wakes it.

import { cursors, pager } from "./address.js";
import { get } from "./api.js";
import { badge, code, empty, h, outputBlock, redraw, table } from "./dom.js";
import { ago, moment, shellLine } from "./format.js";
import { shortened } from "./text.js";

const PAGE = 100;

function processCard({ command, name, pid, state, exit_code, started_at, output }) {
  const status = state === "exited" ? badge(exit_code ? "failed" : "stopped", `exited ${exit_code}`) : badge("running", state);
  return h("article.card.process", {},
    h("header", {}, status, code(command || "a login shell"), h("span.faint", {}, name && `${name} · `, `pid ${pid} · `, ago(started_at))),
    output.trim() && outputBlock(output, "Output"));
}

export function processesTab(path) {
  const [note, list] = [h("div"), h("div.stack")];
  const cards = new Map();
  async function refresh({ state }) {
    const { live, at, processes } = await get(`${path}/glimpse`);
    redraw(note, [live || at, processes.length > 0, state], ([, any]) => [
      !live && at && h("p.notice", {}, "As they were when it went to rest, ", ago(at), "."),
      !any && (live || at ? empty("No processes yet", "Commands that are run in this sandbox appear here.") : empty("No processes are known", `This sandbox is ${state}.`)),
    ]);
    redraw(list, processes.map(({ id }) => id), (ids) => {
      cards.clear();
      return ids.map((id) => cards.set(id, h("div")).get(id));
    });
    for (const each of processes) redraw(cards.get(each.id), each, processCard);
  }
  return { element: h("div", {}, note, list), refresh };
}

function asText(value) {
  if (typeof value === "string") return value;
  return Array.isArray(value) && value.every((each) => typeof each === "string") ? shellLine(value) : JSON.stringify(value);
}

const details = (data) =>
  Object.entries(data)
    .filter(([, value]) => value !== null && value !== false && value.length !== 0)
    .map(([name, value]) => h("span.detail", {}, h("span.faint", {}, `${name} `), shortened(asText(value), 1000)));

export function eventsTab(path) {
  const element = h("div");
  async function refresh() {
    const trail = cursors();
    const found = await get(`${path}/latest-events`, { before: trail.at(-1), limit: PAGE + 1 });
    const row = ({ at, kind, actor, data }) => [h("time", {}, moment(at)), h("strong.whole", {}, kind.replaceAll("_", " ")), actor, details(data)];
    redraw(element, [found, trail], () => [
      table(["Time", "Event", "By", "Details"], found.slice(0, PAGE).map(row), "stacked"),
      pager([trail, found.length > PAGE ? found[PAGE - 1].id : null], ["Newer", "Older"]),
    ]);
  }
  return { element, refresh };
}
