// The project's awake time, cost and savings, by day and by label.

import { choices, menu } from "./address.js";
import { get } from "./api.js";
import { empty, h, redraw, table } from "./dom.js";
import { duration, money } from "./format.js";
import { figure } from "./timeline.js";

const DAY = 86400;
const PERIODS = [7, 30, 90];
const COLOURS = 6; // values of a label that are told apart; the rest share one colour
const MAX_LISTED = 100;
const KEPT = 10000; // milliseconds for which a report serves, since it reads every interval of its period
const NO_LABEL = "=";
const hours = (seconds) => (seconds < DAY ? duration(seconds) : `${Math.round(seconds / 3600).toLocaleString("en")} h`);
const MEASURES = [["Awake", "active_seconds", hours], ["Cost", "cost", money], ["Saved by resting", "saved", money]];

const sum = (rows, field) => rows.reduce((total, row) => total + row[field], 0);
const totals = (rows) => MEASURES.map(([, field, format]) => format(sum(rows, field)));
const dayName = (at) => new Date(at * 1000).toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });

/** The rows of each value of the label, the costliest first. */
function byValue(rows, key) {
  const name = (value) => (!key ? "All sandboxes" : value === null ? `no ${key}` : `${key}=${value}`);
  return [...Map.groupBy(rows, (row) => row.labels[key] ?? null)]
    .map(([value, own]) => ({ name: name(value), rows: own, cost: sum(own, "cost") }))
    .sort((a, b) => b.cost - a.cost);
}

function chart([title, field, format], days, series) {
  const parts = (at) => series.map(({ name, rows }, colour) => ({ name, colour, amount: sum(rows.filter((row) => row.at === at), field) }));
  const columns = days.map((at) => ({ at, parts: parts(at) }));
  const [most, all] = [Math.max(...columns.map((each) => sum(each.parts, "amount"))), sum(series.flatMap((each) => each.rows), field)];
  const piece = (at, { name, colour, amount }) =>
    amount > 0 && h(`div.series${colour}`, { title: `${dayName(at)}, ${name}: ${format(amount)}`, style: { height: `${(100 * amount) / most}%` } });
  return h("section.card.chart", { "aria-label": title },
    h("dl.figures", {}, figure(title, format(all))),
    h("div.faint", {}, `${format(most)} a day`),
    h("div.columns", { role: "img", "aria-label": `${title} by day` }, columns.map(({ at, parts }) => h("div", {}, parts.map((each) => piece(at, each))))),
    h("div.ends.faint", {}, h("span", {}, dayName(days[0])), h("span", {}, dayName(days.at(-1)))));
}

function report(found, key, days) {
  if (!found.length) return empty("Nothing was used in this time");
  const rows = found.map((row) => ({ ...row, at: Date.parse(row.period) / 1000 }));
  const values = byValue(rows, key);
  const others = (from) => (values.length > from ? [{ name: `${values.length - from} more`, rows: values.slice(from).flatMap((each) => each.rows) }] : []);
  const headings = MEASURES.map(([title]) => title);
  const valueRow = (each, n) => [[h(`span.swatch.series${Math.min(n, COLOURS)}`), each.name], ...totals(each.rows)];
  const used = [...Map.groupBy(rows, (row) => row.at)].reverse();
  return [
    h("div.charts", {}, MEASURES.map((each) => chart(each, days, [...values.slice(0, COLOURS), ...others(COLOURS)]))),
    key && h("section", { "aria-label": "By label" }, h("h2.section", {}, "By label"),
      table(["Label", ...headings], [...values.slice(0, MAX_LISTED), ...others(MAX_LISTED)].map(valueRow), "numbers")),
    h("section", { "aria-label": "By day" }, h("h2.section", {}, "By day ", h("span.faint", {}, "in UTC")),
      table(["Day", ...headings], used.map(([at, own]) => [dayName(at), ...totals(own)]), "numbers")),
  ];
}

export function usagePage() {
  const [controls, body] = [h("div.controls"), h("div")];
  let last = { at: 0 };

  async function refresh() {
    const asked = choices();
    if (last.asked === `${asked}` && Date.now() < last.at + KEPT) return;
    const keys = await get("/console/labels");
    const length = PERIODS.find((each) => each === Number(asked.get("days"))) ?? 30;
    const chosen = asked.get("label") ?? keys[0] ?? NO_LABEL;
    const key = chosen === NO_LABEL ? null : chosen;
    redraw(controls, [keys, length, key], () => [
      menu("Period", "days", PERIODS.map((each) => [`${each}`, `Last ${each} days`]), `${length}`),
      menu("Label", "label", [[NO_LABEL, "No label"], ...[...new Set([...keys, key])].filter(Boolean).map((each) => [each, `By ${each}`])], chosen),
    ]);
    const today = Math.floor(Date.now() / 1000 / DAY) * DAY;
    const days = Array.from({ length }, (_, n) => today - (length - 1 - n) * DAY);
    const { rows } = await get("/usage", { by: key ? ["day", `label:${key}`] : "day", since: days[0] });
    redraw(body, [rows, key, days], () => report(rows, key, days));
    last = { at: Date.now(), asked: `${asked}` };
  }

  return { title: "Usage", element: h("div", {}, h("div.toolbar", {}, h("h1", {}, "Usage"), controls), body), refresh };
}
