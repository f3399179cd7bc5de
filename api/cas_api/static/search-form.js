// The form that starts a search: a file, a look at its text, and the plan.

import { get, post, send } from "./api.js";
import { ask, attempt, blame, field, valuesOf } from "./dialog.js";
import { checkbox, fill, h, prose } from "./dom.js";
import { baseName, bytes, count, size } from "./format.js";
import { studyLink } from "./links.js";

const USUAL = { base: "auto", data: "ptb", budget: "5min" };

/** `earlier` is a request to start from, and `error` what was wrong with it. */
export async function askForSearch({ strategies, corpora, spaces }, earlier = USUAL, error) {
  const { files, upload_limit_bytes: limit } = await get("files");
  const given = { ...USUAL, ...earlier };
  const input = (name, more) =>
    h("input", { name, value: given[name], spellcheck: "false", ...more });
  const option = (name) => (value) => h("option", { selected: value === given[name] }, value);
  const automatic = { placeholder: "Automatic" };
  const unlimited = { placeholder: "No limit" };
  const data = input("data", { required: true, list: "files", onchange: lookAgain });
  const column = h("select", { name: "field", onchange: look });
  const picker = h("input", { type: "file", onchange: () => attempt(picker, upload) });
  const [preview, plan] = [h(".preview"), h(".plan", { "aria-live": "polite" })];
  const choice = field("Field", column, "The column or key with the text");
  const space = h("select", { name: "space" }, h("option", { value: "" }, "The strategy's own"));
  space.append(...spaces.map(option("space")));
  const fields = h(
    ".stack",
    { oninput: () => fill(plan) },
    h(
      ".fields",
      field("Data", data, "A named corpus, or one of the server's files"),
      limit > 0 && field("Or upload a file", picker, `Text, a table or JSON, up to ${size(limit)}`),
      choice,
    ),
    preview,
    checkbox(
      "The text is public",
      { name: "public_text", checked: given.public_text },
      "It holds no secrets, so the blend may keep its rare phrases",
    ),
    h(
      ".fields",
      field("Base", input("base", { required: true }), "auto, an alias, a Hub id or a study"),
      field("Budget", input("budget", { required: true }), "As 10min, 2h or 3gpu-hours"),
      field("Name", input("study", { ...automatic, maxlength: 100 })),
      field("Strategy", h("select", { name: "strategy" }, strategies.map(option("strategy")))),
    ),
    h(
      "details",
      h("summary", "More"),
      h(
        ".fields",
        field("Latency limit", input("max_latency", unlimited), "As 20ms, for 32 tokens"),
        field("Size limit", input("max_size", unlimited), "As 100MB, for the export"),
        field("Seeds", input("seeds", { pattern: "[0-9, ]*" }), "As 0,1,2: a study for each"),
        field("Space", space),
        field("Encoding", input("encoding", { ...automatic, onchange: look }), "As cp1252"),
      ),
    ),
    h("datalist", { id: "files" }, [...corpora, ...files].map(option())),
    plan,
  );
  let looks = 0;

  /** Whatever the earlier request had that the form does not show is kept. */
  function request({ seeds, ...values }) {
    const hidden = Object.entries(given).filter(([key]) => !data.form.elements[key]);
    const body = { ...Object.fromEntries(hidden), ...values, public_text: "public_text" in values };
    if (values.data === String(given.data)) body.data = given.data;
    return seeds ? { ...body, seed: 0, seeds: seeds.match(/\d+/g)?.map(Number) } : body;
  }
  async function upload() {
    const [file] = picker.files;
    if (file?.size > limit) {
      const message = `That file has ${size(file.size)}, and an upload can have ${size(limit)}.`;
      throw Object.assign(new Error(message), { key: "data" });
    }
    if (!file) return;
    const sent = await send(`uploads?name=${encodeURIComponent(file.name)}`, {
      method: "POST",
      body: file,
    });
    data.value = (await sent.json()).data;
    await lookAgain();
  }
  function lookAgain() {
    offer([]);
    return look();
  }
  function offer(names, chosen) {
    const options = names.map((name) => h("option", { selected: name === chosen }, name));
    fill(column, h("option", { value: "" }, "Automatic"), options);
    choice.hidden = !names.length;
  }
  async function look() {
    const [turn, body] = [++looks, request(valuesOf(data.form))];
    const { field, encoding, header, read_as } = body;
    const asked = { data: [body.data].flat()[0], field, encoding, header, read_as };
    const found = await post("preview", asked).catch((refusal) => ({ refusal }));
    if (turn !== looks || !data.isConnected) return;
    blame(data.form, body.data && found.refusal);
    if (found.refusal) return fill(preview);
    offer([...new Set([...found.fields, field].filter(Boolean))], field);
    const hint =
      found.fields.length && !found.texts.length ? ["Choose the field with the text."] : [];
    const notes = [...hint, ...found.notes].map((note) => h("p.note", prose(note)));
    fill(
      preview,
      found.texts.map((text) => h("p.text", text)),
      notes,
    );
  }
  async function showPlan(values) {
    fill(plan, h("p.notice", "Reading the text, fetching the base and measuring its speed…"));
    const made = await post("plan", request(values)).finally(() => fill(plan));
    fill(plan, describe(made)).scrollIntoView({ block: "nearest" });
  }
  async function start(values) {
    location.hash = studyLink((await post("studies?wait=0", request(values))).study);
  }

  const onclick = ({ target }) => data.form.reportValidity() && attempt(target, showPlan);
  offer([given.field].filter(Boolean), given.field);
  const closed = ask(
    "New search",
    "Start",
    fields,
    start,
    h("button", { type: "button", onclick }, "Show the plan"),
  );
  await look();
  if (error && data.isConnected) blame(data.form, { message: error });
  return closed;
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
