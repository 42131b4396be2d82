// The approvals that have ended, of the whole project or of one sandbox.

import { choices, cursors, menu, pager, searchBox } from "./address.js";
import { get } from "./api.js";
import { badge, empty, h, redraw, table } from "./dom.js";
import { ago } from "./format.js";
import { sandboxLink } from "./sandboxes.js";
import { shortened } from "./text.js";

const PAGE = 20;
const ENDED = ["approved", "denied", "expired", "stale", "cancelled"];

export const approvalLink = ({ id, question }) => h("a", { href: `#/approvals/${id}` }, shortened(question, 140));

export function decisions(sandbox) {
  const body = h("div");
  const headings = ["Question", "Status", !sandbox && "Sandbox", "By", "Decided"].filter(Boolean);
  const row = (each) => [
    [approvalLink(each), each.comment && h("div.faint", {}, shortened(each.comment, 140))],
    badge(each.status),
    ...(sandbox ? [] : [sandboxLink({ id: each.sandbox_id, name: each.sandbox_name })]),
    each.decided_by,
    ago(each.decided_at),
  ];

  async function refresh() {
    const [search, status, trail] = [choices().get("q"), choices().get("status"), cursors()];
    const { items, next } = await get("/console/decisions", { sandbox, search, status, after: trail.at(-1), limit: PAGE });
    redraw(body, [items, next, trail, Boolean(search || status)], () => [
      items.length > 0 ? table(headings, items.map(row), "stacked") : empty(search || status || trail.length ? "No decision matches" : "No decisions yet"),
      pager([trail, next], ["Newer", "Older"]),
    ]);
  }

  const element = h("section", { "aria-label": "Decisions" },
    h("div.toolbar.section", {}, h("h2", {}, "Decisions"),
      h("div.controls", {}, menu("Status", "status", [["", "Any status"], ...ENDED.map((each) => [each, each])]), searchBox("Find a decision", "Search"))),
    body);
  return { element, refresh };
}
