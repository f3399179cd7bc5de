// How much of a study's budget has gone.

import { h } from "./dom.js";
import { duration } from "./format.js";

export function budgetBar({ budget, state }) {
  const share = Math.min(100, (100 * budget.spent_seconds) / budget.total_seconds) || 0;
  const role = {
    role: "progressbar",
    "aria-label": "Budget spent",
    "aria-valuenow": Math.round(share),
  };
  return h(`.meter.${state}`, role, h("i", { style: `width: ${share}%` }));
}

export function budgetTotal({ budget }) {
  return `of ${duration(budget.total_seconds)}${budget.kind === "device" ? " of device time" : ""}`;
}
