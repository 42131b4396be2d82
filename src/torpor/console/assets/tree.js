// The checkpoints and forks of a sandbox, drawn as a branching line.

import { cursors, pager } from "./address.js";
import { get, mayRun, post, refreshSoon } from "./api.js";
import { action, confirmed, h, redraw, stateBadge, svg, toast } from "./dom.js";
import { ago, count, size } from "./format.js";
import { fullName, sandboxLink } from "./sandboxes.js";

const PAGE = 20;
const [ROW, LANE, MAX_LANES] = [56, 22, 8];
const ALIVE = ["running", "sleeping", "paused"];
const KINDS = {
  manual: "Checkpoint", ask: "Asked for approval", fork: "Forked", promote: "Promoted fork",
  undo: "Before a rollback or promotion", pause: "Went to rest", stop: "Stopped", auto: "Automatic checkpoint",
};

/**
 * Arrange the nodes in rows, with the roots at the bottom. A node's side branches lie below its main line,
 * so no two lines cross, and the sandbox that is being looked at is at the top.
 */
function layOut({ sandboxes, checkpoints }) {
  const nodes = new Map(checkpoints.map((point) => [point.id, { point, above: point.parent_id, children: [] }]));
  const isSource = ({ id }) => id === sandboxes[0].source_id;
  for (const sandbox of sandboxes.toSorted((a, b) => isSource(a) - isSource(b))) nodes.set(sandbox.id, { sandbox, above: sandbox.checkpoint_id, children: [] });
  const top = { children: [] };
  for (const node of nodes.values()) ((node.parent = nodes.get(node.above)) ?? top).children.push(node);
  for (let node = nodes.get(sandboxes[0].id); node; node = node.parent) node.main = true;
  const rows = [];
  for (const stack = top.children.sort((a, b) => Boolean(b.main) - Boolean(a.main)).map((node) => [node, 0]); stack.length; ) {
    const [node, lane] = stack.pop();
    Object.assign(node, { x: 22 + LANE * Math.min(lane, MAX_LANES), y: ROW * (nodes.size - rows.push(node) + 0.5) });
    const last = node.children.find((each) => each.main) ?? node.children.at(-1);
    if (last) stack.push([last, lane], ...node.children.filter((each) => each !== last).reverse().map((each) => [each, lane + 1]));
  }
  return rows.reverse();
}

function picture(rows) {
  const width = Math.max(...rows.map(({ x }) => x)) + 18;
  const line = ({ parent, x, y, main }) =>
    parent && svg("path", { class: main && "main", d: `M${parent.x} ${parent.y}V${y + 18}Q${parent.x} ${y} ${x} ${y}` });
  const dot = ({ x, y, main, sandbox }) => svg("circle", { cx: x, cy: y, r: sandbox ? 7 : 5, class: sandbox?.state ?? (main && "main") });
  return svg("svg", { width, height: ROW * rows.length, role: "img", "aria-label": "The tree of checkpoints and forks" },
    rows.filter((each) => !each.main).map(line), rows.filter((each) => each.main).map(line), rows.map(dot));
}

export function tree(path) {
  const [tools, body] = [h("div.buttons"), h("div")];
  const change = (where, what, done) => post(where, what).then((reply) => (toast(done), refreshSoon(), reply));
  const goTo = ({ id }) => body.isConnected && (location.hash = `#/sandboxes/${id}`);

  function pointRow(point, family) {
    const title = point.name ?? KINDS[point.kind] ?? point.kind;
    async function rollBack() {
      const text = ["Its processes and files return to ", point.id, ", taken ", ago(point.created_at), ". What it has now is kept as a checkpoint, so this can be undone."];
      if (await confirmed(`Roll back ${fullName(family.sandboxes[0])} to “${title}”?`, text, "Roll back")) await change(`${path}/rollback`, { checkpoint: point.id }, "Rolled back");
    }
    const copy = () => change("/sandboxes", { checkpoint: point.id }, "Made a sandbox").then(goTo);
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
      const source = fullName(family.sandboxes.find(({ id }) => id === sandbox.source_id) ?? { id: sandbox.source_id });
      const text = `Sandbox ${source} takes this fork's state, and the fork ends. What the source has now is kept as a checkpoint.`;
      if (await confirmed(`Promote ${fullName(sandbox)}?`, text, "Promote")) goTo(await change(`/sandboxes/${sandbox.id}/promote`, null, "Promoted"));
    }
    const own = sandbox === family.sandboxes[0];
    const labels = Object.entries(sandbox.labels).map(([key, value]) => ` · ${key}=${value}`).join("");
    return [
      h("div.grow", {}, h("div", {}, own ? h("strong", {}, name) : sandboxLink(sandbox), " ", stateBadge(sandbox)),
        h("div.faint", {}, own ? "This sandbox" : sandbox.id === family.sandboxes[0].source_id ? "Its source" : "A fork", labels)),
      mayRun() && family.promotable.includes(sandbox.id) && action("Promote", promote, { name: `Promote ${name}` }),
    ];
  }

  async function refresh({ state }) {
    redraw(tools, mayRun() && ALIVE.includes(state), (usable) => usable && [
      action("Checkpoint", () => change(`${path}/checkpoints`, {}, "Took a checkpoint")),
      action("Fork", () => change(`${path}/fork`, {}, "Forked")),
    ]);
    const trail = cursors();
    redraw(body, [await get(`${path}/family`, { after: trail.at(-1), limit: PAGE }), trail], ([family]) => {
      const rows = layOut(family);
      const row = ({ point, sandbox }) => h("li", { style: { height: `${ROW}px` } }, point ? pointRow(point, family) : sandboxRow(sandbox, family));
      const shown = family.sandboxes.slice(1).filter(({ id }) => id !== family.sandboxes[0].source_id).length;
      return [
        shown < family.forks && h("div.toolbar", {},
          h("span.faint", {}, `Showing ${shown} of ${count(family.forks, "fork")}, newest first.`), pager([trail, family.next], ["Newer forks", "Older forks"])),
        h("div.card.tree", {}, picture(rows), h("ol", {}, rows.map(row))),
      ];
    });
  }

  return { element: h("section", {}, h("div.toolbar.section", {}, h("h2", {}, "Checkpoints and forks"), tools), body), refresh };
}
