// A report: the views of one study, drawn from the data inside the page.

import { embeddedData } from "./dom.js";
import { frame } from "./frame.js";
import { currentPlace } from "./links.js";
import { studyView } from "./study-view.js";
import { trialView } from "./trial-view.js";

const { trials, ...study } = embeddedData();
const page = frame();
let view;
document.body.classList.add("report");

function navigate() {
  const { number } = currentPlace();
  view?.close();
  view = number === undefined ? studyView() : trialView(number);
  page.show(view, { name: study.study, number });
  view.update(study, trials);
}

addEventListener("hashchange", navigate);
navigate();
