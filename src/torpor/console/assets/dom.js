// Building pages. Text only ever becomes text nodes: nothing here, or anywhere, parses HTML.

import { exact, spelled, visible } from "./text.js";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : SPOKEN.includes(name) ? spelled(value) : value);
  }
  element.append(...present(children, element instanceof HTMLOptionElement ? spelled : visible));
  return element;
}

const SPOKEN = ["title", "aria-label"];
const present = (children, reveal = visible) =>
  children.flat(Infinity).flatMap((child) => (child || child === 0 ? (typeof child === "string" ? reveal(child) : child) : []));

/** Make an element, as in `h("a.button", {href}, "text")`. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, attributes, children);
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const drawn = new WeakMap();
const focusable = (parent) => [...parent.querySelectorAll("a, button, select, summary, [tabindex]")];
const identity = (element) => `${element.getAttribute("href")} ${element.ariaLabel} ${element.textContent}`;

/** Replace an element's children, and keep the keyboard's place among them. */
export function show(parent, ...children) {
  const focused = parent.contains(document.activeElement) && identity(document.activeElement);
  drawn.delete(parent);
  parent.replaceChildren(...present(children));
  if (focused) focusable(parent).find((each) => identity(each) === focused)?.focus({ preventScroll: true });
}

/** Like `show`, but only if `data` differs from last time, so that selections and scrolling survive. */
export function redraw(parent, data, draw) {
  const text = JSON.stringify(data);
  if (drawn.get(parent) === text) return;
  show(parent, draw(data));
  drawn.set(parent, text);
}

export const code = (text, kind = "") => h(`code.${kind}`, {}, exact(text));
export const block = (text, label, content = exact(text)) => h("pre", { tabindex: 0, role: "group", "aria-label": label }, content);

/** A program's output without its colours and its redrawn lines, scrolled to the end. */
export function outputBlock(text, label) {
  const bare = text.replace(/\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[()][0-9A-B]|[=>])/g, "");
  const lines = bare.split("\n").map((line) => line.replace(/\r+$/, "").split("\r").pop());
  const element = block(lines.join("\n").trimEnd(), label);
  requestAnimationFrame(() => (element.scrollTop = element.scrollHeight));
  return element;
}

export const badge = (word, text = word) => h(`span.badge.${word}`, {}, text);
export const stateBadge = ({ state, tier }) => badge(state, tier && state !== "stopped" ? `${state} · ${tier}` : state);
export const empty = (title, ...more) => h("div.empty", {}, h("h2", {}, title), more.map((each) => h("p", {}, each)));
export const problem = (error) =>
  h("p.notice.bad", { role: "alert" }, error.message.replace(/^./, (c) => c.toUpperCase()), " ", error.code && h("code", {}, error.code));

/** With the kind `stacked`, a phone shows each row as a few lines, the first cell on its own. */
export const table = (headings, rows, kind = "") =>
  h(`div.card.scrolls.${kind}`, {}, h("table", {},
    h("thead", {}, h("tr", {}, headings.map((each) => h("th", { scope: "col" }, each)))),
    h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map((each) => h("td", {}, each)))))));

export function toast(content) {
  const element = h("div.toast", { role: "status", onclick: () => element.remove() }, content);
  document.querySelector(".toast")?.remove();
  document.body.append(element);
  setTimeout(() => element.remove(), content instanceof Node ? 12000 : 4000);
}

/** A button that cannot be pressed again while its work runs, and that shows the work's error. */
export function action(label, work, { kind = "", name, fail = (error) => toast(problem(error)) } = {}) {
  const button = h(`button.${kind}`, { type: "button", "aria-label": name, title: name }, label);
  button.addEventListener("click", async () => {
    if (button.ariaBusy === "true") return;
    button.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      fail(error);
    } finally {
      button.ariaBusy = null;
    }
  });
  return button;
}

/** Ask before an action. The title names its target. Leaving the page counts as no. */
export function confirmed(title, text, verb, kind = "primary") {
  const button = (label, value, style) => h(`button.${style}`, { onclick: () => dialog.close(value) }, label);
  const dialog = h("dialog", { "aria-label": title }, h("h2", {}, title), h("p", {}, text),
    h("div.buttons", {}, button("Cancel", "", ""), button(verb, "yes", kind)));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }));
}

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((each) => each.close(""));

export const brand = (href) =>
  h(href ? "a.brand" : "span.brand", { href }, h("img", { src: "/console/assets/moon.svg", alt: "" }), h("span", {}, "Torpor"));

/** The button for light or dark. The theme follows the system until it is pressed. */
export function themeSwitch() {
  const root = document.documentElement.dataset;
  if (localStorage.theme) root.theme = localStorage.theme;
  const flip = () => {
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.theme = root.theme = dark ? "light" : "dark";
  };
  return h("button.quiet", { onclick: flip, "aria-label": "Switch between light and dark" },
    svg("svg", { viewBox: "0 0 16 16", width: 16, height: 16 },
      svg("circle", { cx: 8, cy: 8, r: 6.5, fill: "none", stroke: "currentColor", "stroke-width": 1.5 }),
      svg("path", { d: "M8 1.5a6.5 6.5 0 0 1 0 13z", fill: "currentColor" })));
}
