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

function relative(at) {
  const ahead = at - Date.now() / 1000;
  return Math.abs(ahead) < 10 ? "just now" : ahead > 0 ? `in ${duration(ahead, 0)}` : `${duration(-ahead, 0)} ago`;
}

export const ago = (at) => h("time", { title: moment(at), "data-at": at }, relative(at));

setInterval(() => {
  for (const each of document.querySelectorAll("time[data-at]")) each.textContent = relative(Number(each.dataset.at));
}, 10000);

/** An argv as a shell would take it. */
export const shellLine = (words) =>
  words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
