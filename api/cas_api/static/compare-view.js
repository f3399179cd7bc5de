// Studies side by side, each group of seeds against the first.

import { card, h, region, table } from "./dom.js";
import { duration, measure, perplexity, subject, timeUnit } from "./format.js";
import { gainText, intervalText, tone, usable } from "./gain.js";
import { studyLink } from "./links.js";
import { plain, plot } from "./plot.js";

const NOTE =
  "The mean over seeds, and their range. A gain is the fall in perplexity from the first row, " +
  "with a 95% interval. There is none where two scored different passages. " +
  "Choose by the validation split.";
const CURVES_NOTE =
  "The best network so far, without a blend, on each study's own validation sample";
const LINES = ["accent", "warn", "good", "bad", "muted"];
const TITLES = [
  ["Study", "text"],
  ["Seeds"],
  ["Validation", "number"],
  ["Gain"],
  ["Test", "number"],
  ["Gain"],
];

export function compareView() {
  const metrics = region("div", (groups) => table("plain", TITLES, groups.map(row)));
  const curves = plot(curvesChart);
  const element = h(
    ".stack",
    h("h1", "Comparison"),
    card("Perplexity", NOTE, metrics.element),
    card("Perplexity against budget", CURVES_NOTE, curves.element),
  );
  function update({ groups }) {
    metrics.update(groups);
    curves.update(groups);
  }
  return { element, update, close: curves.close };
}

function row({ name, studies, valid, test, incomparable }) {
  const [first] = studies;
  const about = `${subject(first)} · ${first.strategy} · ${duration(first.budget.total_seconds)}`;
  const mark = incomparable && h(".note.worse", `Cannot be compared. ${incomparable}`);
  const seeds = studies.map(({ study, seed, state }) => [
    h("a", { href: studyLink(study) }, state === "finished" ? `${seed}` : `${seed} (${state})`),
    " ",
  ]);
  return [
    [h("b", name), h(".note", about), mark],
    seeds,
    spread(valid),
    gain(valid),
    spread(test),
    gain(test),
  ];
}

function spread(metrics) {
  if (!metrics) return "–";
  const { mean, low, high, seeds, complete } = metrics;
  const notes = [
    seeds > 1 && `${perplexity(low)} to ${perplexity(high)}`,
    !complete && "on a part",
  ];
  return [h("b", perplexity(mean)), notes.map((note) => note && h(".note", note))];
}

function gain(metrics) {
  const found = usable(metrics?.gain);
  return found ? [h(`b.${tone(found)}`, gainText(found)), h(".note", intervalText(found))] : "–";
}

function curvesChart(colours, groups) {
  const longest = Math.max(
    ...groups.flatMap(({ studies }) => studies.map((s) => s.budget.spent_seconds)),
  );
  const [size, unit] = timeUnit(longest);
  const traces = groups.map(({ name, studies, curves, incomparable }, index) => {
    const points = curves.flatMap((curve, at) => [
      ...curve.map(([x, y]) => [x / size, y, studies[at].study]),
      [],
    ]);
    return {
      name: plain(name) + (incomparable ? " (not comparable)" : ""),
      x: points.map(([x]) => x ?? null),
      y: points.map(([, y]) => y ?? null),
      customdata: points.map(([, , study]) => (study ? studyLink(study) : "")),
      hovertext: points.map(([, y, study]) =>
        study ? `<b>${perplexity(y)}</b>  ${plain(study)}` : "",
      ),
      hoverinfo: "text",
      mode: "lines+markers",
      line: { color: colours[LINES[index % LINES.length]], dash: incomparable ? "dot" : "solid" },
      marker: { size: 6, symbol: Math.floor(index / LINES.length) },
    };
  });
  return { traces, xTitle: `budget spent (${unit})`, yTitle: measure(groups[0].studies[0]) };
}
