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
const TITLES = [["Study", "text"], ["Seeds"], ["Validation"], ["Test"]];

export function compareView() {
  const metrics = region("div", (groups) => table(TITLES, groups.map(row)));
  const answers = region(".stack", answer);
  const curves = plot(curvesChart);
  const element = h(
    ".stack",
    h("h1", "Comparison"),
    answers.element,
    card("Perplexity", NOTE, metrics.element),
    card("Perplexity against budget", CURVES_NOTE, curves.element),
  );
  function update({ groups }) {
    answers.update(groups);
    metrics.update(groups);
    curves.update(groups);
  }
  return { element, update, close: curves.close };
}

/** Each group against the first, the best one first. */
function answer([first, ...others]) {
  const score = ({ valid, incomparable }) => (!incomparable && valid?.mean) || Number.MAX_VALUE;
  const told = others.length ? others.sort((a, b) => score(a) - score(b)) : [first];
  return told.map((group, at) => h(at ? "p" : "p.answer", group.answer));
}

function row({ name, studies, valid, test, incomparable }) {
  const [first] = studies;
  const about = `${subject(first)} · ${first.strategy} · ${duration(first.budget.total_seconds)}`;
  const mark = incomparable && h(".note.worse", "Cannot be compared");
  const seeds = studies.map(({ study, seed, state }) => [
    h("a", { href: studyLink(study) }, state === "finished" ? `${seed}` : `${seed} (${state})`),
    " ",
  ]);
  return [[h("b", name), h(".note", about), mark], seeds, result(valid), result(test)];
}

function result(metrics) {
  if (!metrics) return "–";
  const { mean, low, high, seeds, complete } = metrics;
  const gain = usable(metrics.gain);
  const notes = [
    gain && `gain ${intervalText(gain)}`,
    seeds > 1 && `seeds ${perplexity(low)} to ${perplexity(high)}`,
    !complete && "on a part",
  ];
  const gained = gain && [" ", h(`b.${tone(gain)}`, gainText(gain))];
  return [h("b", perplexity(mean)), gained, notes.map((note) => note && h(".note", note))];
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
