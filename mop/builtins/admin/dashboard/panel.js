// The panel at the side, and where the focus goes as it and other things come and go.

import { breakable, h } from "./dom.js";
import { go } from "./navigation.js";

const covering = matchMedia("(max-width: 720px)");
let opener = null;

// `close` is the address without the panel, as in linkHere({ run: null }). Each child is a `part`.
export function panel({ key, title, subtitle, buttons, close }, ...children) {
  return h(
    "aside",
    { key, tabindex: -1, "aria-label": title },
    h(
      "header",
      h("div", h("h2", typeof title === "string" ? breakable(title) : title), h("span.muted", subtitle)),
      buttons && h("div.buttons", buttons),
      h("a.close", { href: close, "aria-label": "Close" }, "×"),
    ),
    children,
  );
}

export const part = (title, ...children) => h("section", { key: title }, h("h3", title), ...children);

// Pairs of a name and its text. One with no text is left out.
export function factsView(facts) {
  const fact = ([name, text]) => h("div", { key: name }, h("dt", name), h("dd", text));
  return h("dl.facts", facts.filter(([, text]) => text).map(fact));
}

// What stands in for a reading that is not there yet, or goes above one that is stale.
export function readingNote({ data, error }) {
  if (!error) return data === undefined && h("p.muted.loading", "Loading…");
  return h("p.problem", data === undefined ? error.message : `This may be out of date. ${error.message}`);
}

export function keepingFocus(redraw) {
  const [before, focused] = [document.querySelector("aside"), document.activeElement];
  const around = focused.closest("aside, section");
  redraw();
  const [after, main] = [document.querySelector("aside"), document.querySelector("main")];
  if (main) main.inert = Boolean(after) && covering.matches;
  if (after && after !== before) {
    if (main.contains(focused)) opener = focused;
    focusOn(after);
  } else if (before && !after) {
    if (!main.contains(document.activeElement)) focusOn(opener, main);
  } else if (!focused.isConnected) {
    focusOn(around, after, main);
  }
}

function focusOn(...candidates) {
  const node = candidates.find((one) => one?.isConnected);
  if (node?.tabIndex < 0) node.tabIndex = -1;
  node?.focus({ preventScroll: true });
}

addEventListener("keydown", (event) => {
  const close = document.querySelector("aside > header .close");
  if (event.key === "Escape" && close && !document.querySelector("dialog")) go(close.getAttribute("href"));
});
