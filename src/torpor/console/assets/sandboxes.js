// The list of sandboxes.

import { choices, choose, cursors, pager, searchBox } from "./address.js";
import { get } from "./api.js";
import { badge, code, empty, h, redraw, stateBadge, table } from "./dom.js";
import { ago, size } from "./format.js";

const PAGE = 100;
const STATES = ["running", "sleeping", "paused", "stopped", "failed", "terminated"];

export const fullName = ({ id, name }) => (name ? `${name} (${id})` : id);
export const sandboxLink = ({ id, name }) => h("a.whole", { href: `#/sandboxes/${id}` }, name ?? id);
export const labelChips = (labels) => Object.entries(labels).map(([key, value]) => code(`${key}=${value}`, "chip"));
export const membership = ({ group_id, alias }, name) =>
  group_id && h("span", {}, `${alias} in the group `, h("a", { href: `#/groups/${group_id}` }, name ?? group_id));
export const lifetime = ({ state, expires_at }) =>
  state !== "terminated" && expires_at && h("span", {}, ago(expires_at, "ttl ends it", "ttl ran out"));

const row = (each, inGroup) => [
  [sandboxLink(each), h("div.faint", {}, inGroup ? `reached as ${each.alias}` : membership(each) || (each.name && each.id))],
  [stateBadge(each), " ", each.warning && h("span", { title: each.warning }, badge("warn", "warning"))],
  [ago(each.changed_at), lifetime(each) && h("div.faint", {}, lifetime(each))],
  each.image,
  h("span.whole", {}, `${each.cpus} CPU, ${size(each.memory_mb * 2 ** 20)}`),
  labelChips(each.labels),
];

export const sandboxTable = (sandboxes, inGroup = false) =>
  table(["Sandbox", "State", "Since", "Image", "Size", "Labels"], sandboxes.map((each) => row(each, inGroup)), "stacked");

export function sandboxList() {
  const [filters, body] = [h("div.filters", { role: "group", "aria-label": "State" }), h("div")];

  async function refresh({ states }) {
    const [search, state, trail] = [choices().get("q")?.trim(), choices().get("state"), cursors()];
    const living = Object.entries(states).reduce((sum, [name, count]) => sum + (name === "terminated" ? 0 : count), 0);
    // The counts are of the whole project, so a search hides them.
    const filter = (value, label, count) =>
      h("button", { "aria-pressed": String(value === state), onclick: () => choose({ state: value, after: null }) }, label, !search && h("span.faint", {}, ` ${count}`));
    redraw(filters, [states, state, !search], () => [
      filter(null, "all", living),
      STATES.filter((each) => states[each] || each === state).map((each) => filter(each, each, states[each] ?? 0)),
    ]);
    const page = await get("/sandboxes", { state: state ?? (search ? STATES : null), search, newest_first: true, after: trail.at(-1), limit: PAGE });
    const narrowed = Boolean(state || search || trail.length);
    redraw(body, [page, narrowed, trail], () => [
      page.items.length > 0
        ? sandboxTable(page.items)
        : narrowed
          ? empty("No sandbox matches")
          : empty("No sandboxes yet", ["Make one with ", code("torpor create"), ", or see it all work with ", code("torpor demo"), "."]),
      pager([trail, page.next]),
    ]);
  }

  const search = searchBox("Find a sandbox", "Part of a name or id, or label=value");
  return { title: "Sandboxes", element: h("div", {}, h("h1", {}, "Sandboxes"), h("div.toolbar", {}, filters, search), body), refresh };
}
