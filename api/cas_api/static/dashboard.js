// The live dashboard: shows the view that the address names, and keeps it up to date.

import { get, isSignedIn, signOut, studyPath } from "./api.js";
import { compareView } from "./compare-view.js";
import { downloads, studyControls } from "./controls.js";
import { embeddedData, fill, h, prose } from "./dom.js";
import { isActive } from "./format.js";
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
const leave = h("button", { onclick: signOut, hidden: !isSignedIn() }, "Sign out");
const page = frame(leave, h("a.quiet", { href: "docs" }, "API"));
const banner = document.body.appendChild(h("p.banner", { role: "status", hidden: true }));
const newSearch = () => askForSearch(offers).then(poll, complain);
let view, place, timer;
let polls = 0;

function navigate() {
  view?.close?.();
  place = { ...currentPlace(), settled: [] };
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
    downloads: downloads(name, offers.onnx),
    surprise: surpriseBox("Try the best model"),
  });
}

async function tryAgain(name) {
  const { error: message, refused_key: key } = await get(studyPath(name));
  await askForSearch(offers, await get(`${studyPath(name)}/request`), message && { message, key });
}

/** A poll that a later one has overtaken changes nothing. */
async function poll() {
  const turn = ++polls;
  let pause = IDLE_POLL_MS;
  clearTimeout(timer);
  try {
    const { shown, isLive } = await load(place);
    if (turn !== polls) return;
    view.element.hidden = false;
    view.update(...shown);
    banner.hidden = true;
    if (isLive) pause = ACTIVE_POLL_MS;
  } catch (error) {
    if (turn !== polls) return;
    complain(error);
    if (error.status < 500) view.element.hidden = true;
    if (error.status === 401) return;
  }
  if (!document.hidden) timer = setTimeout(poll, pause);
}

async function load(at) {
  if (at.compared) {
    const query = new URLSearchParams(at.compared.map((name) => ["study", name]));
    return { shown: [await get(`comparison?${query}`)], isLive: false };
  }
  if (at.name === undefined) {
    const studies = await get("studies");
    return { shown: [studies], isLive: studies.some(isActive) };
  }
  const study = await loadStudy(at);
  return { shown: [study, study.trials], isLive: isActive(study) };
}

/** While a study keeps its state and its budget, trials with a verdict are not fetched again. */
async function loadStudy(at) {
  const { settled, version } = at;
  const study = await get(`${studyPath(at.name)}?since=${settled.length}`);
  const now = `${study.created_at} ${study.state} ${study.budget.total_seconds}`;
  if (settled.length && now !== version) return loadStudy(Object.assign(at, { settled: [] }));
  const trials = [...settled, ...study.trials, ...study.waiting].sort(
    (a, b) => a.number - b.number,
  );
  const open = trials.findIndex((trial) => !trial.verdict);
  Object.assign(at, { version: now, settled: open < 0 ? trials : trials.slice(0, open) });
  return { ...study, trials, waiting: [] };
}

function complain(error) {
  const signIn = ["This server needs its token. ", h("button", { onclick: poll }, "Sign in")];
  fill(banner, error.status === 401 ? signIn : prose(error.message));
  banner.hidden = false;
}

addEventListener("hashchange", navigate);
addEventListener("signin", () => {
  leave.hidden = false;
  poll();
});
document.addEventListener("visibilitychange", () => document.hidden || poll());
navigate();
