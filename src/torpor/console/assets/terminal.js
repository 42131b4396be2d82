// A shell in the sandbox. It is an ordinary process, so it outlives a sleep, a reload and the daemon.

import { get, pause, pieces, post, request } from "./api.js";
import { action, h, problem, show } from "./dom.js";

const NAME = "console";
const HEADER = 13; // kind (1) | offset (8) | length (4)
const [INFO, END, ERROR] = [0, 3, 4];
const REPLAYED = 128 * 1024;
const MAX_WRITTEN = 512 * 1024;

/** Let xterm.js write style elements and attributes, which the content security policy would refuse. */
function allowXtermStyles() {
  const { nonce } = document.getElementById("nonce");
  document.createElement = (tag, options) => {
    const element = Document.prototype.createElement.call(document, tag, options);
    if (tag === "style") element.nonce = nonce;
    if (tag === "span") {
      element.setAttribute = (name, value) =>
        name === "style" ? (element.style.cssText = value) : Element.prototype.setAttribute.call(element, name, value);
    }
    return element;
  };
}

async function* records(reply) {
  let rest = new Uint8Array();
  for await (const piece of pieces(reply)) {
    const joined = new Uint8Array(rest.length + piece.length);
    joined.set(rest);
    joined.set(piece, rest.length);
    for (rest = joined; rest.length >= HEADER; ) {
      const view = new DataView(rest.buffer, rest.byteOffset);
      const end = HEADER + view.getUint32(9, true);
      if (rest.length < end) break;
      yield { kind: rest[0], offset: Number(view.getBigUint64(1, true)), data: rest.subarray(HEADER, end) };
      rest = rest.subarray(end);
    }
  }
}

export function terminalTab(base) {
  const [screen, status] = [h("div.screen"), h("div")];
  const element = h("div", {}, status, h("div.shell", {}, screen), h("p.faint", {}, "Shift+Esc leaves the terminal. The shell keeps running when you go."));
  const closing = new AbortController();
  let terminal, shell, started;
  let replaying = false;
  let typed = [];
  let sending = false;

  async function type(bytes) {
    if (replaying) return; // the terminal is answering old queries, which the shell would take for typing
    for (const byte of bytes) typed.push(byte);
    if (sending) return;
    sending = true;
    try {
      while (shell && typed.length) await post(`${base}/processes/${shell.id}/stdin`, Uint8Array.from(typed.splice(0, MAX_WRITTEN)));
    } catch (error) {
      typed = [];
      show(status, problem(error));
    }
    sending = false;
  }

  const resize = () => shell && post(`${base}/processes/${shell.id}/resize`, { rows: terminal.rows, cols: terminal.cols }).catch(() => {});

  async function follow() {
    let next = -REPLAYED;
    while (!closing.signal.aborted) {
      try {
        // With `generation`, the call waits out a rest and wakes nothing.
        const query = { offset: next, generation: shell.generation };
        for await (const { kind, offset, data } of records(await request(`${base}/processes/${shell.id}/output`, { query, signal: closing.signal }))) {
          if (kind === END) return;
          if (kind === ERROR) throw JSON.parse(new TextDecoder().decode(data));
          if (kind === INFO) {
            show(status);
            continue;
          }
          replaying = offset < shell.output_end;
          await new Promise((resolve) => terminal.write(data, resolve));
          [replaying, next] = [false, offset + data.length];
        }
      } catch (error) {
        if (closing.signal.aborted || !(error.retryable || error instanceof TypeError)) throw error;
        show(status, h("p.notice.warn", {}, "Reconnecting…"));
      }
      await pause(1000);
    }
  }

  async function attach() {
    let ending = h("p.notice", {}, "The shell has ended.");
    try {
      show(status);
      terminal.reset();
      const running = (await get(`${base}/processes`)).find((each) => each.name === NAME && each.pty && each.state !== "exited");
      shell = running ?? { ...(await post(`${base}/processes`, { name: NAME, pty: true, keep_stdin: true, rows: terminal.rows, cols: terminal.cols })), output_end: 0 };
      if (running) resize();
      terminal.focus();
      type([]);
      await follow();
    } catch (error) {
      ending = problem(error);
    }
    shell = null;
    if (!closing.signal.aborted) show(status, ending, h("p", {}, action("Open a shell", () => void attach(), { kind: "primary" })));
  }

  async function start() {
    const [{ Terminal }, { FitAddon }] = await Promise.all([import("./vendor/xterm.js"), import("./vendor/addon-fit.js")]);
    if (closing.signal.aborted) return;
    allowXtermStyles();
    const { fontFamily, backgroundColor: background } = getComputedStyle(screen);
    const fit = new FitAddon();
    // A guest's links are shown and never followed.
    terminal = new Terminal({ fontFamily, fontSize: 13, scrollback: 5000, theme: { background }, linkHandler: { activate() {} } });
    terminal.loadAddon(fit);
    terminal.open(screen);
    fit.fit();
    terminal.onData((text) => type(new TextEncoder().encode(text)));
    terminal.onBinary((text) => type(Uint8Array.from(text, (char) => char.charCodeAt(0))));
    terminal.onResize(resize);
    terminal.attachCustomKeyEventHandler((event) => {
      if (event.key !== "Escape" || !event.shiftKey) return true;
      document.querySelector(".tabs [aria-current]").focus();
      return false;
    });
    const watcher = new ResizeObserver(() => element.hidden || fit.fit());
    watcher.observe(screen);
    closing.signal.addEventListener("abort", () => (watcher.disconnect(), terminal.dispose()));
    attach();
  }

  return { element, refresh: () => (started ??= start()), close: () => closing.abort() };
}
