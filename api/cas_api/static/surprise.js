// A box that colours each typed word by how much it surprises a model.

import { post } from "./api.js";
import { card, failure, fill, h } from "./dom.js";
import { perplexity } from "./format.js";
import { remembered } from "./links.js";

const PAUSE_MS = 200;
const MOST_CHARACTERS = 2000;
const FULL_COLOUR_BITS = 18;

/**
 * Its `update` takes a study's name, undefined for the server's own model, or null for none, and
 * whatever changes when the model does.
 */
export function surpriseBox(title) {
  const attributes = { rows: 2, placeholder: "Type a sentence", "aria-label": "Text to score" };
  const input = remembered("text", h("textarea", { ...attributes, oninput: soon }));
  const output = h(".scored", { "aria-live": "polite" });
  const note = "The stronger a word's colour, the less the model expected it.";
  const element = card(title, note, input, output);
  let study, model, timer, busy;

  function soon() {
    clearTimeout(timer);
    timer = setTimeout(refresh, PAUSE_MS);
  }
  async function refresh() {
    if (busy) return soon();
    busy = true;
    output.classList.add("busy");
    if (!output.firstChild) fill(output, h("p.note", "Loading the model…"));
    fill(
      output,
      await results(study, input.value, append).catch((error) => failure(error.message)),
    );
    output.classList.remove("busy");
    busy = false;
  }
  function append(word) {
    input.value = `${input.value.replace(/ *$/, "")} ${word}`;
    input.focus();
    input.dispatchEvent(new Event("input"));
  }
  function update(name, version) {
    const now = JSON.stringify([name, version]);
    if (now !== model && name !== null && input.value) soon();
    [study, model] = [name, now];
    element.hidden = name === null;
  }
  return { element, update };
}

async function results(study, text, append) {
  const read = [...text].slice(0, MOST_CHARACTERS).join("");
  const tooLong =
    read !== text && h("p.notice.warning", "Only the first 2,000 characters are scored.");
  const texts = read.split("\n").filter((line) => line.trim());
  if (!texts.length) return null;
  const scores = await post("score", { study, texts, per_word: true });
  const next = await post("predict", { study, text: texts.at(-1) });
  const suggestions = next.map(({ word, probability }) =>
    h(
      "button",
      { onclick: () => append(word) },
      word,
      h("span.note", `${(100 * probability).toFixed(1)}%`),
    ),
  );
  return [tooLong, scores.map(sentence), h(".next", h("span.note", "Likely next"), suggestions)];
}

function sentence({ per_word: words, logprob, words: length }) {
  const score = h("span.note", `perplexity ${perplexity(Math.exp(-logprob / length))}`);
  return h(
    "p.words",
    words.map((each, index) => word(each, index === words.length - 1)),
    score,
  );
}

function word({ word: text, logprob }, isEnd) {
  const bits = logprob === null ? Infinity : -logprob / Math.LN2;
  const style = `--surprise: ${Math.min(1, bits / FULL_COLOUR_BITS).toFixed(3)}`;
  const label = h("span", isEnd ? "end" : text);
  return h(
    isEnd ? "span.word.end" : "span.word",
    { style },
    label,
    h("small", `${bits.toFixed(1)} bits`),
  );
}
