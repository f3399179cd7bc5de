// A request's keys as a form's fields, and back, by their JSON schemas.

import { field, labelOf, reworded } from "./dialog.js";
import { choice, h, prose } from "./dom.js";

const kindOf = (schema) => ({ ...schema.anyOf?.[0], ...schema });
const isRepeatable = (schema) => Array.isArray(schema.default);

export function optionField(options, name, value) {
  const schema = kindOf(options[name]);
  const hint = prose(reworded(schema.description, Object.keys(options)));
  return field(labelOf(name), control(name, schema, value ?? schema.default), hint);
}

function control(name, schema, value) {
  if (schema.default === false) return h("input", { name, type: "checkbox", checked: value });
  const words = schema.type === "boolean" ? ["yes", "no"] : schema.enum;
  if (!words) return inputs(name, isRepeatable(schema) ? value : [value], schema.examples);
  const select = choice(null, schema.default ? words : [["", "Automatic"], ...words]);
  return Object.assign(select, { name, value: { true: "yes", false: "no" }[value] ?? value ?? "" });
}

/** One for each value, and at least one. */
export function inputs(name, values, examples = []) {
  const list = `${name}-examples`;
  const input = (value) => h("input", { name, value, list, spellcheck: "false" });
  const suggestions = examples.map((each) => h("option", { value: each }));
  return [(values.length ? values : [""]).map(input), h("datalist", { id: list }, suggestions)];
}

/** Exactly what the form shows. What is not a number is left for the server to refuse. */
export function requestOf(form, options) {
  const shown = new FormData(form);
  const number = (text) => (/^\d+$/.test(text) ? Number(text) : text);
  function valueOf(name) {
    const schema = kindOf(options[name]);
    const trimmed = (text) => (name === "field" ? text : text.trim());
    const texts = shown.getAll(name).map(trimmed).filter(Boolean);
    if (!texts.length) return undefined;
    if (isRepeatable(schema)) return texts;
    if (schema.type === "boolean") return texts[0] !== "no";
    if (schema.type === "array") return texts[0].match(/[^, ]+/g)?.map(number) ?? [];
    return schema.type === "integer" ? number(texts[0]) : texts[0];
  }
  return Object.fromEntries(Object.keys(options).map((name) => [name, valueOf(name)]));
}
