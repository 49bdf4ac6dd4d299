// Scripts, their versions and their last errors.

import { h } from "./dom.js";
import { state } from "./store.js";

function row([name, { kind, version, digest, broken, last_error: error }]) {
  return h(
    "div.script",
    { key: name },
    h("strong", name),
    h("span.muted", kind ?? "not loaded"),
    h("span", version > 0 && [`version ${version} `, h("code.muted", digest)]),
    h("span", broken && [h("span.tag.warn", "broken edit"), " "], broken ?? h("span.muted", error)),
  );
}

export function scriptsView() {
  const scripts = Object.entries(state.status.scripts);
  if (!scripts.length) return null;
  return h("section", { key: "scripts" }, h("div.title", h("h2", "Scripts")), h("div.panel", scripts.map(row)));
}
