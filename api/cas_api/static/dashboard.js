// The live dashboard: shows the view that the address names, and keeps it up to date.

import { get, studyPath } from "./api.js";
import { compareView } from "./compare-view.js";
import { downloads, studyControls } from "./controls.js";
import { embeddedData, fill, h } from "./dom.js";
import { frame } from "./frame.js";
import { currentPlace } from "./links.js";
import { askForSearch } from "./search-form.js";
import { studiesView } from "./studies-view.js";
import { studyView } from "./study-view.js";
import { surpriseBox } from "./surprise.js";
import { trialView } from "./trial-view.js";

const ACTIVE_POLL_MS = 1000;
const IDLE_POLL_MS = 4000;

const offers = embeddedData();
const page = frame(h("a.quiet", { href: "docs" }, "API"));
const banner = document.body.appendChild(h("p.banner", { role: "status", hidden: true }));
const newSearch = () => askForSearch(offers).catch(complain);
let view, place, timer;
let polls = 0;

function navigate() {
  view?.close?.();
  place = { ...currentPlace(), trials: [] };
  view = chooseView(place);
  page.show(view, place);
  poll();
}

function chooseView({ name, number, compared }) {
  if (compared) return compareView();
  if (name === undefined) {
    const surprise = offers.model ? surpriseBox("Try the server's model") : undefined;
    surprise?.update();
    return studiesView(newSearch, poll, surprise);
  }
  if (number !== undefined) return trialView(number);
  return studyView({
    controls: studyControls(poll, () => tryAgain(name).catch(complain)),
    downloads: downloads(name),
    surprise: surpriseBox("Try the best model"),
  });
}

async function tryAgain(name) {
  await askForSearch(offers, await get(`${studyPath(name)}/request`), place.error);
}

/** A poll that a later one has overtaken changes nothing. */
async function poll() {
  const turn = ++polls;
  let pause = IDLE_POLL_MS;
  clearTimeout(timer);
  try {
    const { shown, isActive } = await load(place);
    if (turn !== polls) return;
    view.update(...shown);
    banner.hidden = true;
    if (isActive) pause = ACTIVE_POLL_MS;
  } catch (error) {
    if (turn !== polls) return;
    complain(error);
    if (error.status === 401) return;
  }
  if (!document.hidden) timer = setTimeout(poll, pause);
}

async function load(at) {
  const active = (study) => study.state === "running" || study.state === "starting";
  if (at.compared) {
    const query = new URLSearchParams(at.compared.map((name) => ["study", name]));
    return { shown: [await get(`comparison?${query}`)], isActive: false };
  }
  const studies = await get("studies");
  if (at.name === undefined) return { shown: [studies], isActive: studies.some(active) };
  const study = studies.find((each) => each.study === at.name) ?? (await get(studyPath(at.name)));
  // A study that has spent less than before was deleted, and another has taken its name.
  const known = study.budget.spent_seconds < at.spentSeconds ? [] : at.trials;
  at.trials = await refreshed(at.name, known);
  at.spentSeconds = study.budget.spent_seconds;
  const isLimited = study.limits.latency_seconds || study.limits.size_bytes;
  const front = isLimited ? await get(`${studyPath(at.name)}/front`) : [];
  const best = JSON.stringify([study.best, at.trials.filter((trial) => trial.verdict).length]);
  if (best !== at.best) at.gains = await get(`${studyPath(at.name)}/gains`);
  Object.assign(at, { best, error: study.error });
  return { shown: [{ ...study, front, gains: at.gains }, at.trials], isActive: active(study) };
}

/** A trial with a verdict never changes again, so only those after the last such are fetched. */
async function refreshed(name, known) {
  const open = known.findIndex((trial) => !trial.verdict);
  const trials = open < 0 ? [...known] : known.slice(0, open);
  const path = `${studyPath(name)}/trials?limit=1000&since=${trials.length}`;
  for (let cursor = ""; cursor !== null;) {
    const { items, next } = await get(path + (cursor && `&cursor=${cursor}`));
    trials.push(...items);
    cursor = next;
  }
  return trials;
}

function complain(error) {
  const signIn = ["This server needs its token. ", h("button", { onclick: poll }, "Sign in")];
  fill(banner, error.status === 401 ? signIn : error.message);
  banner.hidden = false;
}

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || poll());
navigate();
