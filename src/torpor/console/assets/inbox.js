// The approvals that wait, and those that were decided lately.

import { get, post } from "./api.js";
import { approvalCard } from "./approval.js";
import { action, badge, empty, h, redraw, table, visible } from "./dom.js";
import { ago } from "./format.js";

const PAGE = 20;
const ENDED = ["approved", "denied", "expired", "stale", "cancelled"];

async function cardFor(approval) {
  const decide = (verb, body) => post(`/approvals/${approval.id}/${verb}`, body);
  const sandboxHref = `#/sandboxes/${approval.sandbox_id}`;
  return approvalCard(approval, await get(`/approvals/${approval.id}/exhibits`), { decide, sandboxHref });
}

export const approvalLink = ({ id, question }) => h("a", { href: `#/approvals/${id}` }, visible(question.slice(0, 140)));

export function inbox() {
  const [waiting, more, history] = [h("div.stack"), h("div"), h("div")];
  const cards = new Map();
  const ended = new Set();
  let limit = PAGE;

  // A card stays where it is once decided. If it went, the next one's buttons would slide under the pointer.
  async function refresh() {
    const [pending, past] = await Promise.all([
      get("/approvals", { status: "pending", limit }),
      get("/approvals", { status: ENDED, newest_first: true, limit: PAGE }),
    ]);
    for (const [id, card] of cards) {
      if (pending.items.some((each) => each.id === id)) continue;
      const listed = past.items.find((each) => each.id === id);
      if (listed || !ended.has(id)) card.update(listed ?? (await get(`/approvals/${id}`)));
      ended.add(id);
    }
    const fresh = pending.items.filter(({ id }) => !cards.has(id));
    for (const [n, card] of (await Promise.all(fresh.map(cardFor))).entries()) {
      if (cards.has(fresh[n].id)) continue;
      cards.set(fresh[n].id, card);
      waiting.append(card.element);
    }
    redraw(more, [cards.size > 0, pending.next !== null], ([any, further]) => [
      !any && empty("Nothing is waiting for you", ["When an agent runs ", h("code", {}, "torpor ask"), ", its question appears here and its sandbox sleeps."]),
      further && h("p", {}, action("Show more", () => ((limit = Math.min(1000, limit + PAGE)), refresh()))),
    ]);
    redraw(history, past.items.filter(({ id }) => !cards.has(id)), (items) => items.length > 0 && [
      h("h2.section", {}, "Earlier"),
      table(["Question", "Status", "By", "Asked"], items.map((each) => [approvalLink(each), badge(each.status), each.decided_by, ago(each.created_at)])),
    ]);
  }

  return { title: "Inbox", element: h("div.narrow", {}, h("h1", {}, "Inbox"), waiting, more, history), refresh };
}

export function oneApproval(id) {
  const element = h("div.narrow", {}, h("h1", {}, "Approval"));
  let card;
  async function refresh() {
    const approval = await get(`/approvals/${id}`);
    if (!card) element.append((card = await cardFor(approval)).element);
    card.update(approval);
  }
  return { title: "Approval", element, refresh };
}
