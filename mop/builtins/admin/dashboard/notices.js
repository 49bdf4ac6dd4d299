// How each change went, at the foot of the page.

import { h } from "./dom.js";
import { change } from "./store.js";

const MOST_NOTICES = 3;
const GOOD_NEWS_MS = 8000;

const notices = new Map();

// A later notice with the same key takes its place. Only good news leaves unasked.
export function notify(key, { text, tone = "good", link }) {
  clearTimeout(notices.get(key)?.timer);
  const timer = tone === "good" && setTimeout(dismiss, GOOD_NEWS_MS, key);
  notices.set(key, { text, tone, link, timer });
  if (notices.size > MOST_NOTICES) dismiss(notices.keys().next().value);
  change({});
}

export function dismiss(key) {
  clearTimeout(notices.get(key)?.timer);
  notices.delete(key);
  change({});
}

export function noticesView() {
  const notice = ([key, { text, tone, link }]) =>
    h(
      "div.notice",
      { key, class: tone },
      h("i.dot"),
      h("p", { role: "alert" }, text),
      link && h("a.plain", { href: link, onclick: () => setTimeout(dismiss, 0, key) }, "Show"),
      h("button.close", { "aria-label": "Dismiss", onclick: () => dismiss(key) }, "×"),
    );
  return h("div.notices", [...notices].map(notice));
}
