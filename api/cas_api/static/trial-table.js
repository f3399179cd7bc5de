// Every trial, to sort and to filter.

import { card, choice, h, pill, region, save } from "./dom.js";
import {
  bytes,
  count,
  duration,
  latestPerplexity,
  percent,
  perplexity,
  selection,
  stateOf,
} from "./format.js";
import { controlPerplexity, gainOf, gainText, tone } from "./gain.js";
import { recall, remember, remembered, trialLink } from "./links.js";
import { strip } from "./strip.js";

const PAGE_ROWS = 100;
const STATES = ["waiting", "running", "complete", "pruned", "not run", "failed"];
const SHAPES = {
  "With an RNN": (architecture) => architecture.rnns.length > 0,
  "Without an RNN": (architecture) => !architecture.rnns.length,
  "Something frozen": (architecture) =>
    architecture.frozen.length || architecture.frozen_embeddings,
  "Nothing frozen": (architecture) =>
    !architecture.frozen.length && !architecture.frozen_embeddings,
  "Query readout": (architecture) => architecture.readout === "query",
  "Shift readout": (architecture) => architecture.readout === "shift",
};

const numeric = (title, value, format) => ({
  title,
  value,
  style: "number",
  show: (trial) => format(value(trial)),
});
const COLUMNS = [
  { title: "Trial", value: (trial) => trial.number, show: numberLink },
  { title: "Architecture", value: inWords, show: strip },
  { title: "State", value: stateOf, show: (trial) => pill(stateOf(trial)) },
  { title: "Move", value: (trial) => trial.move, show: (trial) => trial.move, style: "text" },
  numeric("Control", controlPerplexity, perplexity),
  numeric("Perplexity", latestPerplexity, perplexity),
  { ...numeric("Gain", gainPercent), show: gainCell, unit: "%" },
  numeric("Tokens", (trial) => trial.tokens, count),
  { ...numeric("Time", (trial) => trial.device_seconds, duration), unit: "s" },
  numeric("Trainable", (trial) => trial.trainable_parameters, count),
  { ...numeric("Memory", (trial) => trial.peak_memory_bytes, bytes), unit: "bytes" },
];

function columnsOf(select) {
  if (!select) return COLUMNS;
  const shown = (value) => selection(select, value)[1];
  return COLUMNS.toSpliced(
    4,
    0,
    numeric(selection(select, null)[0], (t) => t.measure, shown),
  );
}

export function trialTable() {
  const [, minus, title] = (recall("sort") ?? "Trial").match(/^(-?)(.*)/);
  let order = { title, sign: minus ? -1 : 1 };
  let rows = PAGE_ROWS;
  let data;
  const search = { type: "search", placeholder: "Filter by move", "aria-label": "Move" };
  const text = remembered("move", h("input", search));
  const state = remembered("state", choice("State", [["", "Any state"], ...STATES]));
  const shapes = [["", "Any architecture"], ...Object.keys(SHAPES)];
  const shape = remembered("shape", choice("Architecture", shapes));
  const columns = () => columnsOf(data[0].select);
  const found = () => data[1].filter(matches).sort(comparing(columns(), order));
  const download = h(
    "button",
    { onclick: () => save(csv(columns(), found()), "trials.csv") },
    "Download CSV",
  );
  const filters = h(".filters", { oninput: () => update(...data) }, text, state, shape, download);
  const table = region("div", (name, best, shown, left) => [
    h(
      ".scroll",
      h("table.trials", head(columns(), order, sortBy), body(columns(), name, best, shown)),
    ),
    !shown.length && h("p.empty", "No trial to show."),
    left > 0 && h("button.more", { onclick: showMore }, `Show more (${left} left)`),
  ]);

  function sortBy(title) {
    order = { title, sign: order.title === title ? -order.sign : 1 };
    remember("sort", (order.sign < 0 ? "-" : "") + title);
    update(...data);
  }
  function showMore() {
    rows += PAGE_ROWS;
    update(...data);
  }
  function matches(trial) {
    return (
      trial.move.toLowerCase().includes(text.value.trim().toLowerCase()) &&
      (!state.value || stateOf(trial) === state.value) &&
      (!shape.value || SHAPES[shape.value](trial.architecture))
    );
  }
  function update(study, trials) {
    data = [study, trials];
    const all = found();
    table.update(study.study, study.best?.trial, all.slice(0, rows), all.length - rows, order);
  }
  return { element: card("Trials", null, filters, table.element), update };
}

/** The table's own rows and metrics. An apostrophe keeps text from being run as a formula. */
function csv(columns, trials) {
  const cell = (value) =>
    typeof value === "string"
      ? `"${value.replace(/^(?=\s*[=+@-])/, "'").replaceAll('"', '""')}"`
      : (value ?? "");
  const titles = columns.map(({ title, unit }) => (unit ? `${title} (${unit})` : title));
  const rows = [titles, ...trials.map((trial) => columns.map(({ value }) => value(trial)))];
  return new Blob(
    rows.map((row) => `${row.map(cell).join()}\r\n`),
    { type: "text/csv" },
  );
}

function inWords({ architecture, layers, coordinates }) {
  const parts = Object.entries(coordinates).map(([title, value]) => `${title}: ${value}`);
  return [architecture.base, layers.join(", "), ...parts].join("; ");
}

function gainPercent(trial) {
  const gain = gainOf(trial);
  return gain ? percent(gain.mean) : null;
}

/** Trials with no value come last in either direction. */
function comparing(columns, { title, sign }) {
  const { value } = columns.find((each) => each.title === title) ?? columns[0];
  return (first, second) => {
    const [a, b] = [value(first), value(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * ((a > b) - (a < b));
  };
}

function head(columns, order, sortBy) {
  const direction = order.sign > 0 ? "ascending" : "descending";
  const cells = columns.map(({ title, style }) => {
    const button = h("button", { onclick: () => sortBy(title), "data-key": title }, title);
    return h(`th.${style ?? ""}`, { "aria-sort": order.title === title && direction }, button);
  });
  return h("thead", h("tr", cells));
}

function body(columns, name, best, trials) {
  const cells = (trial) =>
    columns.map(({ title, show, style = "" }) =>
      h(`td.${style}`, { "data-title": title }, show(trial, name)),
    );
  return h(
    "tbody",
    trials.map((trial) => h(trial.number === best ? "tr.chosen" : "tr", cells(trial))),
  );
}

function numberLink({ number }, name) {
  return h("a.row-link", { href: trialLink(name, number), "data-key": `trial-${number}` }, number);
}

function gainCell(trial) {
  const gain = gainOf(trial);
  return gain ? h(`span.${tone(gain)}`, gainText(gain)) : "–";
}
