// Groups and their members.

import { cursors, pager } from "./address.js";
import { get } from "./api.js";
import { badge, code, empty, h, redraw } from "./dom.js";
import { ago } from "./format.js";
import { labelChips, sandboxTable } from "./sandboxes.js";

const PAGE = 20;

function group({ id, name, state, labels, source_id, created_at, sandboxes }, heading) {
  const members = Object.values(sandboxes);
  return h("section", { "aria-label": `Group ${name ?? id}` },
    h("div.toolbar", {}, h("div.title", {}, h(heading, {}, heading === "h1" ? name ?? id : h("a", { href: `#/groups/${id}` }, name ?? id)), badge(state))),
    h("p.facts", {},
      name && code(id),
      h("span", {}, "created ", ago(created_at)),
      source_id && h("span", {}, "fork of ", h("a", { href: `#/groups/${source_id}` }, source_id)),
      labelChips(labels)),
    members.length > 0 ? sandboxTable(members, true) : empty("This group has no members"));
}

export function groupList() {
  const body = h("div.stack");
  async function refresh() {
    const trail = cursors();
    redraw(body, [await get("/groups", { after: trail.at(-1), limit: PAGE }), trail], ([{ items, next }]) => [
      items.map((each) => group(each, "h2")),
      !items.length && empty("No groups", ["Sandboxes in a group reach one another by name. Make one with ", code("torpor compose up"), "."]),
      pager([trail, next]),
    ]);
  }
  return { title: "Groups", element: h("div", {}, h("h1", {}, "Groups"), body), refresh };
}

export function groupPage(id) {
  const element = h("div");
  return { title: "Group", element, refresh: async () => redraw(element, await get(`/groups/${id}`), (found) => group(found, "h1")) };
}
