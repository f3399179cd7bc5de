// The form that starts a search: a file, a look at its text, and the plan.

import { get, post, send, studyPath } from "./api.js";
import { ask, attempt, blame, field, refusal, reworded } from "./dialog.js";
import { fill, h, prose } from "./dom.js";
import { STARTING, baseName, bytes, count } from "./format.js";
import { studyLink } from "./links.js";
import { optionField, requestOf } from "./options.js";
import { textChoice } from "./text-choice.js";

const MAIN = ["base", "budget", "teacher", "study"];
const LIMITS = ["max_latency", "max_size", "target"];
const POLL_MS = 500;

/** `earlier` is a request to start from, and `error` what was wrong with it. */
export async function askForSearch({ options, reading }, earlier = { budget: "5min" }, error) {
  const keys = Object.keys(options);
  const unplaced = new Set(keys.filter((key) => key !== "data" && key !== "field"));
  const text = textChoice(await get("files"), options.data.examples, earlier.data ?? [], lookAgain);
  const column = h("select", { name: "field" });
  const choice = field("Field", column, options.field.description);
  const [preview, plan] = [h(".preview"), h(".plan", { "aria-live": "polite" })];
  const fields = h(
    ".stack",
    { oninput: forget, onchange: ({ target }) => reading.includes(target.name) && look() },
    text.elements,
    [choice, preview, folded("How to read the file", [...reading, "unit"])],
    [group(["public_text"]), group(MAIN), folded("Limits", LIMITS), folded("More", keys)],
  );
  let looks = 0;
  let planning;

  function group(wanted) {
    const own = wanted.filter((key) => unplaced.delete(key));
    const made = own.map((key) => optionField(options, key, earlier[key]));
    return h(".fields", made);
  }
  function folded(title, wanted) {
    const open = wanted.some((key) => unplaced.has(key) && key in earlier);
    return h("details", { open }, h("summary", title), group(wanted));
  }
  function forget() {
    blame(column.form);
    if (!planning) fill(plan);
  }
  function request() {
    const body = requestOf(column.form, options);
    if (!body.data) throw refusal("Choose a text to train on, or upload one.", "data");
    return body;
  }
  function lookAgain() {
    forget();
    offer([]);
    look();
  }
  function offer(names, chosen) {
    const option = (value) => h("option", { value, selected: value === chosen }, value);
    fill(column, h("option", { value: "" }, "Automatic"), names.map(option));
    choice.hidden = !names.length;
  }
  async function look() {
    const [turn, { data, ...body }] = [++looks, requestOf(column.form, options)];
    if (!data) return fill(preview);
    const asked = { data: data[0], ...Object.fromEntries(reading.map((key) => [key, body[key]])) };
    const found = await post("preview", asked).catch((refused) => ({ refused }));
    if (turn !== looks) return;
    fill(preview);
    if (found.refused) return blame(column.form, found.refused);
    offer([...new Set([...found.fields, body.field].filter(Boolean))], body.field);
    const hint =
      found.fields.length && !found.texts.length ? ["Choose the field with the text."] : [];
    const notes = [...hint, ...found.notes].map((each) => h("p.note", prose(reworded(each, keys))));
    preview.append(...found.texts.map((each) => h("p.text", each)), ...notes);
  }
  function tell(content) {
    fill(plan, content).scrollIntoView({ block: "nearest" });
  }
  /** If the form has changed by the time that the plan comes, it is made again. */
  async function showPlan() {
    tell(h("p.notice", STARTING));
    while (column.isConnected && !fields.inert) {
      await text.ready();
      const body = request();
      const made = await post("plan", body).catch((refused) => ({ refused }));
      if (text.isUploading() || JSON.stringify(body) !== JSON.stringify(request())) continue;
      if (made.refused) throw made.refused;
      return tell(describe(made));
    }
  }
  function onclick({ target }) {
    planning = attempt(target, showPlan).then((isMade) => {
      planning = undefined;
      if (!isMade) fill(plan);
    });
  }
  /** A study that is refused, or cancelled before it runs, is removed. */
  async function start() {
    await Promise.all([text.ready(), planning]);
    if (!column.isConnected) return;
    let study = await post("studies?wait=0", request());
    const path = studyPath(study.study);
    tell(h("p.notice", STARTING));
    while (study.state === "starting" && column.isConnected) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      study = await get(path).catch((fault) => (fault.status === 404 ? {} : study));
    }
    if (study.protocol && column.isConnected) return (location.hash = studyLink(study.study));
    fill(plan);
    await post(`${path}/stop`).then(() => send(path, { method: "DELETE" }));
    throw refusal(study.error ?? "It was stopped before it began.", study.refused_key);
  }
  function locked() {
    fields.inert = planner.disabled = true;
    return start().finally(() => (fields.inert = planner.disabled = false));
  }

  const planner = h("button", { type: "button", onclick }, "Show the plan");
  offer([earlier.field].filter(Boolean), earlier.field);
  const closed = ask("New search", "Start", [fields, plan], locked, planner);
  await look();
  if (error) blame(column.form, error);
  return closed.then(() => text.close());
}

function describe({ bases, words, notes, device, workers, memory_bytes, disk_bytes }) {
  const rows = [
    [
      "Text",
      Object.entries(words)
        .map(([split, each]) => `${count(each)} ${split}`)
        .join(", "),
    ],
    [
      "Machine",
      `${workers} × ${device}, ${bytes(memory_bytes)} of memory each, ${bytes(disk_bytes)} of disk`,
    ],
    ...bases.map((base) => {
      const tokens = `${count(base.tokens)} tokens (${base.epochs.toFixed(2)} epochs)`;
      return [baseName(base.architecture.base), `${tokens}. ${base.search}`];
    }),
  ];
  const terms = rows.map(([term, text]) => [h("dt", term), h("dd", prose(text))]);
  return [h("dl", terms), notes.map((note) => h("p.note", prose(note)))];
}
