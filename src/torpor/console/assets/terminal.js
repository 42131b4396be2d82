// A shell in the sandbox. It is an ordinary process, so it outlives a sleep, a reload and the daemon.

import { connect, get, pause, post } from "./api.js";
import { action, h, problem, show } from "./dom.js";

const NAME = "console";
const REPLAYED = 128 * 1024;
const MAX_SENT = 512 * 1024; // in one message
const MAX_UNDRAWN = 4 * 2 ** 20; // a WebSocket cannot slow its sender down, so past this it is closed for a while
const ESCAPE = 0x1b;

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

export function terminalTab(base) {
  const [screen, status] = [h("div.screen"), h("div")];
  const element = h("div", {}, status, h("div.shell", {}, screen), h("p.faint", {}, "Shift+Esc leaves the terminal. The shell keeps running when you go."));
  const modules = Promise.all([import("./vendor/xterm.js"), import("./vendor/addon-fit.js")]);
  const closing = new AbortController();
  let terminal, opened, socket, life;
  let [attached, ended, waking, replaying] = [false, false, false, false];
  let typed = []; // what waits for the sandbox to wake, or for the socket to open

  const isOpen = () => socket?.readyState === WebSocket.OPEN;
  const resize = () => isOpen() && !waking && socket.send(JSON.stringify({ type: "resize", rows: terminal.rows, cols: terminal.cols }));

  function type(bytes) {
    if (replaying && bytes[0] === ESCAPE) return; // the terminal is answering an old query, which the shell would take for typing
    if (!ended) for (const byte of bytes) typed.push(byte);
    while (isOpen() && !waking && typed.length) socket.send(Uint8Array.from(typed.splice(0, MAX_SENT)));
  }

  /** Show the shell's output from `at.offset` over one socket. Resolves with whether the shell has exited. */
  function listen(shell, at) {
    // With `generation`, the socket waits out a rest and wakes nothing.
    socket = connect(`${base}/processes/${shell.id}/terminal`, { offset: at.offset, generation: shell.generation });
    let [reached, undrawn] = [false, 0];

    function draw(bytes) {
      const old = at.offset < shell.output_end;
      at.offset += bytes.length;
      if ((undrawn += bytes.length) > MAX_UNDRAWN) socket.close();
      terminal.write("", () => (replaying = old));
      terminal.write(bytes, () => ((undrawn -= bytes.length), (replaying = false)));
    }

    return new Promise((resolve, reject) => {
      socket.onopen = () => {
        reached = true;
        show(status);
        if (!at.sized) resize(); // only once, since it would wake the sandbox
        at.sized = true;
        type([]);
      };
      socket.onmessage = ({ data }) => {
        if (typeof data !== "string") return draw(new Uint8Array(data));
        const { type: kind, offset, error } = JSON.parse(data);
        if (kind === "offset") at.offset = offset;
        if (kind === "refused") show(status, problem(error));
        if (kind === "exited") resolve(true);
        if (kind === "error" && !error.retryable) reject(error);
      };
      socket.onclose = () => {
        if (!reached) {
          typed = [];
          show(status, h("p.notice.warn", {}, "Reconnecting… What you type until then is not sent."));
        }
        terminal.write("", () => resolve(false));
      };
    });
  }

  async function attach() {
    let ending = h("p.notice", {}, "The shell has ended.");
    [attached, ended] = [true, false];
    try {
      show(status);
      terminal.reset();
      const running = (await get(`${base}/processes`)).find((each) => each.name === NAME && each.pty && each.state !== "exited");
      const shell = running ?? { ...(await post(`${base}/processes`, { name: NAME, pty: true, keep_stdin: true, rows: terminal.rows, cols: terminal.cols })), output_end: 0 };
      const at = { offset: -REPLAYED };
      while (!closing.signal.aborted && !(await listen(shell, at))) await pause(1000);
    } catch (error) {
      ending = problem(error);
    }
    attached = false;
    if (!waking) [ended, typed] = [true, []];
    show(status, ending, h("p", {}, action("Open a shell", () => (terminal.focus(), void attach()), { kind: "primary" })));
  }

  async function open() {
    const [{ Terminal }, { FitAddon }] = await modules;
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
    closing.signal.addEventListener("abort", () => (watcher.disconnect(), socket?.close(), terminal.dispose()));
  }

  /** Take the keyboard while `wake` is under way, and pass on what was typed once it has succeeded. */
  async function during(wake) {
    [waking, ended] = [true, false];
    const focused = (opened ??= open()).then(() => terminal.focus());
    const woke = await Promise.all([wake, focused]).catch(() => false);
    waking = false;
    if (!woke) return void (typed = []);
    resize();
    type([]);
  }

  async function refresh({ instance_id, changed_at }) {
    await modules;
    const [former, now] = [life, `${instance_id} ${changed_at}`];
    if (closing.signal.aborted || former === now) return;
    await (opened ??= open());
    life = now;
    if (!former || document.activeElement === document.body) terminal.focus();
    if (!attached) attach();
  }

  return { element, refresh, during, close: () => closing.abort() };
}
