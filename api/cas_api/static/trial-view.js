// One trial: what it was, what it cost, and how to train it again.

import { card, failure, h, pill, prose, region, tile } from "./dom.js";
import { trialChart } from "./charts.js";
import {
  bytes,
  count,
  duration,
  latestPerplexity,
  measure,
  perplexity,
  selection,
  stateOf,
} from "./format.js";
import { controlPerplexity, gainOf, gainText, intervalText, tone } from "./gain.js";
import { trialLink } from "./links.js";
import { plot } from "./plot.js";
import { strip, stripLegend } from "./strip.js";

export function trialView(number) {
  const top = region(".stack", summary);
  const facts = region("div", describe);
  const command = region(".command", commandLine);
  const curve = plot(trialChart);
  const details = h(
    ".stack",
    { hidden: true },
    h(
      ".pair",
      card("Architecture", null, facts.element),
      card("Learning curve", null, curve.element),
    ),
    card("Train it", "From the base's weights, on the study's text and budget.", command.element),
  );

  function update(study, trials) {
    const trial = trials[number];
    details.hidden = !trial;
    top.update(
      number,
      trial,
      study.study,
      measure(study),
      study.best?.trial === number,
      study.select,
    );
    if (!trial) return;
    facts.update(trial);
    command.update(trial.command);
    curve.update(study, trials, trial);
  }
  return { element: h(".stack", top.element, details), update, close: curve.close };
}

function summary(number, trial, name, measureName, isBest, select) {
  if (!trial) return failure(`This study has no trial ${number}.`);
  const relative = (role, other) =>
    other !== null && [` · ${role} `, h("a", { href: trialLink(name, other) }, `trial ${other}`)];
  const relatives = [relative("from", trial.parent), relative("against", trial.control)];
  const mark = isBest ? "best" : trial.verdict?.kept && "kept";
  const time = `${duration(trial.train_seconds)} training, ${duration(trial.evaluation_seconds)} scoring`;
  return [
    h(
      ".heading",
      h("h1", `Trial ${number}: ${trial.move}`),
      pill(stateOf(trial)),
      mark ? pill(mark) : null,
      h("p.note", `Round ${trial.round}`, relatives),
    ),
    trial.reason && h("p.notice", prose(trial.reason)),
    trial.has_run && failure(trial.error),
    h(
      ".tiles",
      tile(
        measureName,
        perplexity(latestPerplexity(trial)),
        "The network alone, on the validation sample",
      ),
      gainTile(trial),
      select && tile(...selection(select, trial.measure), "What the study selects by"),
      tile("Device time", duration(trial.device_seconds), time),
      tile("Peak memory", bytes(trial.peak_memory_bytes)),
    ),
  ];
}

function gainTile(trial) {
  const gain = gainOf(trial);
  if (!gain)
    return tile("Gain", "–", trial.control === null ? "It has no control" : "Not compared");
  const value = [h(`span.${tone(gain)}`, gainText(gain)), h("small", intervalText(gain))];
  return tile(
    "Gain",
    value,
    `From trial ${trial.control}'s ${perplexity(controlPerplexity(trial))}`,
  );
}

function describe(trial) {
  const rows = {
    Base: trial.architecture.base,
    ...trial.coordinates,
    Frozen: frozenLayers(trial.architecture),
    "Trainable parameters": count(trial.trainable_parameters),
    "Tokens trained on": count(trial.tokens),
    Seed: String(trial.seed),
  };
  const terms = Object.entries(rows).map(([term, text]) => text && [h("dt", term), h("dd", text)]);
  return [h(".large", strip(trial)), stripLegend([trial]), h("dl", terms)];
}

function frozenLayers({ frozen, frozen_embeddings }) {
  const blocks = frozen.length && `block${frozen.length > 1 ? "s" : ""} ${frozen.join(", ")}`;
  return [frozen_embeddings && "embeddings", blocks].filter(Boolean).join(" and ") || "nothing";
}

function commandLine(command) {
  const code = h("code", command);
  async function copy({ target }) {
    getSelection().selectAllChildren(code);
    // Only secure pages have a clipboard. Elsewhere, the command is left selected.
    const copied = await navigator.clipboard?.writeText(command).then(
      () => true,
      () => false,
    );
    target.textContent = copied ? "Copied" : "Selected";
  }
  return [code, h("button", { onclick: copy }, "Copy")];
}
