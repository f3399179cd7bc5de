// Numbers and names as people read them.

export const STARTING = "Reading the text, fetching the base and measuring its speed…";
const NONE = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export function perplexity(value) {
  if (!Number.isFinite(value)) return NONE;
  if (value >= 1e6) return value.toExponential(1);
  const digits = value < 1000 ? 2 : 0;
  return value.toLocaleString("en", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
  });
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  const [size, unit] = timeUnit(seconds);
  const value = seconds / size;
  return `${Number(value.toFixed(unit === "s" && value >= 9.5 ? 0 : 1))} ${unit}`;
}

export function timeUnit(seconds) {
  if (seconds < 120) return [1, "s"];
  return seconds < 7200 ? [60, "min"] : [3600, "h"];
}

export function count(value) {
  return value ? compact.format(value) : NONE;
}

export function bytes(value) {
  if (!value) return NONE;
  return value >= 1e9 ? `${(value / 1e9).toFixed(1)} GB` : `${Math.ceil(value / 1e6)} MB`;
}

/** A gain in nats per word, as the percentage by which it lowers perplexity. */
export function percent(nats) {
  return -100 * Math.expm1(-nats);
}

/** A base's folder goes by its last part. */
export function baseName(base) {
  return base.startsWith("/") ? base.split("/").at(-1) : base;
}

export function isActive({ state }) {
  return state === "running" || state === "starting";
}

export function subject(study) {
  return `${study.bases.map(baseName).join(", ")} on ${study.data}`;
}

export function measure(study) {
  return `${study.unit ?? "word"} perplexity`;
}

/** The name of the measure that a study selects by, and a value of it. */
export function selection(select, value) {
  if (select === "wer")
    return ["word error rate", value === null ? NONE : `${(100 * value).toFixed(2)}%`];
  return [select, value === null ? NONE : `${Number(value.toPrecision(4))}`];
}

/** A running trial has no score of its own until it saves weights, so its curve stands in. */
export function latestPerplexity(trial) {
  if (trial.state === "failed") return null;
  return trial.word_perplexity ?? trial.curve.at(-1)?.word_perplexity ?? null;
}

export function latency(seconds) {
  return `${Number((1000 * seconds).toPrecision(3))} ms`;
}

/** As exactly as a limit needs, where `bytes` rounds up. */
export function size(count) {
  const [bytes, unit] = count < 1e6 ? [1e3, "kB"] : [1e6, "MB"];
  return `${Number((count / bytes).toPrecision(3))} ${unit}`;
}

export function date(seconds) {
  return new Date(1000 * seconds).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
  });
}

/** A trial that the budget left no time for is stored as pruned. */
export function stateOf(trial) {
  return trial.has_run ? trial.state : "not run";
}

/** A gain in per cent. As in the terminal, a positive one is a fall in perplexity. */
export function change(value) {
  if (value <= -1e4) return "under −9,999%";
  return `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(1)}%`;
}
