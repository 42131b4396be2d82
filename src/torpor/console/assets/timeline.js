// A sandbox's awake and resting time, and what it has cost.

import { get } from "./api.js";
import { h, redraw } from "./dom.js";
import { duration, moment, money, size } from "./format.js";

export const figure = (name, value, state = "") => h("div", {}, h(`dt.${state}`, {}, name), h("dd", {}, value));

function bar(stretches) {
  const [start, end] = [stretches[0].started_at, stretches.at(-1).ended_at];
  const share = (seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  const piece = ({ state, started_at, ended_at, cost }) =>
    h(`div.${state}`, {
      title: `${state} for ${duration(ended_at - started_at)} from ${moment(started_at)}: ${money(cost)}`,
      style: { left: `min(${share(started_at - start)}, 100% - 2px)`, width: share(ended_at - started_at) },
    });
  return [
    h("div.bar", { role: "img", "aria-label": "Awake and resting time" }, stretches.map(piece)),
    h("div.ends.faint", {}, h("span", {}, moment(start)), h("span", {}, `${duration(end - start)} later`)),
  ];
}

export function timeline(path) {
  const element = h("section.card.timeline", { "aria-label": "Timeline" });
  async function refresh() {
    redraw(element, await Promise.all([get(`${path}/usage`), get(`${path}/timeline`)]), ([usage, stretches]) => [
      h("dl.figures", {},
        figure("Awake", duration(usage.active_seconds), "running"),
        figure("Resting", duration(usage.resting_seconds), "sleeping"),
        figure("Cost", money(usage.cost)),
        figure("Saved by resting", money(usage.saved)),
        figure("Stored", size(usage.stored_bytes))),
      stretches.length > 0 && bar(stretches),
    ]);
  }
  return { element, refresh };
}
