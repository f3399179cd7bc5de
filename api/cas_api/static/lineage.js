// The search round by round: what was tried, what it gained, and what was kept.

import { card, h, pill, prose, region } from "./dom.js";
import { latestPerplexity, perplexity, stateOf } from "./format.js";
import {
  controlPerplexity,
  gainAxis,
  gainOf,
  gainPlot,
  gainText,
  intervalText,
  tone,
} from "./gain.js";
import { trialLink } from "./links.js";
import { strip, stripLegend } from "./strip.js";

const NOTE = "A gain is the fall in perplexity from a move's control, with a 95% interval.";
const STAGES = {
  opening: "Race",
  front: "Smaller model",
  final: "Full run",
  rerun: "Full run",
  average: "Average",
  "warm-up": "Warm-up", // Only in studies from before every trial was a complete run.
};
const TOPICS = { rnn: "RNN", l2sp: "L2-SP", all: "All coordinates", "": "Control" };
const RECENT_ROUNDS = 20;

export function lineage() {
  let everything = false;
  let data;
  const rounds = region(".lineage", (name, best, shown, earlier) => {
    if (!shown.length) return h("p.empty", "No round has begun.");
    const more = h("button.more", { onclick: showAll }, `Show ${earlier} earlier rounds`);
    const rows = shown.map((trials) => round(name, best, trials));
    return [earlier > 0 && more, heading(), rows, stripLegend(shown.flat())];
  });
  function showAll() {
    everything = true;
    update(...data);
  }
  function update(study, trials) {
    data = [study, trials];
    const all = [...Map.groupBy(trials, (trial) => trial.round).values()];
    const shown = everything ? all : all.slice(-RECENT_ROUNDS);
    rounds.update(study.study, study.best?.trial, shown, all.length - shown.length);
  }
  return { element: card("Rounds", NOTE, rounds.element), update };
}

function heading() {
  const labels = [h("span", "Move"), h("span", "Architecture"), h("span.number", "Perplexity")];
  return h(".round.heading", h("div"), h(".move", labels, gainAxis(), h("span", "Gain")));
}

function round(name, best, trials) {
  const { stage, coordinate, round: number } = trials[0];
  const topic = TOPICS[coordinate] ?? coordinate;
  const title = h(".topic", h("b", STAGES[stage] ?? topic), h("span.note", `round ${number}`));
  return h(
    ".round",
    title,
    trials.map((trial) => move(name, best, trial)),
  );
}

function move(name, best, trial) {
  const { number, verdict } = trial;
  const from = controlPerplexity(trial);
  const pruned = trial.state === "pruned" && stateOf(trial);
  const mark = number === best ? "best" : verdict?.kept ? "kept" : pruned;
  return h(
    `a.move.${verdict?.kept ? "chosen" : ""}`,
    { href: trialLink(name, number), "data-key": `move-${number}` },
    h("span.what", h("span.index", number), h("span", trial.move), mark ? pill(mark) : null),
    strip(trial),
    h(
      "span.number",
      from && h("span.note", `${perplexity(from)} → `),
      perplexity(latestPerplexity(trial)),
    ),
    gainPlot(trial),
    outcome(trial),
    trial.reason && h("span.reason.note", prose(trial.reason)),
  );
}

function outcome(trial) {
  const gain = gainOf(trial);
  if (gain) {
    const mean = h(`b.${tone(gain)}`, gainText(gain));
    return h("span.outcome", mean, " ", h("span.note", intervalText(gain)));
  }
  if (!["complete", "pruned"].includes(trial.state)) return h("span.outcome", pill(trial.state));
  return h(
    "span.outcome.note",
    trial.control !== null && !trial.verdict ? "awaiting its round" : "",
  );
}
