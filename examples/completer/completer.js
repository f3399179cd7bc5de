// Completion from an ONNX export's step.onnx and tokenizer.json, for text with spaces between words.
// docs/autocomplete.md describes the offers, and docs/shipping.md the graph.

import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";
import { InferenceSession, Tensor } from "onnxruntime-node";

const IN_A_WORD = /^[\p{L}\p{M}\p{N}'’\ufffd]/u;
const BEING_TYPED = /( ?)([\p{L}\p{M}\p{N}][\p{L}\p{M}\p{N}'’]*)?$/u;
const SPECIAL = /^ ?(<.+>|\[.+\])$/;
const SURE = 0.5;
const MAX_PIECES = 32;
const KEPT_PROMPTS = 4;

const startsWith = (ids, start) => start.every((id, index) => ids[index] === id);
const byProbability = (one, other) => other.probability - one.probability;

export class Completer {
  #session;
  #tokenizer;
  #anchor;
  #fold;
  #losesSpacing;
  #pieces;
  #fresh;
  #recent = [];

  static async open(folder) {
    const layout = JSON.parse(await readFile(join(folder, "tokenizer.json"), "utf8"));
    const session = await InferenceSession.create(join(folder, "step.onnx"));
    return new Completer(session, new Tokenizer(layout, {}));
  }

  constructor(session, tokenizer) {
    [this.#session, this.#tokenizer] = [session, tokenizer];
    this.#anchor = this.#encode("a").at(-1);
    const isUncased = this.#encode("A").at(-1) === this.#anchor;
    this.#fold = (text) => (isUncased ? text.toLowerCase() : text);
    this.#losesSpacing = `${this.#encode("a,a")}` === `${this.#encode("a , a")}`;
    this.#pieces = Array.from({ length: session.outputMetadata[0].shape[1] }, (_, id) => {
      const text = tokenizer.id_to_token(id) ? this.#decode([id]).replace(SPECIAL, "") : "";
      return { id, text, continues: IN_A_WORD.test(text), bare: text.replace(/^ /, "") };
    });
    // At a fresh start, every tensor of the state has a time of 0.
    const empty = ({ name, type, shape }) => [name, new Tensor(type, [], [1, 0, ...shape.slice(2)])];
    this.#fresh = { ids: [], state: Object.fromEntries(session.inputMetadata.slice(1).map(empty)) };
  }

  /** Offers that start with the whole of the word being typed, or else with the next word. */
  async complete(text, { count = 5, maxWords = 1, minProbability = 0.01 } = {}) {
    const { 1: space, 2: typed = "", index } = BEING_TYPED.exec(text);
    // A space belongs to the token after it, so the text is spelt as if a word followed.
    const start = await this.#read(this.#encode(`${text.slice(0, index)}${space}a`).slice(0, -1));
    const offers = [];
    for (const word of await this.#words(start, text, typed, space, count, minProbability)) {
      offers.push(maxWords > 1 ? await this.#phrase(word, maxWords, minProbability) : word);
    }
    return offers.sort(byProbability).map(({ text, probability, needsSpace }) => ({
      text,
      probability,
      needsSpace,
    }));
  }

  /** The place after `ids`, read from the longest recent prompt that they begin with. */
  async #read(ids) {
    const starts = [this.#fresh, ...this.#recent.filter((each) => startsWith(ids, each.ids))];
    const known = starts.reduce((best, each) => (each.ids.length > best.ids.length ? each : best));
    if (known.ids.length === ids.length) return known;
    const place = await this.#step(known, ids.slice(known.ids.length));
    this.#recent = [place, ...this.#recent].slice(0, KEPT_PROMPTS);
    return place;
  }

  /** One run of the graph. The `place` that it goes on from stays valid. */
  async #step(place, ids) {
    const input_ids = new Tensor("int64", ids, [1, ids.length]);
    const outputs = await this.#session.run({ input_ids, ...place.state });
    const state = Object.keys(place.state).map((name) => [name, outputs[`next_${name}`]]);
    const next = outputs.log_probs.data.map(Math.exp);
    const ending = this.#pieces.reduce((sum, each) => sum + (each.continues ? 0 : next[each.id]), 0);
    return { ids: [...place.ids, ...ids], state: Object.fromEntries(state), next, ending };
  }

  /** Best-first search over tokens. `given` adds up the ways of going on as typed. */
  async #words(start, text, typed, space, count, least) {
    const wanted = this.#fold(typed);
    const open = [];
    let found = [];
    let given = wanted ? 0 : 1;
    const extend = (place, ids, probability) => {
      const spelt = this.#fold(this.#decode(ids).trim());
      const rest = wanted.slice(spelt.length);
      const isInside = ids.length && !this.#isJoined(spelt);
      for (const { id, text, continues, bare } of this.#pieces) {
        const opens = IN_A_WORD.test(bare) && text.startsWith(space);
        const fits = isInside ? continues : opens;
        const covers = fits && this.#fold(bare).startsWith(rest);
        const own = probability * place.next[id];
        if (covers && rest) given += own;
        if (covers || (fits && rest.startsWith(this.#fold(bare)))) {
          if (own > least * given) open.push({ from: place, ids: [...ids, id], probability: own });
        }
      }
      open.sort(byProbability);
    };
    extend(start, [], 1);
    while (open[0]?.probability > Math.max(least * given, found[count - 1]?.probability ?? 0)) {
      const { from, ids, probability } = open.shift();
      const place = await this.#step(from, ids.slice(-1));
      const spelt = this.#decode(ids);
      const rest = spelt.trim().slice(wanted.length);
      const needsSpace = /\S$/.test(text) && !typed && spelt.startsWith(" ");
      const usual = this.#encode(text.slice(-100) + (needsSpace ? " " : "") + rest);
      const isWord = this.#fold(spelt.trim()).startsWith(wanted) && /[\p{L}\p{N}]/u.test(spelt);
      if (isWord && !this.#isJoined(spelt) && startsWith(usual.slice(-ids.length), ids)) {
        const word = { text: typed + rest, probability: probability * place.ending };
        found = [...found, { ...word, needsSpace, place }].sort(byProbability).slice(0, count);
      }
      if (ids.length < MAX_PIECES) extend(place, ids, probability);
    }
    found.forEach((word) => (word.probability /= given));
    return found.filter((word) => word.probability >= least);
  }

  /** The word, and as much more as is likelier than not and does not repeat itself. */
  async #phrase(word, maxWords, minProbability) {
    const least = Math.max(SURE * word.probability, minProbability);
    let { place } = word;
    let [ids, probability, longest] = [[], word.probability / place.ending, word];
    while (ids.length < MAX_PIECES) {
      const allowed = ({ text, continues }) => text && (ids.length || !continues);
      const next = this.#pieces.find((p) => allowed(p) && probability * place.next[p.id] >= least);
      if (!next) break;
      [ids, probability] = [[...ids, next.id], probability * place.next[next.id]];
      const added = this.#decode(ids);
      if ((added.match(/\s\S/g) ?? []).length >= maxWords) break;
      place = await this.#step(place, [next.id]);
      const whole = probability * (IN_A_WORD.test(added.at(-1)) ? place.ending : 1);
      if (whole < least || / $|\ufffd/.test(added) || this.#isJoined(added)) continue;
      if (repeats(word.text + added)) break;
      longest = { ...word, text: word.text + added, probability: whole };
    }
    return longest;
  }

  #encode(text) {
    return this.#tokenizer.encode(text).ids;
  }

  /** After another token, since a decoder drops the space before a text's first word. */
  #decode(ids) {
    const decode = (ids) => this.#tokenizer.decode(ids, { clean_up_tokenization_spaces: false });
    const text = decode([this.#anchor, ...ids]).slice(decode([this.#anchor]).length);
    return this.#losesSpacing ? text.replace(/ ?(['’]) ?/g, "$1") : text;
  }

  /** BERT cannot tell `don't` from `don ' t`, so the word after an apostrophe is joined to it. */
  #isJoined(text) {
    return this.#losesSpacing && /['’]$/.test(text);
  }
}

function repeats(phrase) {
  const units = phrase.toLowerCase().match(/[\p{L}\p{N}_]+|[^ ]/gu);
  const pairs = units.slice(1).map((unit, index) => `${units[index]} ${unit}`);
  return new Set(pairs).size < pairs.length || pairs.some((pair) => /^(\p{L}+) \1$/u.test(pair));
}
