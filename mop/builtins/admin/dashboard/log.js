// A worker's latest lines. They stand still while someone reads them.

import { h } from "./dom.js";
import { clock, moment } from "./format.js";
import { readingNote } from "./panel.js";
import { workerPath } from "./requests.js";
import { change, read, state } from "./store.js";

const shown = new WeakMap(); // the lines on the screen, by their reading

const box = () => document.querySelector(".log.live");

function isBeingRead() {
  const [node, selection] = [box(), getSelection()];
  if (!node) return false;
  const selected = !selection.isCollapsed && selection.containsNode(node, true);
  return node.scrollTop < -2 || selected || node.matches(":active"); // it is reversed, so 0 is its end
}

function follow() {
  getSelection().removeAllRanges();
  box().scrollTop = 0;
  change({});
}

export function logView(name, several) {
  const reading = read(workerPath(name, "logs"));
  const held = shown.has(reading) && isBeingRead();
  if (reading.data && !held) shown.set(reading, reading.data.lines);
  const lines = shown.get(reading);
  const today = state.status.time.slice(0, 10);
  const line = ([time, level, origin, text]) =>
    h(
      "div",
      { class: level.toLowerCase() },
      h("time", time.startsWith(today) ? clock(time) : moment(time), several && ` ${origin.slice(name.length)}`),
      h("span", text),
    );
  return h(
    "section",
    { key: "log" },
    h(
      "div.title",
      h("h3", "Log"),
      held && [h("span.muted", "Paused while you read"), h("button", { onclick: follow }, "Follow")],
    ),
    readingNote(reading),
    lines?.length === 0 && h("p.muted", "It has written nothing."),
    lines?.length > 0 && h("div.log.live", { tabindex: 0, "aria-label": "Log" }, h("div", lines.map(line))),
  );
}
