// The page behind an approval's link. It needs no sign-in.

import { pause, send } from "./api.js";
import { approvalCard } from "./approval.js";
import { brand, empty, h, problem, redraw, show, themeSwitch } from "./dom.js";
import { shortened, spelled } from "./text.js";

const { approval, exhibits, error } = JSON.parse(document.getElementById("data").textContent);
const main = h("main.narrow");
document.body.append(h("header.top", {}, brand(), h("span.grow"), themeSwitch()), main);

if (error) {
  main.append(empty("This link does not work"), problem(error));
} else {
  const [link, banner] = [location.pathname.replace(/\/$/, ""), h("div")];
  const card = approvalCard(approval, exhibits, { call: (part, options) => send(`${link}/${part}`, options), signed: true });
  document.title = `${spelled(shortened(approval.question, 80))} · Torpor`;
  main.append(banner, card.element);
  keepFresh(link, card, banner);
}

/** Somebody else may decide first. */
async function keepFresh(link, card, banner) {
  while (card.mayChange()) {
    await pause(3000);
    if (document.hidden) continue;
    try {
      card.update((await (await send(link, { query: { brief: true } })).json()).approval);
      show(banner);
    } catch ({ message, code }) {
      redraw(banner, message, () => problem({ message: `this page may be out of date: ${message}`, code }));
    }
  }
}
