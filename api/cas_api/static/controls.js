// Stopping, resuming and removing studies, and taking a model away.

import { post, send, studyPath } from "./api.js";
import { ask, field } from "./dialog.js";
import { card, checkbox, failure, fill, h, region, save } from "./dom.js";

const FORMATS = {
  cas: ["CAS", "The whole model, for cas score and cas.load"],
  transformers: ["transformers", "For a decoder with no RNN. The blend is left out"],
  onnx: ["ONNX", "For ONNX Runtime alone"],
};

/** `changed` is called once the server has acted. */
export function studyControls(changed, onEdit) {
  return region(".actions", (name, state, hasPlan) => {
    const button = (style, label, act) =>
      h(`button.${style}`, { onclick: () => act(name, state).then(changed) }, label);
    if (state === "running" || state === "starting") return button("", "Stop", askToStop);
    const onward = state === "finished" ? "Add budget" : "Resume";
    return [
      button("", "Remove", () => askToRemove([name], () => (location.hash = "#/"))),
      hasPlan
        ? button("primary", onward, askToResume)
        : button("primary", "Edit and try again", onEdit),
    ];
  });
}

function askToStop(name, state) {
  const note =
    state === "starting"
      ? "Nothing has been trained yet. The study stays in the list, to be tried again or removed."
      : "Finished trials and the best model are kept, and the search can be resumed.";
  return ask("Stop this search?", "Stop", h("p", note), () => post(`${studyPath(name)}/stop`));
}

/** It waits until the search runs, so that a refusal shows here. */
function askToResume(name, state) {
  const required = state === "finished";
  const hint = `As 10min or 2h.${required ? "" : " Leave it empty to use what is left."}`;
  const budget = field("More budget", { name: "add_budget", required }, hint);
  return ask("Resume this search", "Resume", budget, (values) =>
    post(`${studyPath(name)}/resume?wait=50`, values),
  );
}

export function askToRemove(names, removed) {
  const left = [...names];
  const note = "Trials and checkpoints are deleted for good. Exported models stay.";
  const listed = h(
    ".stack",
    h(
      "ul",
      names.map((name) => h("li", name)),
    ),
    h("p", note),
  );
  return ask(
    `Remove ${names.length > 1 ? "these studies" : "this study"}?`,
    "Remove",
    listed,
    async () => {
      for (; left.length; left.shift()) await send(studyPath(left[0]), { method: "DELETE" });
      removed?.();
    },
  );
}

/** A plain link could not carry the token. */
export function downloads(name) {
  const status = h("div", { "aria-live": "polite" });
  const hint = "It lowers perplexity, and holds phrases of the training text";
  const blend = checkbox("Include the blend", { checked: true }, hint);
  async function download(format, button) {
    button.disabled = true;
    fill(status, h("p.note", "Exporting, which can take a minute…"));
    try {
      const query = new URLSearchParams({ format });
      if (format === "transformers") query.set("precision", "float32"); // It holds no int8.
      if (!blend.querySelector("input").checked) query.set("blend", "none");
      const response = await send(`${studyPath(name)}/export?${query}`);
      save(await response.blob(), `${name.replace(/[^\p{L}\p{N}.-]+/gu, "_")}-${format}.zip`);
      fill(status);
    } catch (error) {
      fill(status, failure(error.message));
    }
    button.disabled = false;
  }
  const offers = Object.entries(FORMATS).map(([format, [label, note]]) =>
    h(
      "div",
      h("button", { onclick: ({ target }) => download(format, target) }, `Download for ${label}`),
      h("p.note", note),
    ),
  );
  const note = "Each has a model card with its own perplexity";
  return card("Download the model", note, h(".stack", blend, offers, status));
}
