// What surrounds every view: the bar at the top, and the choice of light or dark.

import { fill, h } from "./dom.js";
import { studyLink } from "./links.js";

export function frame(...extras) {
  const trail = h("nav.trail", { "aria-label": "Breadcrumb" });
  const main = h("main");
  const mark = h(
    "span.strip",
    ["frozen", "trained", "lstm"].map((kind) => h(`i.${kind}`)),
  );
  const brand = h("a.brand", { href: "#/" }, mark, "CAS");
  document.body.append(h("header.bar", h("div", brand, trail, extras, themeButton())), main);

  function show(view, { name, number, compared }) {
    const trial = number === undefined ? undefined : `Trial ${number}`;
    fill(trail, name && h("a", { href: studyLink(name) }, name), trial && h("span", trial));
    document.title = [compared && "Comparison", trial, name, "CAS"].filter(Boolean).join(" · ");
    fill(main, view.element);
    scrollTo(0, 0);
  }
  return { show };
}

function themeButton() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  function apply(theme) {
    root.dataset.theme = theme ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themechange"));
  }
  function toggle() {
    const theme = root.dataset.theme === "dark" ? "light" : "dark";
    apply(theme);
    stored((storage) => storage.setItem("cas-theme", theme));
  }
  const restore = () => apply(stored((storage) => storage.getItem("cas-theme")));
  system.addEventListener("change", restore);
  restore();
  return h("button.theme", { "aria-label": "Switch between light and dark", onclick: toggle });
}

/** A report that is shown in a sandbox has no storage. */
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}
