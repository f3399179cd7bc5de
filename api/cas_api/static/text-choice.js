// Choosing what to train on: by name, or among the uploads.

import { send } from "./api.js";
import { attempt, field, refusal } from "./dialog.js";
import { fill, h } from "./dom.js";
import { date, size } from "./format.js";
import { inputs } from "./options.js";

/** `files` is the server's list, and `changed` is called once another text is chosen. */
export function textChoice(files, corpora, chosen, changed) {
  const { uploaded_at: times, upload_limit_bytes: limit } = files;
  const named = (values) => values.filter((value) => !Object.hasOwn(times, value));
  const typed = h(
    "div",
    { oninput: () => dropChoice(uploads), onchange: changed },
    inputs("data", named(chosen), [...corpora, ...named(files.files)]),
  );
  const uploads = h(
    ".uploads",
    { oninput: () => dropChoice(typed), onchange: changed },
    [...new Set([...chosen, ...Object.keys(times)])].map((each) => times[each] && row(each)),
  );
  const picker = h("input", { type: "file", multiple: true, onchange: pick });
  const progress = h(".note", { role: "status" });
  let transfer, uploading;

  /** So that the form never holds both an earlier choice and what was meant to replace it. */
  function dropChoice(...parts) {
    transfer?.abort();
    uploading = undefined;
    for (const input of parts.flatMap((part) => [...part.querySelectorAll("input")])) {
      if (input.type === "checkbox") input.checked = false;
      else input.value = "";
    }
  }
  function pick() {
    const picked = [...picker.files];
    picker.value = ""; // Or the same file could not be chosen again.
    if (!picked.length) return;
    dropChoice(typed, uploads);
    changed();
    transfer = new AbortController();
    attempt(picker, () => (uploading = upload(picked, transfer.signal)));
  }
  async function upload(picked, signal) {
    for (const body of picked) {
      const tell = (bytes) => fill(progress, `${body.name}: ${size(bytes)} of ${size(body.size)}`);
      if (body.size > limit) {
        const excess = `${body.name} has ${size(body.size)}, and an upload can have ${size(limit)}.`;
        throw refusal(excess, "data");
      }
      tell(0);
      const request = { method: "POST", body, signal, onprogress: ({ loaded }) => tell(loaded) };
      const sending = send(`uploads?name=${encodeURIComponent(body.name)}`, request);
      const { data } = await (await sending.finally(() => fill(progress))).json();
      uploads.prepend(row(data, Date.now() / 1000, true));
      uploads.scrollTop = 0;
    }
    changed();
  }
  function row(value, time = times[value], checked = chosen.includes(value)) {
    const [name, box] = [value.split("/").at(-1), { type: "checkbox", name: "data", value }];
    async function remove() {
      await send(`uploads?data=${encodeURIComponent(value)}`, { method: "DELETE" });
      element.remove();
      if (element.querySelector(":checked")) changed();
    }
    const button = { type: "button", onclick: ({ target }) => attempt(target, remove) };
    const element = h(
      "div",
      h("label", h("input", { ...box, checked }), ` ${name} `, h("span.note", date(time))),
      h("button", { ...button, "aria-label": `Remove ${name}` }, "Remove"),
    );
    return element;
  }

  const hint = `Text, a table or JSON, up to ${size(limit)}`;
  const choices = h(
    ".fields",
    field("Data", typed, "A named corpus, or one of the server's files, folders or globs"),
    limit > 0 && field("Or upload a file", picker, hint),
  );
  const isUploading = () => progress.hasChildNodes();
  function ready() {
    progress.scrollIntoView({ block: "nearest" });
    return uploading;
  }
  return { elements: [choices, progress, uploads], ready, isUploading, close: dropChoice };
}
