// The list of studies, to sort, filter, group, compare and remove.

import { budgetBar, budgetTotal } from "./budget.js";
import { askToRemove } from "./controls.js";
import { choice, h, pill, region } from "./dom.js";
import { date, duration, measure, perplexity, subject } from "./format.js";
import { compareLink, remembered, studyLink } from "./links.js";
import { strip } from "./strip.js";

const STATES = ["starting", "running", "finished", "stopped", "interrupted", "failed"];
const score = (study) => study.best?.valid.word_perplexity ?? Number.MAX_VALUE;
const ORDERS = {
  "Newest first": (a, b) => b.created_at - a.created_at,
  "Oldest first": (a, b) => a.created_at - b.created_at,
  "By name": (a, b) => a.study.localeCompare(b.study, undefined, { numeric: true }),
  "By perplexity": (a, b) => score(a) - score(b),
};

export function studiesView(onNew, changed, surprise) {
  const picked = new Set();
  let studies = [];
  const search = { type: "search", placeholder: "Name, base or corpus", "aria-label": "Filter" };
  const text = remembered("filter", h("input", search));
  const state = remembered("state", choice("State", [["", "Any state"], ...STATES]));
  const order = remembered("sort", choice("Order", Object.keys(ORDERS)));
  const grouping = remembered(
    "group",
    choice("Grouping", [
      ["", "One list"],
      ["corpus", "By corpus"],
    ]),
  );
  const compare = h(
    "button",
    { onclick: () => (location.hash = compareLink(chosen())) },
    "Compare",
  );
  const remove = h("button", { onclick: () => askToRemove(chosen()).then(changed) }, "Remove");
  const oninput = () => update(studies);
  const tools = h(".filters", { oninput }, text, state, order, grouping, compare, remove);
  const list = region(".stack", (groups, any) => {
    if (!groups.length) return h("section.card", any ? h("p.empty", "No study matches.") : none());
    return groups.map(([corpus, own]) => [
      corpus && h("h2", corpus),
      h("section.card.studies", own.map(row)),
    ]);
  });

  const shown = () => studies.filter(matches).sort(ORDERS[order.value]);
  /** In the order in which they were ticked, since the first is what the others are set against. */
  const chosen = () => [...picked].filter((name) => shown().some((study) => study.study === name));

  function matches(study) {
    const words = `${study.study} ${subject(study)} ${study.strategy}`.toLowerCase();
    return (
      words.includes(text.value.trim().toLowerCase()) && ["", study.state].includes(state.value)
    );
  }
  function row(study) {
    const name = study.study;
    const onchange = ({ target }) => {
      picked[target.checked ? "add" : "delete"](name);
      update(studies);
    };
    const box = {
      type: "checkbox",
      checked: picked.has(name),
      "aria-label": `Select ${name}`,
      onchange,
    };
    return h(
      ".listed",
      h("input", { ...box, "data-key": `pick-${studies.indexOf(study)}` }),
      summary(study, studies.indexOf(study)),
    );
  }
  function update(given) {
    studies = given;
    list.update(
      grouping.value ? byCorpus(shown()) : [["", shown()]].filter(([, own]) => own.length),
      studies.length > 0,
    );
    tools.hidden = !studies.length;
    compare.hidden = remove.hidden = !chosen().length;
  }
  const title = h(
    ".title",
    h("h1", "Studies"),
    h("button.primary", { onclick: onNew }, "New search"),
  );
  return { element: h(".stack", title, tools, list.element, surprise?.element), update };
}

/** Only perplexities of one text, that are charged for the same things, are ranked together. */
function byCorpus(studies) {
  const key = ({ fingerprint, data, unit, losses }) => `${fingerprint || data} ${unit} ${losses}`;
  const groups = [...Map.groupBy(studies, key).values()];
  return groups.map((own) => {
    const [{ data, fingerprint, losses }] = own;
    const isNamesake = studies.some((s) => s.data === data && s.fingerprint !== fingerprint);
    const parts = [
      isNamesake && (fingerprint ? `the text of ${own.at(-1).study}` : "not read"),
      losses?.length && `not charged for ${losses.join(", ")}`,
    ];
    return [[data, ...parts.filter(Boolean)].join(" · "), own];
  });
}

function summary(study, index) {
  const { best } = study;
  const about = `${subject(study)} · ${study.strategy} · ${date(study.created_at)}`;
  const where = best && !best.valid.complete ? ", on a sample" : "";
  return h(
    "a.study",
    { href: studyLink(study.study), "data-key": `study-${index}` },
    h(".name", h("b", study.study), h(".note", about)),
    h(".state", pill(study.state)),
    h(
      ".spent",
      h("div", duration(study.budget.spent_seconds), " ", h("span.note", budgetTotal(study))),
      budgetBar(study),
    ),
    h(".shape", best && strip(best)),
    h(
      ".number",
      h("b", perplexity(best?.valid.word_perplexity)),
      h(".note", measure(study) + where),
    ),
  );
}

function none() {
  const command = h("code", "cas search --base bert-tiny --budget 5min");
  return h(".empty", h("p", "No studies yet. Start a new search here, or in a terminal:"), command);
}
