// The list of studies.

import { budgetBar, budgetTotal } from "./budget.js";
import { h, pill, region } from "./dom.js";
import { duration, measure, perplexity, subject } from "./format.js";
import { studyLink } from "./links.js";
import { strip } from "./strip.js";

export function studiesView(onNew, surprise) {
  const list = region("section.card.studies", (studies) =>
    studies.length ? studies.map(row) : none(),
  );
  const button = h("button.primary", { onclick: onNew }, "New search");
  const title = h(".title", h("h1", "Studies"), button);
  return { element: h(".stack", title, list.element, surprise?.element), update: list.update };
}

function row(study, index) {
  const { best } = study;
  return h(
    "a.study",
    { href: studyLink(study.study), "data-key": `study-${index}` },
    h(".name", h("b", study.study), h(".note", `${subject(study)} · ${study.strategy}`)),
    h(".state", pill(study.state)),
    h(
      ".spent",
      h("div", duration(study.budget.spent_seconds), " ", h("span.note", budgetTotal(study))),
      budgetBar(study),
    ),
    h(".shape", best && strip(best)),
    h(".number", h("b", perplexity(best?.valid.word_perplexity)), h(".note", measure(study))),
  );
}

function none() {
  const command = h("code", "cas search --base bert-tiny --budget 5min");
  return h(".empty", h("p", "No studies yet. Start a new search here, or in a terminal:"), command);
}
