// The files on an approval's card: those that it guards, and those that its sandbox has changed.

import { saveAs } from "./api.js";
import { action, block, code, h, problem, show } from "./dom.js";
import { ago, count, size } from "./format.js";
import { asPatch } from "./patch.js";
import { countHidden, fileText, spelled } from "./text.js";

const OPEN_AT_FIRST = 3;
const FROM_CHECKPOINT = 600; // seconds; it may have to come from the archive

/** What the card cannot show of a file, as the rest of a sentence that begins with its path. */
function shortfalls({ size: bytes, kept, truncated, text, escaped }) {
  if (truncated && !kept) return ["is not shown, since the approval holds no copy of it. Download it to read it."];
  if (text === null) return ["is not shown, since it is not text. Download it to read it."];
  return [
    truncated && `is cut short: only the first ${size(kept)} of ${size(bytes)} are shown. Download it to read the rest.`,
    escaped && "has bytes that are not UTF-8, each shown as \\xNN.",
  ].filter(Boolean);
}

/**
 * One guarded file. `cautions()` says what the reviewer has not been shown of it,
 * and `changed` is called when that may have changed.
 */
export function guardedFile(file, position, call, changed) {
  const { path, sha256, truncated, kept } = file;
  const { text, traits } = fileText(file.text ?? "");
  const [patch, hidden, name] = [asPatch(text), countHidden(text), spelled(path.split("/").pop())];
  const [body, errors] = [h("div"), h("div")];
  let box = null;
  let readToEnd = !text;

  function look() {
    if (element.open && text && !box) {
      show(body, (box = block(text, path, patch?.draw())));
      box.addEventListener("scroll", look);
      new ResizeObserver(look).observe(box);
    }
    readToEnd ||= element.open && box.clientHeight > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 4;
    changed();
  }

  const download = (label, whole, as) =>
    action(label, async () => {
      show(errors);
      await saveAs(as, await call("file", { query: { path, whole }, seconds: FROM_CHECKPOINT }));
    }, { name: `${label}: ${path}`, fail: (error) => show(errors, problem(error)) });
  const facts = [size(file.size), patch?.summary, ...traits, sha256.slice(0, 8)].filter(Boolean).join(" · ");
  const element = h("details.guarded", { open: position < OPEN_AT_FIRST, ontoggle: look },
    h("summary", {}, code(path), h("span.faint", { title: `SHA-256 ${sha256}` }, facts)),
    shortfalls(file).map((each) => h("p.notice.warn", {}, `This file ${each}`)),
    body, errors,
    h("div.buttons", {}, truncated && kept > 0 && download("Download its start", false, `start of ${name}`), download("Download", true, name)));

  const cautions = () =>
    [
      ...shortfalls(file),
      hidden > 0 && `has ${count(hidden, "hidden character")}, shown in red or as ‹U+…›.`,
      !readToEnd && (element.open ? "goes on below the edge of its box. Scroll it to read the rest." : "is folded. Open it to read it."),
    ].filter(Boolean).map((each) => [path, each]);
  return { element, cautions };
}

function baseline(since) {
  if (!since) return "the sandbox was created";
  const words = { ask: "its previous question", fork: "it was forked", promote: "a fork was promoted", image: "its image was made" };
  return [since.name ? `the checkpoint “${since.name}”` : words[since.kind] ?? "its last checkpoint", ", ", ago(since.created_at)];
}

/** The changed files. They are listed only on request, since that takes a temporary sandbox or two. */
export function changedFiles(call) {
  const element = h("div.changes");

  async function list() {
    const { since, until_now, items, truncated } = await (await call("changes", { seconds: FROM_CHECKPOINT })).json();
    const row = ({ kind, path, type }) => h("li", {}, h(`span.${kind}`, {}, kind), code(type === "folder" ? `${path}/` : path));
    show(element, h("h3", {}, "Changed files"),
      h("p.faint", {}, truncated ? `The first ${count(items.length, "change")}` : count(items.length, "change"), " since ", baseline(since),
        until_now ? ", until now." : ", until it asked.", " Volumes and mounts are left out."),
      truncated && h("p.notice.warn", {}, "More files have changed than are listed. ", code("torpor diff"), " lists them all."),
      items.length > 0 && h("ul", { tabindex: 0, "aria-label": "Changed files" }, items.map(row)));
  }

  const button = action("List the changed files", list, { fail: (error) => show(element, problem(error), button) });
  show(element, button);
  return element;
}
