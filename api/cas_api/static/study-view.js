// One study: its metrics, charts, lineage and trials.

import { budgetBar, budgetTotal } from "./budget.js";
import { card, failure, h, pill, prose, region, table, tile } from "./dom.js";
import { curvesChart, progressChart } from "./charts.js";
import {
  STARTING,
  baseName,
  change,
  date,
  duration,
  isActive,
  latency,
  measure,
  perplexity,
  selection,
  size,
  subject,
} from "./format.js";
import { front } from "./front.js";
import { gainOf } from "./gain.js";
import { lineage } from "./lineage.js";
import { trialLink } from "./links.js";
import { plot } from "./plot.js";
import { strip } from "./strip.js";
import { trialTable } from "./trial-table.js";

const STEPS_NOTE = "On validation text. A gain is the fall in perplexity from the row above.";
const CARD_NOTE = "Each has a model card with its own perplexity";
const NO_MOVES = ["", "base", "teacher"];
const CAUSES = { window: "a longer window", shape: "the choice of shape" };
const SPLITS = { valid: "validation", test: "test" };

/** `live` holds what needs a server, and so is missing from a report. */
export function studyView(live = {}) {
  const title = region(".heading", heading);
  const notice = region("div", message);
  const notes = region(".stack", remarks);
  const tiles = region(".tiles", metrics);
  const [progress, curves] = [plot(progressChart), plot(curvesChart)];
  const [rounds, listed] = [lineage(), trialTable()];
  const steps = region("div", stepsTable);
  const gained = card("What each step gained", STEPS_NOTE, steps.element);
  const offers = live.downloads && region(".stack", live.downloads);
  const takeAway = offers && card("Download the model", CARD_NOTE, offers.element);
  const answers = h(offers ? ".pair.wide" : "div", gained, takeAway);
  const charts = h(
    ".pair",
    card(
      "Perplexity against budget",
      "Each network alone, on the validation sample",
      progress.element,
    ),
    card("Learning curves", null, curves.element),
  );
  const models = front(live.downloads);
  const below = [rounds.element, live.surprise?.element, listed.element];
  const results = h(
    ".stack",
    { hidden: true },
    notes.element,
    tiles.element,
    models.element,
    answers,
    charts,
    below,
  );

  function update(study, trials) {
    title.update(
      study.study,
      study.state,
      subject(study),
      study.strategy,
      study.seed,
      study.created_at,
    );
    const teacher = trials.every((trial) => trial.state !== "running") && study.awaited_teacher;
    notice.update(study.state, study.error, study.reported_at, study.protocol !== null, teacher);
    notes.update(answer(study, trials), study.warnings, study.choice);
    live.controls?.update(study.study, study.state, study.protocol !== null, whyNotResumed(study));
    const { trial, blend } = study.best ?? {};
    if (study.best) offers?.update(null, blend.length > 0, trials[trial].beyond_transformers);
    live.surprise?.update(study.best && study.study, study.best);
    answers.hidden = !study.best;
    steps.update(study.gains, study.unit);
    results.hidden = study.protocol === null;
    tiles.update(study);
    for (const part of [progress, curves, models, rounds, listed]) part.update(study, trials);
  }
  function close() {
    for (const chart of [progress, curves, models]) chart.close();
  }
  const top = h(".title", title.element, live.controls?.element);
  return { element: h(".stack", top, notice.element, results), update, close };
}

function whyNotResumed({ state, out, select }) {
  if (select && select !== "wer") return `Only Python can resume it, given the function ${select}.`;
  return (
    out && state === "finished" && "To train it further, give its name as a new search's base."
  );
}

function heading(name, state, about, strategy, seed, created) {
  return [
    h("h1", name),
    pill(state),
    h("p.note", `${about} · strategy ${strategy} · seed ${seed} · ${date(created)}`),
  ];
}

function message(state, error, reported, hasPlan, teacher) {
  if (reported) {
    const going = isActive({ state }) ? `, when the search was still ${state}` : "";
    return [h("p.note", `A report of ${date(reported)}${going}.`), failure(error)];
  }
  if (state === "stopped" && !hasPlan && !error) {
    return h("p.notice", "It was stopped before it had trained anything.");
  }
  if (state === "starting") return h("p.notice", STARTING);
  if (state === "running" && teacher) {
    return h(
      "p.notice",
      `The teacher, ${baseName(teacher)}, is learning the text and writing more.`,
    );
  }
  if (state === "interrupted" && !error) {
    return h("p.notice", "Its process is gone. No finished trial is lost, and it can be resumed.");
  }
  return failure(error);
}

