// node complete.js FOLDER TEXT... [--count 5] [--max-words 1] [--min-probability 0.01]
// Prints each text's offers as a line of JSON.

import { parseArgs } from "node:util";
import { Completer } from "./completer.js";

const { positionals, values } = parseArgs({
  allowPositionals: true,
  options: {
    count: { type: "string", default: "5" },
    "max-words": { type: "string", default: "1" },
    "min-probability": { type: "string", default: "0.01" },
  },
});
const [folder, ...texts] = positionals;
if (!texts.length) throw new Error("Give the folder of an ONNX export, and then a text.");
const completer = await Completer.open(folder);
const options = {
  count: Number(values.count),
  maxWords: Number(values["max-words"]),
  minProbability: Number(values["min-probability"]),
};
for (const text of texts) console.log(JSON.stringify(await completer.complete(text, options)));
