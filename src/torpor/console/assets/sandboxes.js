// The list of sandboxes.

import { get } from "./api.js";
import { action, empty, h, redraw, stateBadge, table } from "./dom.js";
import { ago, size } from "./format.js";

const PAGE = 100;
const STATES = ["running", "sleeping", "paused", "stopped", "failed", "terminated"];

export const sandboxLink = ({ id, name }) => h("a", { href: `#/sandboxes/${id}` }, name ?? id);
export const labelChips = (labels) => Object.entries(labels).map(([key, value]) => h("code.chip", {}, `${key}=${value}`));

const row = (each) => [
  [sandboxLink(each), each.name && h("div.faint", {}, each.id)],
  stateBadge(each),
  ago(each.changed_at),
  each.image,
  `${each.cpus} CPU, ${size(each.memory_mb * 2 ** 20)}`,
  labelChips(each.labels),
];

export function sandboxList(refreshSoon) {
  const [filters, body] = [h("div.filters", { role: "group", "aria-label": "State" }), h("div.listing")];
  const search = h("input", { type: "search", "aria-label": "Find a sandbox", placeholder: "A whole name or id, or label=value", oninput: () => restart(state) });
  let state = null;
  let cursors = [0];

  function restart(chosen) {
    [state, cursors] = [chosen, [0]];
    refreshSoon();
  }

  async function find() {
    const text = search.value.trim();
    const [, key, value] = text.match(/^([^=]+)=(.*)$/) ?? [];
    if (!text || key) {
      return get("/sandboxes", { state, labels: JSON.stringify(key ? { [key]: value } : {}), after: cursors.at(-1), limit: PAGE });
    }
    const found = /^\w[\w.-]*$/.test(text) && (await get(`/sandboxes/${text}`).catch((error) => (error.status === 404 ? null : Promise.reject(error))));
    return { items: found ? [found] : [], next: null };
  }

  async function refresh({ states }) {
    const living = Object.entries(states).reduce((sum, [name, count]) => sum + (name === "terminated" ? 0 : count), 0);
    const filter = (value, count) =>
      h("button", { "aria-pressed": String(value === state), onclick: () => restart(value) }, value ?? "all", h("span.faint", {}, ` ${count}`));
    redraw(filters, [states, state], () => [filter(null, living), STATES.filter((each) => states[each] || each === state).map((each) => filter(each, states[each] ?? 0))]);
    const page = await find();
    const narrowed = Boolean(state || search.value.trim());
    redraw(body, [page, narrowed, cursors], () => [
      page.items.length > 0
        ? table(["Sandbox", "State", "Since", "Image", "Size", "Labels"], page.items.map(row))
        : narrowed || cursors.length > 1
          ? empty("No sandbox matches")
          : empty("No sandboxes yet", ["Make one with ", h("code", {}, "torpor create"), ", or see it all work with ", h("code", {}, "torpor demo"), "."]),
      h("div.buttons.pages", {},
        cursors.length > 1 && action("Previous", () => (cursors.pop(), refreshSoon())),
        page.next !== null && action("Next", () => (cursors.push(page.next), refreshSoon()))),
    ]);
  }

  return { title: "Sandboxes", element: h("div", {}, h("h1", {}, "Sandboxes"), h("div.toolbar", {}, filters, search), body), refresh };
}