function stepsTable(steps, unit) {
  const titles = [
    ["After", "text"],
    ["Perplexity", "number"],
    ["Gain", "number"],
    ["Measured on", "number"],
  ];
  const rows = steps.map(({ label, note, word_perplexity, gain, words }) => [
    [label, note && h(".note", prose(note))],
    perplexity(word_perplexity),
    gain === null ? "" : h(gain > 0 ? "b.better" : "b.worse", change(100 * gain)),
    h("span.note", `${words.toLocaleString("en")} ${unit}s`),
  ]);
  return table(titles, rows);
}

function answer(study, trials) {
  const { best, gains } = study;
  if (!best) return null;
  const [metrics, split] = best.test ? [best.test, "test"] : [best.valid, "validation"];
  const reached = `${split} ${measure(study)} of ${perplexity(metrics.word_perplexity)}`;
  const [by, value] = selection(study.select, best.measure);
  const chosen = study.select ? ` It was chosen by its ${by}, which is ${value}.` : "";
  const model = `The model from ${baseName(best.architecture.base)}`;
  if (!best.test && !best.blend.length)
    return `So far, the best network is trial ${best.trial}, with a ${reached}.${chosen}`;
  const costs = best.size_bytes
    ? `, at ${size(best.size_bytes)} and ${latency(best.latency_seconds)}`
    : "";
  const top = Math.max(0, ...gains.map((step) => step.gain));
  const step = top > 0 && gains.find((each) => each.gain === top);
  const cause = step && (CAUSES[step.cause] ?? step.label.toLowerCase());
  const moves = trials.filter((each) => !NO_MOVES.includes(each.coordinate) && gainOf(each));
  const kept = moves.filter((trial) => trial.verdict.kept).length;
  return [
    `${model} has a ${reached}${costs}.${chosen}`,
    cause ? ` The largest gain came from ${cause}.` : "",
    moves.length
      ? ` The search kept ${kept || "none"} of the ${moves.length} moves that it tried.`
      : "",
  ].join("");
}

function remarks(answer, warnings, choice) {
  const notices = warnings.map((text) => h("p.notice.warning", prose(text)));
  return [answer && h("p.answer", answer), notices, choice && h("p.note", prose(choice))];
}

function metrics(study) {
  const { best, budget } = study;
  const spent = [duration(budget.spent_seconds), h("small", budgetTotal(study))];
  const link = best && h("a", { href: trialLink(study.study, best.trial) }, `Trial ${best.trial}`);
  return [
    scored(study, "valid", "No trial has been scored"),
    scored(study, "test", "Scored when the search finishes"),
    best?.old_text && oldText(best.old_text),
    best?.size_bytes && serving(best, study.limits),
    tile("Budget spent", spent, budgetBar(study)),
    tile("Best architecture", best ? strip(best) : "–", best && [link, recipe(best.architecture)]),
  ];
}

function scored(study, split, otherwise) {
  const [label, metrics] = [`${measure(study)}, ${SPLITS[split]}`, study.best?.[split]];
  if (!metrics) return tile(label, "–", otherwise);
  const words = `${metrics.words.toLocaleString("en")} ${study.unit}s`;
  const amount = `On ${metrics.complete ? "all " : ""}${words} of the ${SPLITS[split]} split`;
  const bits =
    metrics.bits_per_byte === null ? "" : ` · ${metrics.bits_per_byte.toFixed(3)} bits/byte`;
  const bounds = metrics.word_perplexity_interval;
  const interval = bounds ? ` (95%: ${bounds.map(perplexity).join(" to ")})` : "";
  const alone = study.best.blend.length > 0 && study.best.network[split];
  const network = alone ? ` · network alone ${perplexity(alone.word_perplexity)}` : "";
  return tile(label, perplexity(metrics.word_perplexity), amount + interval + bits + network);
}

function serving({ latency_seconds, size_bytes }, limits) {
  const most = [
    limits.latency_seconds && latency(limits.latency_seconds),
    limits.size_bytes && size(limits.size_bytes),
  ].filter(Boolean);
  const note = `For 32 tokens on one thread · ${size(size_bytes)} exported`;
  return tile(
    "Latency",
    latency(latency_seconds),
    note + (most.length ? ` · at most ${most.join(" and ")}` : ""),
  );
}

function oldText({ before, after }) {
  const was = `${perplexity(before.word_perplexity)} before this study`;
  return tile("On the old text", perplexity(after.word_perplexity), was);
}

function recipe({ adapter, learning_rate, dropout }) {
  const lora = adapter ? ` · LoRA ${adapter}` : "";
  return `${lora} · learning rate ${learning_rate} · dropout ${dropout}`;
}
