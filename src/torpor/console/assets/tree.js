// The checkpoints and forks of a sandbox, drawn as a branching line.

import { get, mayRun, post } from "./api.js";
import { action, confirmed, h, redraw, stateBadge, svg, toast } from "./dom.js";
import { ago, size } from "./format.js";
import { sandboxLink } from "./sandboxes.js";

const [ROW, LANE, MAX_LANES] = [56, 22, 8];
const ALIVE = ["running", "sleeping", "paused"];
const KINDS = {
  manual: "Checkpoint", ask: "Asked for approval", fork: "Forked", promote: "Promoted fork",
  undo: "Before a rollback or promotion", pause: "Went to rest", stop: "Stopped", auto: "Automatic checkpoint",
};

/** Arrange the nodes in rows, from the top. A node's side branches come before its main line, so no two lines cross. */
function layOut({ sandboxes, checkpoints }) {
  const nodes = new Map(checkpoints.map((point) => [point.id, { point, above: point.parent_id, children: [] }]));
  for (const sandbox of sandboxes) nodes.set(sandbox.id, { sandbox, above: sandbox.checkpoint_id, children: [] });
  const top = { children: [] };
  for (const node of nodes.values()) ((node.parent = nodes.get(node.above)) ?? top).children.push(node);
  for (let node = nodes.get(sandboxes[0].id); node; node = node.parent) node.main = true;
  const rows = [];
  for (const stack = top.children.reverse().map((node) => [node, 0]); stack.length; ) {
    const [node, lane] = stack.pop();
    Object.assign(node, { x: 22 + LANE * Math.min(lane, MAX_LANES), y: ROW * (rows.push(node) - 0.5) });
    const last = node.children.find((each) => each.main) ?? node.children.at(-1);
    if (last) stack.push([last, lane], ...node.children.filter((each) => each !== last).reverse().map((each) => [each, lane + 1]));
  }
  return rows;
}

function picture(rows) {
  const width = Math.max(...rows.map(({ x }) => x)) + 18;
  const line = ({ parent, x, y, main }) =>
    parent && svg("path", { class: main && "main", d: `M${parent.x} ${parent.y}V${y - 18}Q${parent.x} ${y} ${x} ${y}` });
  const dot = ({ x, y, main, sandbox }) => svg("circle", { cx: x, cy: y, r: sandbox ? 7 : 5, class: sandbox?.state ?? (main && "main") });
  return svg("svg", { width, height: ROW * rows.length, role: "img", "aria-label": "The tree of checkpoints and forks" },
    rows.filter((each) => !each.main).map(line), rows.filter((each) => each.main).map(line), rows.map(dot));
}

export function tree(path, refreshSoon) {
  const [tools, body] = [h("div.buttons"), h("div.card.tree")];
  const change = (where, what, done) => post(where, what).then((reply) => (toast(done), refreshSoon(), reply));

  function pointRow(point, family) {
    const title = point.name ?? KINDS[point.kind] ?? point.kind;
    async function rollBack() {
      const text = "Its processes and files return to that moment. What it has now is kept as a checkpoint, so this can be undone.";
      if (await confirmed(`Roll back to “${title}”?`, text, "Roll back")) await change(`${path}/rollback`, { checkpoint: point.id }, "Rolled back");
    }
    const copy = async () => (location.hash = `#/sandboxes/${(await change("/sandboxes", { checkpoint: point.id }, "Made a sandbox")).id}`);
    return [
      h("div.grow", {}, h("div", {}, title), h("div.faint", {}, ago(point.created_at), ` · added ${size(point.added_bytes)}${point.memory ? "" : ", files only"} · ${point.id}`)),
      mayRun() && [
        family.own.includes(point.id) && family.sandboxes[0].state !== "terminated" && action("Roll back", rollBack, { name: `Roll back to ${title}` }),
        action("New", copy, { name: `New sandbox from ${title}` }),
      ],
    ];
  }

  function sandboxRow(sandbox, family) {
    const name = sandbox.name ?? sandbox.id;
    async function promote() {
      const text = `Sandbox ${sandbox.source_id} takes this fork's state, and the fork ends. What the source has now is kept as a checkpoint.`;
      if (!(await confirmed(`Promote ${name}?`, text, "Promote"))) return;
      location.hash = `#/sandboxes/${(await change(`/sandboxes/${sandbox.id}/promote`, null, "Promoted")).id}`;
    }
    const own = sandbox === family.sandboxes[0];
    const labels = Object.entries(sandbox.labels).map(([key, value]) => ` · ${key}=${value}`).join("");
    return [
      h("div.grow", {}, h("div", {}, own ? h("strong", {}, name) : sandboxLink(sandbox), " ", stateBadge(sandbox)),
        h("div.faint", {}, own ? "This sandbox" : sandbox.id === family.sandboxes[0].source_id ? "Its source" : "A fork", labels)),
      mayRun() && sandbox.source_id && ALIVE.includes(sandbox.state) && action("Promote", promote, { name: `Promote ${name}` }),
    ];
  }

  async function refresh({ state }) {
    redraw(tools, mayRun() && ALIVE.includes(state), (usable) => usable && [
      action("Checkpoint", () => change(`${path}/checkpoints`, {}, "Took a checkpoint")),
      action("Fork", () => change(`${path}/fork`, {}, "Forked")),
    ]);
    redraw(body, await get(`${path}/family`), (family) => {
      const rows = layOut(family);
      const row = ({ point, sandbox }) => h("li", { style: { height: `${ROW}px` } }, point ? pointRow(point, family) : sandboxRow(sandbox, family));
      return [picture(rows), h("ol", {}, rows.map(row))];
    });
  }

  return { element: h("section", {}, h("div.toolbar.section", {}, h("h2", {}, "Checkpoints and forks"), tools), body), refresh };
}
