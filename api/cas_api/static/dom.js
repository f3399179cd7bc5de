// Building elements. Strings only ever become text nodes, so users' text cannot become markup.

/** `h("a.button", {href, onclick}, "Text")`. Children and attributes that are absent are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}

/** A part of the page that is drawn again only when its data changes, which keeps selections. */
export function region(selector, render) {
  const element = h(selector);
  let shown;
  function update(...data) {
    const key = JSON.stringify(data);
    if (key === shown) return;
    shown = key;
    const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
    fill(element, render(...data));
    if (focused) element.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
  }
  return { element, update };
}

export function card(title, note, ...content) {
  return h("section.card", h("header", h("h2", title), note && h("p.note", note)), content);
}

export function pill(state) {
  return h(`span.pill.${state.replace(" ", "-")}`, state);
}

export function tile(label, value, ...notes) {
  return h(
    ".tile",
    h(".label", label),
    h(".value", value),
    notes.map((n) => n && h(".note", n)),
  );
}

export function failure(message) {
  return message ? h("p.failure", { role: "alert" }, prose(message)) : null;
}

/** The server's sentences, with what they put between backticks as code, and uploads by name. */
export function prose(text) {
  const parts = text.replace(/upload:[0-9a-f]{16}\//g, "").split(/`([^`]+)`/);
  return parts.map((part, index) => (index % 2 ? h("code", part) : part));
}

export function embeddedData() {
  return JSON.parse(document.getElementById("data").textContent);
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** `options` are `[value, label]`, or values that are their own labels. */
export function choice(label, options) {
  const option = (each) =>
    Array.isArray(each) ? h("option", { value: each[0] }, each[1]) : h("option", each);
  return h("select", { "aria-label": label }, options.map(option));
}

/** `titles` are `[title, style]`. A phone shows each title in its cells. */
export function table(titles, rows) {
  const head = titles.map(([title, style = ""]) => h(`th.${style}`, title));
  const cell = (content, at) =>
    h(`td.${titles[at][1] ?? ""}`, { "data-title": titles[at][0] }, content);
  const body = rows.map((row) => h("tr", row.map(cell)));
  return h(".scroll", h("table.plain", h("thead", h("tr", head)), h("tbody", body)));
}
