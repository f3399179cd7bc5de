// A form in a modal dialog.

import { failure, fill, h } from "./dom.js";

/** `submit` gets the fields that are not empty. If it throws, the dialog stays and says why. */
export function ask(title, action, fields, submit) {
  const problem = h("div");
  const button = h("button.primary", { type: "submit" }, action);
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = h(
    "form.stack",
    { onsubmit },
    h("h2", title),
    fields,
    problem,
    h(".actions", cancel, button),
  );
  const dialog = document.body.appendChild(h("dialog", { "aria-label": title }, form));

  async function onsubmit(event) {
    event.preventDefault();
    const values = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
    button.disabled = true;
    try {
      await submit(Object.fromEntries(values.filter(([, value]) => value)));
      dialog.close();
    } catch (error) {
      fill(problem, failure(error.message));
    }
    button.disabled = false;
  }
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.remove())));
}

export function field(label, attributes, hint) {
  const input =
    attributes instanceof Node ? attributes : h("input", { spellcheck: "false", ...attributes });
  return h("label.field", h("span", label), input, hint && h("span.note", hint));
}
