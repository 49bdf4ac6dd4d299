// What has happened, before this start too: a page for the application, and a part of each worker's panel.

import { h } from "./dom.js";
import { count, dotted, duration, moment } from "./format.js";
import { link, linkHere } from "./navigation.js";
import { part, readingNote } from "./panel.js";
import { problemsOf, sentenceView, withoutCommands } from "./problems.js";
import { stackView } from "./stacks.js";
import { read, secondsSince, state } from "./store.js";

const MOST_OF_A_WORKER = 10;
const MOST_OF_ALL = 500;
const MOST_SLOTS = 30;
const MOST_RECENT = 3;
const RECENT_SECONDS = 15 * 60;
const SAME_EVENT_MS = 2000;
const TONES = {
  succeeded: "good",
  started: "good",
  cleared: "good",
  requested: "off",
  recycled: "off",
  stopped: "off",
  missed: "warn",
  interrupted: "warn",
  opened: "warn",
};
const MARKS = { failed: "×", missed: "–", interrupted: "!" };
const FILTERS = {
  "": "All",
  problem: "Problems",
  restart: "Restarts",
  "cycle slot job": "Cycles",
  "start end": "MOP itself",
};

const toneOf = ({ kind, outcome }) => (kind === "start" ? "off" : (TONES[outcome] ?? "bad"));

const isRecentFall = (reason, time) => TONES[reason] !== "off" && secondsSince(time) < RECENT_SECONDS;
export const restartedLately = ({ last_restart: last }) => last && isRecentFall(last.reason, last.time);

function history(parameters, kinds = "") {
  const query = new URLSearchParams([
    ...Object.entries(parameters),
    ...kinds
      .split(" ")
      .filter(Boolean)
      .map((kind) => ["kind", kind]),
  ]);
  return read(`admin/history?${query}`, { every: 3 });
}

// A job whose process ends is not started again.
const isEndOfJob = ({ kind, outcome, worker }) =>
  kind === "restart" &&
  outcome === "exited" &&
  state.status.workers.some((one) => one.name === worker && one.stats.schedule === "ONCE");

// A job's failure is also recorded as the end of its process, and as a problem. One row tells it all.
function folded(entries) {
  const jobs = entries.filter(({ kind, outcome }) => kind === "job" && outcome === "failed");
  const echoes = (entry, job) =>
    (isEndOfJob(entry) || (entry.kind === "problem" && entry.outcome === "opened")) &&
    entry.worker === job.worker &&
    entry.replica === job.replica &&
    Math.abs(Date.parse(entry.time) - Date.parse(job.time)) < SAME_EVENT_MS;
  const withLastLines = (job) => ({
    ...job,
    last_lines: entries.find((entry) => isEndOfJob(entry) && echoes(entry, job))?.last_lines ?? job.last_lines,
  });
  return entries
    .filter((entry) => !jobs.some((job) => echoes(entry, job)))
    .map((entry) => (jobs.includes(entry) ? withLastLines(entry) : entry));
}

function label(entry) {
  const { kind, outcome } = entry;
  if (isEndOfJob(entry)) return "exited";
  if (kind === "restart") return `restart: ${outcome}`;
  if (kind === "start") return "started";
  return kind === "end" ? outcome.replaceAll("_", " ") : `${kind} ${outcome}`;
}

function who({ kind, worker, replica }, inPanel) {
  const number = replica !== null && h("span.muted", `.${replica}`);
  if (inPanel) return (replica > 0 || state.status.workers.some((one) => one.name === worker && one.replica)) && number;
  if (!worker) return kind !== "problem" && h("b", "MOP");
  return worker.includes("/") ? h("b", worker) : h("a", { href: linkHere({ worker }) }, h("b", worker), number);
}

function entryView(entry, inPanel) {
  const { time, since, slot, seconds, stack, line, last_lines: lines, problems } = entry;
  const about = dotted([
    slot && `due ${moment(slot)}`,
    seconds !== null && `${entry.kind === "end" ? "had been up for" : "took"} ${duration(seconds)}`,
    entry.count > 1 && `${count(entry.count)} times${since ? ` since ${moment(since)}` : ""}`,
  ]);
  const summary = [
    h("time", { title: time }, moment(time)),
    h(
      "span.what",
      who(entry, inPanel),
      h("span.tag", { class: toneOf(entry) }, label(entry)),
      entry.detail && h("span", sentenceView(entry, entry.detail)),
      " ",
      line && h("span.place", { title: line.code }, `${line.file.split("/").at(-1)}:${line.line}`),
      " ",
      about && h("span.muted", about),
    ),
  ];
  const more = [
    stack && stackView(stack, line),
    lines.length > 0 && [
      h("h4", "Last lines"),
      h(
        "div.log.short",
        h(
          "div",
          lines.map((text) => h("div", text)),
        ),
      ),
    ],
    problems.length > 0 && [h("h4", "Problems that were open"), problems.map((problem) => h("p", withoutCommands(problem.message)))],
  ].filter(Boolean);
  const key = [entry.kind, entry.worker, entry.replica, entry.outcome, since ?? time].join();
  return more.length
    ? h("details.entry", { key }, h("summary", summary), more)
    : h("div.entry", { key }, h("div", summary));
}

