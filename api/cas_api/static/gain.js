// A move's gain over its control: a point with its interval, on one scale for every study.

import { h } from "./dom.js";
import { change, latestPerplexity, percent } from "./format.js";

const TICKS = [-50, -5, 0, 5, 50];
const LINEAR_PERCENT = 1.5;

/** Over its control, if the trial was compared at all. */
export function gainOf(trial) {
  return usable(trial.verdict?.measured);
}

/** The control's perplexity. An older study may have compared the two before the control's end. */
export function controlPerplexity(trial) {
  return gainOf(trial) ? latestPerplexity(trial) * Math.exp(gainOf(trial).mean) : null;
}

export function usable(gain) {
  return gain && [gain.mean, gain.low, gain.high].every(Number.isFinite) ? gain : undefined;
}

export function gainText(gain) {
  return change(percent(gain.mean));
}

export function intervalText(gain) {
  return [gain.low, gain.high].map((end) => change(percent(end)).replace("%", "")).join(" to ");
}

export function tone(gain) {
  if (gain.low > 0) return "better";
  return gain.high < 0 ? "worse" : "unclear";
}

export function gainAxis() {
  const label = (tick) => (tick ? `${tick < 0 ? "−" : "+"}${Math.abs(tick)}%` : "0");
  return h(
    ".forest.axis",
    TICKS.map((tick) => h("span", at(tick), label(tick))),
  );
}

export function gainPlot(trial) {
  const gain = gainOf(trial);
  return h(
    ".forest",
    TICKS.map((tick) => h(tick ? "i.tick" : "i.tick.zero", at(tick))),
    gain && interval(gain),
    gain && h(`i.mean.${tone(gain)}`, at(percent(gain.mean))),
  );
}

function interval(gain) {
  const [low, high] = [position(percent(gain.low)), position(percent(gain.high))];
  return h(`i.interval.${tone(gain)}`, { style: `left: ${low}%; width: ${high - low}%` });
}

function at(value) {
  return { style: `left: ${position(value)}%` };
}

/** Linear near zero and logarithmic beyond, so that a gain of 1% shows beside a loss of 80%. */
function position(value) {
  const clamped = Math.max(-100, Math.min(100, value));
  return 50 + (48 * Math.asinh(clamped / LINEAR_PERCENT)) / Math.asinh(100 / LINEAR_PERCENT);
}
