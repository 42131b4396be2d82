// A unified diff, drawn with colours and line numbers. Every line of it is shown as it is.

import { h } from "./dom.js";
import { countHidden, exact } from "./text.js";

const HUNK = /^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/m;
const [MAX_LINES, MAX_HIDDEN] = [10000, 1000]; // past these, a page would have too many elements

/** Each line's kind and numbers. Only a hunk's counts tell a removed `-- comment` from a file's heading. */
function* classified(lines) {
  let [old, oldLeft, fresh, freshLeft] = [0, 0, 0, 0];
  for (const text of lines) {
    const [sign, hunk] = [text.replace(/^\r$/, "")[0] ?? " ", text.startsWith("@@") && text.match(HUNK)];
    if (hunk) {
      [old, oldLeft, fresh, freshLeft] = hunk.slice(1).map((each) => Number(each ?? 1));
      yield { text, kind: "hunk" };
    } else if (sign === "-" && oldLeft > 0) {
      oldLeft--;
      yield { text, kind: "removed", old: old++ };
    } else if (sign === "+" && freshLeft > 0) {
      freshLeft--;
      yield { text, kind: "added", fresh: fresh++ };
    } else if (sign === " " && oldLeft > 0 && freshLeft > 0) {
      [oldLeft, freshLeft] = [oldLeft - 1, freshLeft - 1];
      yield { text, kind: "same", old: old++, fresh: fresh++ };
    } else {
      yield { text, kind: "heading" };
    }
  }
}

/** The lines of a patch and a summary of them, or null if the text is none or is too long to draw so. */
export function asPatch(text) {
  const lines = text.replace(/\n$/, "").split("\n");
  if (!HUNK.test(text) || lines.length > MAX_LINES || countHidden(text) > MAX_HIDDEN) return null;
  const found = [...classified(lines)];
  const total = (wanted) => found.filter(({ kind }) => kind === wanted).length;
  const line = ({ text, kind, old, fresh }) =>
    h(`span.line.${kind}`, { "data-old": old, "data-new": fresh }, h("span", {}, exact(`${text}\n`)));
  return { summary: `+${total("added")} −${total("removed")}`, draw: () => found.map(line) };
}
