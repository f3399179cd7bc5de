// A form in a modal dialog.

import { failure, fill, h } from "./dom.js";

/** `submit` gets the fields that are not empty. If it throws, the dialog stays and says why. */
export function ask(title, action, fields, submit, ...buttons) {
  const button = h("button.primary", { type: "submit" }, action);
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const actions = h(".actions", cancel, buttons, button);
  const form = h("form.stack", { onsubmit }, h("h2", title), fields, h(".problem.own"), actions);
  const dialog = document.body.appendChild(h("dialog", { "aria-label": title }, form));

  async function onsubmit(event) {
    event.preventDefault();
    if (await attempt(button, submit)) dialog.close();
  }
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.remove())));
}

/** Calls `act` with the values of the control's form, and tells whether that went well. */
export async function attempt(control, act) {
  const { form } = control;
  const values = valuesOf(form);
  control.disabled = true;
  blame(form);
  try {
    await act(values);
    return true;
  } catch (error) {
    blame(form, error);
    return false;
  } finally {
    control.disabled = false;
  }
}

export function valuesOf(form) {
  const values = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(values.filter(([, value]) => value));
}

/** Shows an error beside its field, with the server's flags called by the form's labels. */
export function blame(form, error) {
  for (const each of form.querySelectorAll(".problem")) fill(each);
  for (const each of form.elements) each.removeAttribute("aria-invalid");
  if (!error) return;
  const labelled = (key) => form.elements[key.replaceAll("-", "_")]?.closest?.(".field");
  let culprit = error.key && labelled(error.key);
  const message = error.message
    .replace(/`?(?:cas \w+ )?--([a-z-]+)`?/g, (whole, flag) => {
      culprit ||= labelled(flag);
      return labelled(flag) ? `“${labelled(flag).querySelector("span").textContent}”` : whole;
    })
    .replace(/, go on with `cas resume`, or remove it with `cas delete`/, ", or remove that study")
    .replace(/--data-root/g, "data root");
  culprit?.querySelector("[name]").setAttribute("aria-invalid", "true");
  culprit?.closest("details")?.setAttribute("open", "");
  const place = culprit ? culprit.querySelector(".problem") : form.querySelector(".problem.own");
  fill(place, failure(message)).scrollIntoView({ block: "nearest" });
}

export function field(label, attributes, hint) {
  const input =
    attributes instanceof Node ? attributes : h("input", { spellcheck: "false", ...attributes });
  const note = hint && h("span.note", hint);
  return h(".field", h("label", h("span", label), input), note, h(".problem"));
}
