// An architecture as a strip of layers, from input to output.

import { h } from "./dom.js";

const LAYERS = {
  embeddings: { style: "trained.embeddings", letter: "E", name: "embeddings" },
  "frozen embeddings": { style: "frozen.embeddings", letter: "E", name: "frozen embeddings" },
  trained: { style: "trained", name: "trained block" },
  frozen: { style: "frozen", name: "frozen block" },
  lstm: { style: "lstm", letter: "L", name: "LSTM" },
  gru: { style: "gru", letter: "G", name: "GRU" },
};
const DENSE_FROM_LAYERS = 17;

export function strip({ layers, architecture }) {
  const { readout, head, adapter, feed_forward: share, precision } = architecture;
  const rnns = [...architecture.rnns];
  let blocks = 0;
  const cells = layers.map((layer) => {
    if (layer === "lstm" || layer === "gru") return cell(layer, describeRnn(rnns.shift()));
    return LAYERS[layer].letter
      ? cell(layer, LAYERS[layer].name)
      : block(layer, architecture, blocks++);
  });
  const density = layers.length >= DENSE_FROM_LAYERS ? "dense" : "";
  const label = cells.map((each) => each.title).join("; ");
  const more = [
    head !== "pretrained" && head,
    adapter && `LoRA ${adapter}`,
    share < 1 && `${Math.round(100 * share)}% of units`,
    precision !== "float32" && precision,
  ];
  return h(
    "span.architecture",
    h(`span.strip.${density}`, { role: "img", "aria-label": label }, cells),
    h("span.readout", [readout, ...more.filter(Boolean)].join(" · ")),
  );
}

/** Its heads rise from the middle and its units fall, each against the most in any block. */
function block(layer, { keep_blocks: kept, widths }, at) {
  const title = `${LAYERS[layer].name} ${at}${kept.length ? `, the base's ${kept[at]}` : ""}`;
  if (!widths.length) return cell(layer, title);
  const [heads, units] = widths[at];
  const share = (count, part) =>
    count && Math.max(0.1, count / Math.max(...widths.map((each) => each[part])));
  const style = `--heads: ${share(heads, 0)}; --units: ${share(units, 1)}`;
  return h(`i.${layer}.narrowed`, { title: `${title}: ${heads} heads, ${units} units`, style });
}

export function describeRnn(rnn) {
  const layers = rnn.layers > 1 ? ` × ${rnn.layers}` : "";
  const place = rnn.position ? `after block ${rnn.position - 1}` : "before the blocks";
  return `${rnn.kind.toUpperCase()} ${rnn.width}${layers} ${place}`;
}

export function stripLegend(models) {
  const shown = ["embeddings", "trained", "frozen", "lstm", "gru"];
  const entry = (drawn, name) => h("span", h("span.strip", drawn), name);
  const narrowed = h("i.narrowed", { style: "--heads: 0.5; --units: 0.7" });
  return h(
    ".legend",
    shown.map((key) => entry(cell(key), LAYERS[key].name)),
    models.some((each) => each.architecture.widths.length) &&
      entry(narrowed, "a block's attention heads above, and feed-forward units below"),
  );
}

function cell(layer, title) {
  return h(`i.${LAYERS[layer].style}`, { title }, LAYERS[layer].letter);
}
