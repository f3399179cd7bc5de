// The page's own addresses: #/, #/compare, #/studies/NAME and #/studies/NAME/trials/NUMBER.
// What follows a question mark is the view's state, so that Back and a reload keep it.

export function studyLink(name) {
  return `#/studies/${encodeURIComponent(name)}`;
}

export function trialLink(name, number) {
  return `${studyLink(name)}/trials/${number}`;
}

export function compareLink(names) {
  return `#/compare?${new URLSearchParams(names.map((name) => ["study", name]))}`;
}

function address() {
  const [path, query] = location.hash.split("?");
  return { path: path || "#/", query: new URLSearchParams(query) };
}

export function currentPlace() {
  const { path, query } = address();
  if (path === "#/compare") return { compared: query.getAll("study") };
  const [, name, number] = path.match(/^#\/studies\/([^/]+)(?:\/trials\/(\d+))?$/) ?? [];
  try {
    return { name: name && decodeURIComponent(name), number: number && Number(number) };
  } catch {
    return {};
  }
}

export function recall(key) {
  return address().query.get(key);
}

export function remember(key, value) {
  const { path, query } = address();
  if (value) query.set(key, value);
  else query.delete(key);
  try {
    history.replaceState(null, "", path + (query.size ? `?${query}` : ""));
  } catch {
    // A report in a sandbox has no address of its own.
  }
}

/** The control, with its value kept in the address. */
export function remembered(key, control) {
  const usual = control.value;
  control.value = recall(key) ?? usual;
  if (control.selectedIndex < 0) control.value = usual;
  control.addEventListener("input", () => remember(key, control.value !== usual && control.value));
  return control;
}
