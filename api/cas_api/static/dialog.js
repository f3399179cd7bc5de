// A form in a modal dialog.

import { failure, fill, h } from "./dom.js";

const FLAG = /`?(?:cas \w+ )?--(no-)?([a-z-]+)`?/g;
const LABELS = {
  study: "Name",
  max_latency: "Latency limit",
  max_size: "Size limit",
  public_text: "The text is public",
  train_on_valid: "Train on the validation text too",
  add_budget: "More budget",
};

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
    if (error.name !== "AbortError") blame(form, error);
    return false;
  } finally {
    control.disabled = false;
  }
}

function valuesOf(form) {
  const values = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(values.filter(([, value]) => value));
}

/** `key` names the field that is at fault. */
export function refusal(message, key) {
  return Object.assign(new Error(message), { key });
}

export function labelOf(key) {
  return LABELS[key] ?? key[0].toUpperCase() + key.slice(1).replaceAll("_", " ");
}

/** The server's sentence, with those of its flags that are among `keys` called by their labels. */
export function reworded(text, keys) {
  const label = (whole, no, flag) =>
    keys.includes(keyOf(flag)) ? `“${labelOf(keyOf(flag))}”${no ? " no" : ""}` : whole;
  return text
    .replace(FLAG, label)
    .replace(/, go on with `cas resume`, or remove it with `cas delete`/, ", or remove that study")
    .replace(/--data-root/g, "data root");
}

function keyOf(flag) {
  return flag.replaceAll("-", "_");
}

/** Shows an error beside its field, and unfolds every field that it names. */
export function blame(form, error) {
  for (const each of form.querySelectorAll(".problem")) fill(each);
  for (const each of form.elements) each.removeAttribute("aria-invalid");
  if (!error) return;
  const controls = [...form.querySelectorAll(".field [name]")];
  const keys = controls.map((each) => each.name);
  const flags = [...error.message.matchAll(FLAG)].map((match) => keyOf(match[2]));
  const named = [error.key, ...flags].flatMap((key) => controls[keys.indexOf(key)] ?? []);
  for (const each of named) each.closest("details")?.setAttribute("open", "");
  named[0]?.setAttribute("aria-invalid", "true");
  const place = named[0]?.closest(".field").lastChild ?? form.querySelector(".problem.own");
  fill(place, failure(reworded(error.message, keys))).scrollIntoView({ block: "nearest" });
}

export function field(label, control, hint) {
  const note = hint && h("span.note", hint);
  return h(".field", h("label", h("span", label), control), note, h(".problem"));
}
