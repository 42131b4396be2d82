// One approval, as the inbox and a link's page show it.

import { action, badge, block, h, outputBlock, problem, redraw, show, visible } from "./dom.js";
import { ago, shellLine, size } from "./format.js";

const part = (title, ...content) => h("section", {}, h("h3", {}, title), content);
const fold = (open, summary, ...content) => h("details", { open }, h("summary", {}, summary), content);

function file({ path, size: bytes, sha256, truncated, text }, position) {
  return fold(position < 2, [h("code", {}, visible(path)), h("span.faint", { title: `SHA-256 ${sha256}` }, `${size(bytes)} · ${sha256.slice(0, 8)}`)],
    truncated && h("p.notice.warn", {}, "Only the start of this file is shown. Your decision covers all of it."),
    text === null ? h("p.faint", {}, "This file is not text.") : block(text, path));
}

function outcome(approval) {
  const { status, decided_by, decided_at, comment, reason, exit_code, always } = approval;
  const word = { approved: always ? "Allowed always" : "Approved", denied: "Denied", stale: "Approved" }[status];
  return h("div.outcome", { role: "status" },
    word && h("p", {}, h("strong", {}, word), ` by ${decided_by}, `, ago(decided_at), "."),
    comment && h("blockquote", {}, comment),
    status === "expired" && h("p", {}, "Nobody decided in time."),
    status === "stale" && h("p.notice.warn", {}, "Nothing ran: ", visible(reason), "."),
    status === "cancelled" && h("p", {}, `Cancelled: ${reason}.`),
    exit_code !== null && h("p.faint", {}, `The command exited with ${exit_code}.`));
}

/**
 * The card for one approval. `decide(verb, body)` sends a decision.
 * With `signed`, the person is asked for their name.
 * `update` on the result takes a newer state, and leaves a half-written comment alone.
 */
export function approvalCard(approval, exhibits, { decide, sandboxHref, signed = false }) {
  const [status, errors, ending] = [h("span"), h("div"), h("div")];
  const comment = h("textarea", { rows: 2, maxlength: 8000, "aria-label": "Comment", placeholder: "A comment for the agent (optional)" });
  const name = signed && h("input", { maxlength: 64, "aria-label": "Your name", placeholder: "Your name, for the record (optional)", value: localStorage.reviewer });
  const button = (label, kind, verb, more) =>
    action(label, async () => {
      show(errors);
      if (name) localStorage.reviewer = name.value;
      update(await decide(verb, { comment: comment.value || null, ...(name && { name: name.value }), ...more }));
    }, { kind, fail: (error) => show(errors, problem(error)) });
  const held = approval.kind === "connection";
  const form = h("div.decide", {}, comment, name, h("div.buttons", {},
    button("Deny", "danger", "deny"),
    held && button("Allow always", "", "approve", { always: true }),
    button(held ? "Allow once" : "Approve", "primary", "approve")));

  function update(now) {
    if (approval.status !== "pending" && now.status === "pending") return; // a reply that was overtaken
    approval = now;
    redraw(status, now.status, badge);
    redraw(ending, [now.status, now.exit_code], () => (now.status === "pending" ? form : outcome(now)));
  }

  const element = h("article.card.approval", { "aria-label": `Approval ${approval.id}` },
    h("header", {}, status,
      h(sandboxHref ? "a" : "span", { href: sandboxHref }, exhibits.sandbox_name ?? approval.sandbox_id),
      h("span.faint", {}, "asked ", ago(approval.created_at),
        approval.expires_at && approval.status === "pending" && [", expires ", ago(approval.expires_at)])),
    h("h2.question", {}, visible(approval.question)),
    approval.note && h(`p.notice.${approval.may_have_run ? "warn" : ""}`, {}, `${approval.note}.`),
    approval.command && part(["Command", h("span.faint", {}, " in ", visible(approval.cwd ?? ""))], block(shellLine(approval.command), "Command")),
    !held && approval.allow.length > 0 && part("Opens while the command runs", approval.allow.map((each) => h("code.chip", {}, each))),
    approval.action !== null && part("Action", block(JSON.stringify(approval.action, null, 2), "Action")),
    exhibits.files.length > 0 && part("Guarded files", exhibits.files.map(file)),
    exhibits.output && part("Recent output", outputBlock(exhibits.output, "Recent output")),
    h("footer", {}, errors, ending));
  update(approval);
  return { element, update };
}
