// Python stacks, with the line that is most likely to blame picked out.

import { h } from "./dom.js";

const FRAME = /^[ |]*File "(.*)", line (\d+), in (.*)(?:\n[ |]{4,}(?!File ")(.*))?/gm;
const LIBRARY = /\/lib\/python\d|site-packages|\/worker_runtime\/|^</;

// The innermost frame of the application's own code, in the first stack that has one.
export function culprit(text) {
  const blocks = (text ?? "").split(/^(?=\S.*most recent call last)/m);
  const stacks = blocks.map((block) =>
    [...block.matchAll(FRAME)].map(([whole, file, line, name, source]) => ({ whole, file, line, name, source })),
  );
  const own = stacks.map((frames) => frames.filter((frame) => !LIBRARY.test(frame.file)));
  return [...own, ...stacks].find((frames) => frames.length)?.at(-1);
}

export function culpritView(text) {
  const frame = culprit(text);
  if (!frame) return null;
  const place = h(
    "span.place",
    { title: frame.file },
    h("b", `${frame.file.split("/").at(-1)}:${frame.line}`),
    ` in ${frame.name}`,
  );
  return h("div.culprit", place, frame.source && h("code", frame.source));
}

export function stackView(text) {
  const frame = culprit(text);
  if (!frame) return h("pre.stack", text);
  const start = text.indexOf(frame.whole);
  return h("pre.stack", text.slice(0, start), h("mark", frame.whole), text.slice(start + frame.whole.length));
}
