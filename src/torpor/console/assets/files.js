// Reading a running sandbox's files. The address holds the path.

import { choices, choose } from "./address.js";
import { jsonLines, request, saveAs } from "./api.js";
import { action, block, empty, h, problem, show, table } from "./dom.js";
import { ago, size } from "./format.js";
import { exact, fileText, spelled } from "./text.js";

const MAX_ENTRIES = 1000;
const MAX_SHOWN = 256 * 1024;
const MAX_DOWNLOADED = 256 * 2 ** 20; // a download passes through the browser's memory

const isFolder = (entry) => (entry.target_type ?? entry.type) === "folder";

// A byte that is not UTF-8 comes as half of a surrogate pair, which no URL can hold, so it goes back as %XX.
const quoted = (path) => path.replace(/[%\udc80-\udcff]/gu, (char) => `%${(char.charCodeAt(0) & 0xff).toString(16)}`);
const unquoted = (path) => path.replace(/%(25|[89a-f][0-9a-f])/g, (_, hex) => (hex === "25" ? "%" : String.fromCharCode(parseInt(`dc${hex}`, 16))));

const opener = (name, path) => h("button.link", { onclick: () => choose({ path: quoted(path) }) }, exact(name));

export function filesTab(base) {
  const element = h("div");
  const read = (route, path, more) => request(`${base}/files${route}`, { query: { path: quoted(path), quoted: true, ...more } });
  let shown = null;

  async function folder(path) {
    const entries = [];
    for await (const entry of jsonLines(await read("/list", path))) {
      if (entry.error) throw entry.error;
      if (entries.push(entry) > MAX_ENTRIES) break;
    }
    if (!entries.length) return empty("This folder is empty");
    const cut = entries.splice(MAX_ENTRIES).length > 0;
    entries.sort((a, b) => isFolder(b) - isFolder(a));
    const row = (entry) => [
      opener(entry.name + (isFolder(entry) ? "/" : ""), entry.path),
      isFolder(entry) ? "" : h("span.whole", {}, size(entry.size)), entry.owner, ago(entry.mtime_ns / 1e9),
    ];
    return [cut && h("p.notice", {}, `Only the first ${MAX_ENTRIES} entries are shown.`), table(["Name", "Size", "Owner", "Changed"], entries.map(row))];
  }

  async function download({ path, name }) {
    const reply = await read("", path);
    if (JSON.parse(reply.headers.get("torpor-file")).size > MAX_DOWNLOADED) {
      await reply.body.cancel();
      throw new Error("this file is too large for the browser; use torpor cp");
    }
    await saveAs(spelled(name), reply);
  }

  async function file(entry) {
    const bytes = await (await read("", entry.path, { length: MAX_SHOWN + 1 })).arrayBuffer();
    const { text, traits } = fileText(new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes.slice(0, MAX_SHOWN)));
    const binary = text.match(/[\0\ufffd]/g)?.length > Math.max(64, text.length / 10);
    return h("div.card.file", {},
      h("div.toolbar", {},
        h("span.faint", {}, [size(entry.size), ...traits].join(" · "), bytes.byteLength > MAX_SHOWN && ", of which the start is shown"),
        action("Download", () => download(entry))),
      binary ? empty("This file is not text") : block(text, entry.name));
  }

  function bar(path) {
    const names = path.startsWith("/") ? path.split("/").filter(Boolean) : [];
    const crumb = (label, depth) => opener(label, `/${names.slice(0, depth).join("/")}`);
    return h("div.toolbar", {},
      h("nav.crumbs", { "aria-label": "Path" }, crumb("/", 0), names.map((name, n) => [n > 0 && "/", crumb(name, n + 1)])),
      action("Reload", () => open(path)));
  }

  async function open(path) {
    const wanted = shown;
    let content;
    try {
      const entry = await (await read("/stat", path)).json();
      path = entry.path;
      content = await (isFolder(entry) ? folder(path) : file(entry));
    } catch (error) {
      content = problem(error);
    }
    if (wanted === shown) show(element, bar(path), content);
  }

  // Read again only for another path, or after a wake, a rollback or a promotion. Calls to the guest keep it from idle sleep.
  function refresh({ instance_id, changed_at }) {
    const path = unquoted(choices().get("path") ?? ".");
    const now = JSON.stringify([path, instance_id, changed_at]);
    if (now === shown) return;
    shown = now;
    show(element);
    open(path);
  }

  return { element, refresh };
}
