// Reading a running sandbox's files.

import { jsonLines, request } from "./api.js";
import { action, block, empty, h, problem, show, table, visible } from "./dom.js";
import { ago, size } from "./format.js";

const MAX_ENTRIES = 1000;
const MAX_SHOWN = 256 * 1024;
const MAX_DOWNLOADED = 256 * 2 ** 20; // a download passes through the browser's memory

const isFolder = (entry) => (entry.target_type ?? entry.type) === "folder";

export function filesTab(base) {
  const element = h("div");
  let started = false;

  async function folder(path) {
    const entries = [];
    for await (const entry of jsonLines(await request(`${base}/files/list`, { query: { path } }))) {
      if (entry.error) throw entry.error;
      if (entries.push(entry) === MAX_ENTRIES) break;
    }
    if (!entries.length) return empty("This folder is empty");
    entries.sort((a, b) => isFolder(b) - isFolder(a));
    const row = (entry) => [
      action(visible(entry.name + (isFolder(entry) ? "/" : "")), () => open(entry.path), { kind: "link" }),
      isFolder(entry) ? "" : size(entry.size), entry.owner, ago(entry.mtime_ns / 1e9),
    ];
    return [entries.length === MAX_ENTRIES && h("p.notice", {}, `Only the first ${MAX_ENTRIES} entries are shown.`),
      table(["Name", "Size", "Owner", "Changed"], entries.map(row))];
  }

  async function download({ path, name }) {
    const blob = await (await request(`${base}/files`, { query: { path, length: MAX_DOWNLOADED + 1 } })).blob();
    if (blob.size > MAX_DOWNLOADED) throw new Error("this file is too large for the browser; use torpor cp");
    const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }

  async function file(entry) {
    const reply = await request(`${base}/files`, { query: { path: entry.path, length: MAX_SHOWN } });
    const bytes = new Uint8Array(await reply.arrayBuffer());
    return h("div.card.file", {},
      h("div.toolbar", {}, h("span.faint", {}, size(entry.size), bytes.length === MAX_SHOWN && ", of which the start is shown"), action("Download", () => download(entry))),
      bytes.includes(0) ? empty("This file is not text") : block(new TextDecoder().decode(bytes), entry.name));
  }

  function crumbs(path) {
    const names = path.split("/").filter(Boolean);
    const crumb = (label, depth) => action(label, () => open(`/${names.slice(0, depth).join("/")}`), { kind: "link" });
    return h("nav.crumbs", { "aria-label": "Path" }, crumb("/", 0), names.map((name, n) => [n > 0 && "/", crumb(visible(name), n + 1)]));
  }

  async function open(path) {
    try {
      const entry = await (await request(`${base}/files/stat`, { query: { path } })).json();
      show(element, crumbs((path = entry.path)), await (isFolder(entry) ? folder(path) : file(entry)));
    } catch (error) {
      show(element, crumbs(path), problem(error));
    }
  }

  // Read once, not at every refresh: a call to the guest would keep it from idle sleep.
  return { element, refresh: async () => started || ((started = true), open(".")) };
}
