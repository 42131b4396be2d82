// One approval, as the inbox and a link's page show it.

import { action, badge, block, code, h, outputBlock, problem, redraw, show } from "./dom.js";
import { changedFiles, guardedFile } from "./exhibits.js";
import { ago, count, indented, shellLine } from "./format.js";
import { countHidden } from "./text.js";

const DRAFT = "draft:"; // and an approval's id: the key of a comment that has not been sent
const OUTPUT_BYTES = 4096;

export const forgetDrafts = () => Object.keys(localStorage).forEach((key) => key.startsWith(DRAFT) && localStorage.removeItem(key));

const part = (title, ...content) => h("section", {}, h("h3", {}, title), content);

function outcome(approval) {
  const { status, decided_by, decided_at, comment, reason, exit_code, always } = approval;
  const word = { approved: always ? "Allowed always" : "Approved", denied: "Denied", stale: "Approved" }[status];
  return h("div.outcome", { role: "status" },
    word && h("p", {}, h("strong", {}, word), ` by ${decided_by}, `, ago(decided_at), "."),
    comment && h("blockquote", {}, comment),
    status === "expired" && h("p", {}, "Nobody decided in time."),
    status === "stale" && h("p.notice.warn", {}, `Nothing ran: ${reason}.`),
    status === "cancelled" && h("p", {}, `Cancelled: ${reason}.`),
    exit_code !== null && h("p.faint", {}, `The command exited with ${exit_code}.`));
}

/** What a reviewer should know about the parts that are not files. */
function cautionsAbout({ command, cwd, action_text, may_have_run }, { output }) {
  const hidden = (what, text) => countHidden(text) > 0 && `The ${what} has ${count(countHidden(text), "hidden character")}, shown in red or as ‹U+…›.`;
  return [
    may_have_run && "This may already have run once.",
    hidden("command", [cwd, ...(command ?? [])].join(" ")),
    hidden("action", action_text ?? ""),
    new TextEncoder().encode(output).length >= OUTPUT_BYTES && "Only the end of the output is shown.",
  ].filter(Boolean);
}

/**
 * The card for one approval. `call(part, options)` makes a request below the approval's address.
 * With `signed`, the person is asked for their name. `update` on the result takes a newer state.
 */
export function approvalCard(approval, exhibits, { call, sandboxHref, signed = false }) {
  const [status, times, errors, ending, cautions] = [h("span"), h("span.faint"), h("div"), h("div"), h("div")];
  const draft = DRAFT + approval.id;
  let refused = false; // this person's decision came too late
  const comment = h("textarea", {
    rows: 2, maxlength: 8000, "aria-label": "Comment", placeholder: "A comment for the agent (optional)",
    oninput: () => (comment.value ? localStorage.setItem(draft, comment.value) : localStorage.removeItem(draft)),
  });
  comment.value = localStorage.getItem(draft) ?? "";
  const name = signed && h("input", { maxlength: 64, "aria-label": "Your name", placeholder: "Your name (optional)", value: localStorage.reviewer });
  const button = (label, kind, verb, more) =>
    action(label, async () => {
      show(errors);
      if (name) localStorage.reviewer = name.value;
      comment.readOnly = true;
      const body = { comment: comment.value || null, ...(name && { name: name.value }), ...more };
      update(await (await call(verb, { method: "POST", body }).finally(() => (comment.readOnly = false))).json());
    }, { kind, fail: (error) => ((refused = error.status === 409), show(errors, problem(error))) });
  const held = approval.kind === "connection";
  const form = h("div.decide", {}, comment, name, cautions, errors, h("div.buttons", {},
    button("Deny", "danger", "deny"),
    held && button("Allow always", "", "approve", { always: true }),
    button(held ? "Allow once" : "Approve", "primary", "approve")));

  const files = exhibits.files.map((each, position) => guardedFile(each, position, call, warn));
  const others = cautionsAbout(approval, exhibits);

  function warn() {
    redraw(cautions, files.flatMap((each) => each.cautions()), (found) => found.length + others.length > 0 &&
      h("div.notice.warn", { role: "note", "aria-label": "Before you decide" },
        h("strong", {}, files.length ? "Your decision covers the whole of each guarded file." : "Before you decide"),
        h("ul", {}, found.map(([path, text]) => h("li", {}, code(path), ` ${text}`)), others.map((each) => h("li", {}, each)))));
  }

  function discard() {
    localStorage.removeItem(draft);
    comment.value = "";
  }

  /** A comment that the agent never got stays in view, so that it can be passed on in another way. */
  function unsent() {
    if (!comment.value || comment.value === approval.comment) return discard();
    const why = approval.decided_by ? `${approval.decided_by} decided first` : `the question is ${approval.status}`;
    const notice = h("div.notice.warn.unsent", { role: "alert" },
      h("p", {}, `Your comment was not sent, since ${why}.`), h("blockquote", {}, comment.value),
      action("Discard it", () => (discard(), notice.remove())));
    return notice;
  }

  function update(now) {
    if (approval.status !== "pending" && now.status === "pending") return; // a reply that was overtaken
    approval = now;
    const pending = now.status === "pending";
    if (!pending && !refused) show(errors); // it was about the connection, and is out of date
    redraw(status, now.status, badge);
    redraw(times, pending, () => ["asked ", ago(now.created_at), pending && now.expires_at && [", ", ago(now.expires_at, "expires", "expired")]]);
    redraw(ending, [now.status, now.exit_code], () => (pending ? form : h("div.outcome", {}, outcome(now), unsent(), errors)));
  }

  const mayChange = () =>
    approval.status === "pending" || (approval.status === "approved" && (approval.command ? approval.exit_code === null : !approval.settled));

  const element = h("article.card.approval", { "aria-label": `Approval ${approval.id}` },
    h("header", {}, status, h(sandboxHref ? "a" : "span", { href: sandboxHref }, exhibits.sandbox_name ?? approval.sandbox_id), times),
    h("h2.question", {}, approval.question),
    approval.note && h(`p.notice.${approval.may_have_run ? "warn" : ""}`, {}, `${approval.note}.`),
    approval.command && part(["Command", h("span.faint", {}, " in ", code(approval.cwd ?? ""))], block(shellLine(approval.command), "Command")),
    !held && approval.allow.length > 0 && part("Opens while the command runs", approval.allow.map((each) => code(each, "chip"))),
    approval.action_text !== null && part("Action", block(indented(approval.action_text), "Action")),
    files.length > 0 && part("Guarded files", files.map((each) => each.element)),
    exhibits.output && h("section.output", {}, h("h3", {}, "Recent output"), outputBlock(exhibits.output, "Recent output")),
    changedFiles(call),
    h("footer", {}, ending));
  update(approval);
  warn();
  return { element, update, mayChange };
}