function slotsView(worker) {
  const { data: slots = [] } = history({ worker, limit: MOST_SLOTS }, "slot");
  const told = (entry) =>
    `${moment(entry.slot ?? entry.time)}: ${entry.outcome}${entry.count > 1 ? `, ${count(entry.count)} times` : ""}` +
    (entry.seconds === null ? "" : ` after ${duration(entry.seconds)}`);
  const square = (entry) =>
    h("li", { class: toneOf(entry), title: told(entry), "aria-label": told(entry) }, MARKS[entry.outcome]);
  return (
    slots.length > 0 &&
    part(
      "Recent slots",
      h("ol.slots", slots.toReversed().map(square)),
      h("p.muted", `The latest was ${told(slots[0])}`),
    )
  );
}

export function workerHistoryView(worker) {
  const reading = history({ worker, each: MOST_OF_A_WORKER });
  // Its problems would mostly say the same twice more.
  const tells = ({ kind, outcome }) => kind !== "problem" && (kind !== "slot" || outcome !== "succeeded");
  const entries = folded(reading.data ?? []).filter(tells).slice(0, MOST_OF_A_WORKER);
  const all =
    reading.data?.length > entries.length &&
    h("a.plain", { href: link("history", { of: worker }) }, "All of its history");
  return [
    reading.data?.some((entry) => entry.kind === "slot") && slotsView(worker),
    (reading.data?.length > 0 || reading.error) &&
      part(
        "History",
        readingNote(reading),
        entries.length > 0 &&
          h(
            "div",
            entries.map((entry) => entryView(entry, true)),
          ),
        all,
      ),
  ];
}

// A replica that is soon back is no problem, but what brought it down should not need looking for.
export function recentRestartsView() {
  const { workers, uptime_seconds: uptime } = state.status;
  const { data = [] } = workers.some(restartedLately) ? history({ each: 1 }, "restart") : {};
  const { data: ends = [] } = uptime < RECENT_SECONDS ? history({ limit: 1 }, "end") : {};
  const hasCard = ({ worker, replica }) => problemsOf(worker).some((problem) => problem.replica === replica);
  const falls = data.filter((entry) => isRecentFall(entry.outcome, entry.time) && !hasCard(entry) && !isEndOfJob(entry));
  const kills = ends.filter((entry) => entry.outcome === "killed");
  const latest = [...falls.slice(0, MOST_RECENT), ...kills].sort((a, b) => Date.parse(b.time) - Date.parse(a.time));
  const all = link("history", { kinds: kills.length ? null : "restart" });
  return (
    latest.length > 0 &&
    h(
      "section",
      { key: "restarts" },
      h("div.title", h("h2", "Recent restarts"), h("a.plain", { href: all }, "All")),
      h(
        "div.panel",
        latest.map((entry) => entryView(entry, false)),
      ),
    )
  );
}

export const historyPage = {
  name: "history",
  title: "History",
  view({ kinds = "", of: worker = "" }) {
    // Unfiltered, a slot that succeeds every minute would crowd out all else.
    const reading = history(
      { worker, limit: MOST_OF_ALL, ...(!worker && !kinds && { each: MOST_OF_A_WORKER }) },
      kinds,
    );
    const choice = ([value, text]) =>
      h("a", { href: linkHere({ kinds: value }), "aria-current": value === kinds && "true" }, text);
    const entries = reading.data && folded(reading.data);
    return h(
      "section",
      h(
        "div.title.wrapping",
        h("h2", worker ? `History of ${worker}` : "History"),
        h("nav", { "aria-label": "Kinds" }, Object.entries(FILTERS).map(choice)),
      ),
      readingNote(reading),
      entries &&
        h(
          "div.panel",
          entries.map((entry) => entryView(entry, false)),
          !entries.length && h("p.empty", "Nothing of this kind has happened."),
        ),
      reading.data?.length === MOST_OF_ALL && h("p.empty", `These are the latest ${MOST_OF_ALL}.`),
      !worker && !kinds && h("p.empty", `Of each worker, this shows the latest ${MOST_OF_A_WORKER} of each outcome.`),
    );
  },
};
