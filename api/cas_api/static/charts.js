// What the charts show.

import { latestPerplexity, measure, perplexity, timeUnit } from "./format.js";
import { trialLink } from "./links.js";
import { plain } from "./plot.js";

/** Each trial where it ended, under the line of the best so far. */
export function progressChart(colours, study, trials) {
  const { total_seconds: total, spent_seconds: spent } = study.budget;
  const horizon = study.state === "running" ? Math.max(total, spent) : spent;
  const [size, unit] = timeUnit(horizon);
  const scored = trials
    .filter((trial) => latestPerplexity(trial) !== null)
    .map((trial) => ({ trial, x: trial.spent_seconds / size, y: latestPerplexity(trial) }))
    .sort((a, b) => a.x - b.x);
  const dots = (name, marker, test) => ({
    ...series(
      study,
      name,
      scored.filter(({ trial }) => test(trial)),
    ),
    mode: "markers",
    marker: { size: 8, ...marker },
  });
  const kept = (trial) => trial.verdict?.kept;
  const running = (trial) => trial.state === "running";
  return {
    xTitle: `${study.budget.kind === "device" ? "device time" : "budget"} spent (${unit})`,
    yTitle: measure(study),
    xRange: [0, (1.03 * horizon) / size],
    traces: [
      bestSoFar(scored, spent / size, colours),
      dots("kept", { color: colours.good, size: 9 }, kept),
      dots("not kept", { color: colours.faint }, (trial) => !kept(trial) && !running(trial)),
      dots("running", { color: colours.warn }, running),
    ],
  };
}

function bestSoFar(scored, end, colours) {
  const records = [];
  for (const { trial, x } of scored) {
    const y = trial.word_perplexity;
    if (y !== null && y < (records.at(-1)?.y ?? Infinity)) records.push({ x, y });
  }
  if (records.length) records.push({ x: Math.max(end, records.at(-1).x), y: records.at(-1).y });
  return {
    name: "best so far",
    x: records.map((record) => record.x),
    y: records.map((record) => record.y),
    mode: "lines",
    line: { color: colours.accent, width: 2, shape: "hv" },
    hoverinfo: "skip",
  };
}

/** The front's models against the first quantity that is limited. */
export function frontChart(colours, study) {
  const [key, scale, xTitle] = study.limits.latency_seconds
    ? ["latency_seconds", 1e3, "latency (ms)"]
    : ["size_bytes", 1e-6, "size (MB)"];
  const points = study.front_models.map((model) => ({
    trial: { number: model.trial, move: "" },
    x: scale * model[key],
    y: model.valid.word_perplexity,
  }));
  const limit = scale * study.limits[key];
  const line = { color: colours.accent, shape: "hv" };
  const wall = { x0: limit, x1: limit, y0: 0, y1: 1, yref: "paper", type: "line" };
  return {
    xTitle,
    yTitle: `validation ${measure(study)}`,
    xRange: [0, 1.05 * Math.max(limit, ...points.map(({ x }) => x))],
    showsAll: true,
    shapes: [
      { ...wall, name: "limit", showlegend: true, line: { color: colours.warn, dash: "dot" } },
    ],
    traces: [
      { ...series(study, "front", points), mode: "lines+markers", line, marker: { size: 9 } },
    ],
  };
}

/** Every curve, with those that led to the best model picked out. */
export function curvesChart(colours, study, trials) {
  const line = new Set(ancestry(trials, trials[study.best?.trial]));
  const running = trials.filter((trial) => trial.state === "running" && !line.has(trial));
  const others = trials.filter((trial) => trial.state !== "running" && !line.has(trial));
  return curves(study, trials, [
    ["other trials", others, colours.faint, 1.25],
    ["running", running, colours.warn, 2],
    ["the best model's", [...line], colours.accent, 2.25],
  ]);
}

/** One trial's curve, beside its control's, after those of any weights that it went on from. */
export function trialChart(colours, study, trials, trial) {
  if (!trial.curve.length) return { traces: [] };
  return curves(study, trials, [
    ["earlier training", ancestry(trials, trial).slice(1), colours.faint, 1.5],
    ["control", [trials[trial.control]].filter(Boolean), colours.muted, 1.5],
    ["this trial", [trial], colours.accent, 2.25],
  ]);
}

function curves(study, trials, groups) {
  const traces = groups.map(([name, members, color, width]) => ({
    // One trace for a whole group is far quicker than one each. A gap separates two curves.
    ...series(
      study,
      name,
      members.flatMap((trial) => [...curvePoints(trials, trial), {}]),
    ),
    mode: "lines+markers",
    line: { color, width },
    marker: { color, size: 2 * width + 1.5 },
  }));
  const drawn = traces.filter((trace) => trace.y.some((value) => value !== null));
  return { traces: drawn, xTitle: "tokens trained on", yTitle: measure(study) };
}

function curvePoints(trials, trial) {
  const points = (of) => of.curve.map((p) => ({ trial: of, x: p.tokens, y: p.word_perplexity }));
  const donor = weightsFrom(trials, trial);
  const inherited = trial.curve.at(-1)?.tokens - trial.tokens;
  const start = donor ? points(donor).filter(({ x }) => x <= inherited) : [];
  return [...start.slice(-1), ...points(trial)];
}

/** A curve that counts more tokens than its trial trained on began with its parent's weights. */
function weightsFrom(trials, trial) {
  return trial.curve.at(-1)?.tokens > trial.tokens ? trials[trial.parent] : undefined;
}

function ancestry(trials, trial) {
  const line = [];
  for (let at = trial; at && !line.includes(at); at = weightsFrom(trials, at)) line.push(at);
  return line;
}

function series(study, name, points) {
  const label = ({ trial, y }) =>
    `<b>${perplexity(y)}</b>  trial ${trial.number}<br>${plain(trial.move)}`;
  return {
    name,
    x: points.map((point) => point.x ?? null),
    y: points.map((point) => point.y ?? null),
    hovertext: points.map((point) => (point.trial ? label(point) : "")),
    customdata: points.map(({ trial }) => (trial ? trialLink(study.study, trial.number) : "")),
    hoverinfo: "text",
  };
}
