// Numbers and times for people.

import { h } from "./dom.js";

export function duration(seconds, decimals = 1) {
  const [name, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, each]) => seconds >= each) ?? ["s", 1];
  return `${Number((seconds / length).toFixed(seconds / length < 10 ? decimals : 0))} ${name}`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const money = (dollars) =>
  dollars && dollars < 0.1 ? `$${dollars.toLocaleString("en", { maximumSignificantDigits: 2 })}` : `$${dollars.toFixed(2)}`;

export const moment = (at) => new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function relative({ at, until, since }) {
  const ahead = at - Date.now() / 1000;
  if (until) return ahead > 0 ? `${until} in ${duration(ahead, 0)}` : `${since} ${duration(-ahead, 0)} ago`;
  return Math.abs(ahead) < 10 ? "just now" : ahead > 0 ? `in ${duration(ahead, 0)}` : `${duration(-ahead, 0)} ago`;
}

/** A time that keeps itself current. A deadline has a verb for before and for after, such as expires and expired. */
export const ago = (at, until, since) =>
  h("time", { title: moment(at), "data-at": at, "data-until": until, "data-since": since }, relative({ at, until, since }));

setInterval(() => {
  for (const each of document.hidden ? [] : document.querySelectorAll("time[data-at]")) {
    const text = relative(each.dataset);
    if (each.textContent !== text) each.textContent = text;
  }
}, 1000);

/** An argv as a shell would take it. */
export const shellLine = (words) =>
  words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

/** JSON text with a line for each value. It is never parsed, which would round numbers and reorder keys. */
export function indented(json) {
  let depth = 0;
  const line = (step) => `\n${"  ".repeat((depth += step))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\}|\[\]|[{}[\]]|, /g, (token) =>
    token === ", " ? `,${line(0)}` : token.length > 1 ? token : "{[".includes(token) ? token + line(1) : line(-1) + token);
}
