// Stopping, resuming and removing studies, and taking a model away.

import { get, post, send, studyPath } from "./api.js";
import { ask, field } from "./dialog.js";
import { failure, fill, h, region, save } from "./dom.js";
import { isActive } from "./format.js";

const FORMATS = {
  cas: ["CAS", "The whole model, for cas score and cas.load"],
  transformers: ["transformers", "A plain decoder. The blend is left out"],
  onnx: ["ONNX", "For ONNX Runtime alone"],
  arpa: ["speech decoders", "Word n-grams of the training text, in the ARPA format"],
};

/** `changed` is called once the server has acted. */
export function studyControls(changed, onEdit) {
  return region(".actions", (name, state, hasPlan, obstacle) => {
    const button = (style, label, act) =>
      h(`button.${style}`, { onclick: () => act(name, state, hasPlan).then(changed) }, label);
    if (isActive({ state })) return button("", "Stop", askToStop);
    const remove = button("", "Remove", () => askToRemove([name], () => (location.hash = "#/")));
    if (!hasPlan) return [remove, button("primary", "Edit and try again", onEdit)];
    if (obstacle) return [h("p.note", obstacle), remove];
    return [remove, button("primary", state === "finished" ? "Add budget" : "Resume", askToResume)];
  });
}

function askToStop(name, state, hasPlan) {
  const note = hasPlan
    ? "Finished trials and the best model are kept, and the search can be resumed."
    : "Nothing has been trained yet. The study stays in the list, to be tried again or removed.";
  return ask("Stop this search?", "Stop", h("p", note), () => post(`${studyPath(name)}/stop`));
}

/** It waits until the search runs, so that a refusal shows here. */
function askToResume(name, state) {
  const required = state === "finished";
  const hint = `As 10min or 2h.${required ? "" : " Leave it empty to use what is left."}`;
  const budget = field("More budget", h("input", { name: "add_budget", required }), hint);
  return ask("Resume this search", "Resume", budget, (values) =>
    post(`${studyPath(name)}/resume?wait=50`, values),
  );
}

/** All of them, or none. */
export function askToRemove(names, removed) {
  const note = h("p", "Trials and checkpoints are deleted for good. Exported models stay.");
  const items = names.map((name) => h("li", name));
  async function remove() {
    const found = (await get("studies")).filter(({ study }) => names.includes(study));
    const { study, state } = found.find(isActive) ?? {};
    if (study) throw new Error(`Nothing was removed: “${study}” is ${state}. Stop it first.`);
    for (const each of found) await send(studyPath(each.study), { method: "DELETE" });
    removed?.();
  }
  const title = `Remove ${names.length > 1 ? "these studies" : "this study"}?`;
  return ask(title, "Remove", [h("ul", items), note], remove);
}

/** Gives the offers for a trial, or with null the best. A link could not carry the token. */
export function downloads(name, hasOnnx) {
  return (trial, hasBlend, beyondTransformers) => {
    const status = h("div", { "aria-live": "polite" });
    const blend = h("input", { type: "checkbox", checked: true });
    const obstacles = {
      transformers: beyondTransformers && `it has no place for ${beyondTransformers}`,
      onnx: !hasOnnx && "the server lacks the onnx extra",
    };
    async function download(format, button) {
      button.disabled = true;
      fill(status, h("p.note", "Exporting, which can take a minute…"));
      try {
        const query = new URLSearchParams(trial === null ? { format } : { format, trial });
        if (format === "transformers") query.set("precision", "float32"); // It holds no int8.
        if (!blend.checked && format !== "arpa") query.set("blend", "none");
        const response = await send(`${studyPath(name)}/export?${query}`);
        const stem = name.replace(/[^\p{L}\p{N}.-]+/gu, "_");
        save(
          await response.blob(),
          `${[stem, trial, format].filter((part) => part !== null).join("-")}.zip`,
        );
        fill(status);
      } catch (error) {
        fill(status, failure(error.message));
      }
      button.disabled = false;
    }
    function offer([format, [label, note]]) {
      if (obstacles[format]) return h("p.note", `Not for ${label}: ${obstacles[format]}.`);
      const onclick = ({ target }) => download(format, target);
      return h("div", h("button", { onclick }, `Download for ${label}`), h("p.note", note));
    }
    const hint = "It lowers perplexity, and holds phrases of the training text";
    const choice = hasBlend && field("Include the blend", blend, hint);
    return [choice, Object.entries(FORMATS).map(offer), status];
  };
}
