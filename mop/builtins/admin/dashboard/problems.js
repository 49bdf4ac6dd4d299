// What is wrong, first and in words. The parent decides that; the page only lays it out.

import { breakable, h } from "./dom.js";
import { moment, plural, roughly, withMoments } from "./format.js";
import { link, linkHere } from "./navigation.js";
import { lineView } from "./stacks.js";
import { state } from "./store.js";

const MOST_CARDS = 6;

export const toneOf = (problem) => (problem.severity === "error" ? "bad" : "warn");

// The worst comes first.
export function verdictOn(problems) {
  if (!problems.length) return ["good", "All is well"];
  return [
    toneOf(problems[0]),
    `${plural(problems.length, "problem")} need${problems.length === 1 ? "s" : ""} attention`,
  ];
}

export const problemsOf = (worker) =>
  state.status.problems.filter((problem) => problem.worker === worker && !problem.step);

function subject({ worker, replica, step }) {
  return step ?? (worker && (replica === null ? worker : `${worker}.${replica}`));
}

// Without the name that it begins with, since that is shown beside it.
function unnamed(about, text) {
  const name = `${subject(about)}: `;
  return text.startsWith(name) ? text.slice(name.length) : text;
}

// The page itself shows what these would print.
export const withoutCommands = (text) =>
  text.replace(/; (see )?`mop (routes (failed|list)|stack|logs|why)\b[^`]*`[^.;:]*/g, "");

// A time in a worker's error is not MOP's to reword.
export const sentenceView = (about, text) =>
  withoutCommands(unnamed(about, about.worker ? text : withMoments(text)))
    .split(/`(mop [^`]*)`/)
    .map((piece, index) => (index % 2 ? h("code", piece) : piece));

function addressOf({ kind, worker, step }) {
  if (kind === "failed_runs") return link("runs", { status: "failed", step });
  if (step) return link("routes");
  return worker && linkHere({ worker });
}

function card(same, now, linked, brief) {
  const [problem, ...others] = same;
  const [href, tone] = [linked && addressOf(problem), toneOf(problem)];
  const age = (Date.parse(now) - Date.parse(problem.since)) / 1000;
  return h(
    `${href ? "a" : "div"}.finding.${tone}`,
    { key: problem.id, href, class: brief && "brief" },
    h(
      "div.heading",
      subject(problem) &&
        h(
          "div.subject",
          h("strong", breakable(subject(problem))),
          others.length > 0 && h("span.muted", ` and ${others.length} more`),
        ),
      h(`span.tag.${tone}`, problem.kind.replaceAll("_", " ")),
      h("span.aside", { title: `Since ${moment(problem.since)}` }, `for ${roughly(Math.round(age))}`),
    ),
    h("p", sentenceView(problem, problem.message)),
    !brief && lineView(problem.line),
  );
}

// Replicas of one worker with the same kind of problem share a card, if it leads to the rest or they say the same.
// Past the first few, each takes a line.
export function problemsView(problems, { now = state.status.time, linked = true } = {}) {
  const likeness = (one) =>
    one.replica === null
      ? one.id
      : JSON.stringify([one.kind, one.worker, linked || [unnamed(one, one.message), one.line]]);
  const groups = [...Map.groupBy(problems, likeness).values()];
  const cards = groups.map((same, index) => card(same, now, linked, index >= MOST_CARDS));
  return cards.length > 0 && h("div.findings", cards);
}
