// The page behind an approval's link. It needs no sign-in.

import { send } from "./api.js";
import { approvalCard } from "./approval.js";
import { brand, empty, h, problem, themeSwitch } from "./dom.js";

const { approval, exhibits, error } = JSON.parse(document.getElementById("data").textContent);
const main = h("main.narrow");
document.body.append(h("header.top", {}, brand(), h("span.grow"), themeSwitch()), main);

if (error) {
  main.append(empty("This link does not work"), problem(error));
} else {
  const decide = async (verb, body) => (await send(`${location.pathname}/${verb}`, { method: "POST", body })).json();
  const card = approvalCard(approval, exhibits, { decide, signed: true });
  document.title = `${approval.question.slice(0, 80)} · Torpor`;
  main.append(card.element);
  setInterval(async () => {
    // Somebody else may decide first. A failure here shows when this person tries to.
    const reply = !document.hidden && (await send(`${location.pathname}?brief=true`).catch(() => null));
    if (reply) card.update((await reply.json()).approval);
  }, 3000);
}
