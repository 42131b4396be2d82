// What a page keeps in its address, after a `?`, so that Back and reload return to it.

import { h } from "./dom.js";

export const place = () => location.hash.split("?")[0].replace(/\/+$/, "");
export const choices = () => new URLSearchParams(location.hash.split("?")[1]);

/** Change some choices without leaving the page. With `replace`, Back skips the former ones. */
export function choose(changes, { replace = false } = {}) {
  const chosen = choices();
  for (const [name, value] of Object.entries(changes)) {
    chosen.delete(name);
    for (const each of [value].flat().filter(Boolean)) chosen.append(name, each);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `${place() || "#/"}${chosen.size ? `?${chosen}` : ""}`);
  dispatchEvent(new Event("stale"));
}

/** The cursors that led to the present page of a list. The last is its own. */
export const cursors = () => choices().getAll("after");

export function pager([trail, next], [back, on] = ["Previous", "Next"]) {
  const button = (label, after) => h("button", { onclick: () => choose({ after }) }, label);
  return h("div.buttons.pages", {}, trail.length > 0 && button(back, trail.slice(0, -1)), next !== null && button(on, [...trail, next]));
}

export const searchBox = (label, placeholder) =>
  h("input", {
    type: "search", "aria-label": label, placeholder, value: choices().get("q"), maxlength: 256, autocapitalize: "off", spellcheck: "false",
    oninput: ({ target }) => choose({ q: target.value, after: null }, { replace: true }),
  });

/** A menu for one choice. Each option is a value and its label. */
export const menu = (label, name, options, current = choices().get(name) ?? "") =>
  h("select", { "aria-label": label, onchange: ({ target }) => choose({ [name]: target.value, after: null }) },
    options.map(([value, text]) => h("option", { value, selected: value === current }, text)));
