// The front of a study with a limit, as models to choose among.

import { frontChart } from "./charts.js";
import { card, h, pill, prose, region, table } from "./dom.js";
import { baseName, latency, perplexity, selection, size } from "./format.js";
import { trialLink } from "./links.js";
import { plot } from "./plot.js";
import { strip, stripLegend } from "./strip.js";

const NOTE =
  "Cheapest first, with their perplexities. `cas export STUDY DIR --trial N` exports one.";

/** `downloads` is missing from a report. */
export function front(downloads) {
  const chart = plot(frontChart);
  const list = region("div", (name, best, select, models) => {
    const chooser = select ? [selection(select, null)[0]] : [];
    const numbers = ["Size", "Latency", "Validation", "Test", ...chooser];
    const titles = [["Model", "text"], ...numbers.map((title) => [title, "number"])];
    const row = (model) => [
      about(name, model, model.trial === best, downloads),
      model.size_bytes ? size(model.size_bytes) : "–",
      model.latency_seconds ? latency(model.latency_seconds) : "–",
      ...[model.valid, model.test].map(scored),
      ...chooser.map(() => selection(select, model.measure)[1]),
    ];
    return [table(titles, models.map(row)), stripLegend(models)];
  });
  const element = card("Choose a model", prose(NOTE), h(".pair.wide", list.element, chart.element));

  function update(study, trials) {
    const { limits, front_models: models } = study;
    element.hidden = !(models.length && (limits.latency_seconds || limits.size_bytes));
    if (element.hidden) return;
    const beyond = (model) => ({ ...model, beyond: trials[model.trial].beyond_transformers });
    list.update(study.study, study.best?.trial, study.select, models.map(beyond));
    chart.update(study);
  }
  return { element, update, close: chart.close };
}

function about(name, model, isBest, downloads) {
  const link = h("a", { href: trialLink(name, model.trial) }, `Trial ${model.trial}`);
  const offers = downloads?.(model.trial, model.blend.length > 0, model.beyond);
  const base = ` from ${baseName(model.architecture.base)}`;
  return [
    h("p", link, base, model.blend.length ? " " : ", with no blend ", isBest && pill("best")),
    h(".tall", strip(model)),
    offers && h("details", h("summary", "Download"), h(".stack", offers)),
  ];
}

function scored(metrics) {
  if (!metrics) return "–";
  return [
    h("b", perplexity(metrics.word_perplexity)),
    !metrics.complete && h(".note", "on a part"),
  ];
}
