// The approvals that wait, above those that have ended.

import { get, request } from "./api.js";
import { approvalCard } from "./approval.js";
import { decisions } from "./decisions.js";
import { action, empty, h, redraw } from "./dom.js";

const PAGE = 20;

async function cardFor(approval) {
  const call = (part, options) => request(`/approvals/${approval.id}/${part}`, options);
  return approvalCard(approval, await (await call("exhibits")).json(), { call, sandboxHref: `#/sandboxes/${approval.sandbox_id}` });
}

export function inbox() {
  const [waiting, more, past] = [h("div.stack"), h("div"), decisions()];
  const cards = new Map();
  let limit = PAGE;

  // A card stays where it is once decided. If it went, the next one's buttons would slide under the pointer.
  async function refresh() {
    const [pending] = await Promise.all([get("/approvals", { status: "pending", limit }), past.refresh()]);
    for (const [id, card] of cards) {
      if (card.mayChange() && !pending.items.some((each) => each.id === id)) card.update(await get(`/approvals/${id}`));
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
  }

  return { title: "Inbox", element: h("div.narrow", {}, h("h1", {}, "Inbox"), waiting, more, past.element), refresh };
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
