// The table of replicas.

import { button, confirmed, perform } from "./changes.js";
import { legend, span, sparkline, timeline } from "./charts.js";
import { breakable, h, stateWord } from "./dom.js";
import { count, duration, roughly, size } from "./format.js";
import { restartedLately } from "./history.js";
import { go, linkHere, place } from "./navigation.js";
import { problemsOf, toneOf } from "./problems.js";
import { change, idOf, secondsSince, state } from "./store.js";

const FILTER_FROM = 10;
const LONG_NAME = 24;
const LONG_CALL_SECONDS = 10;
const TIMES_THE_USUAL = 10;
const TONES = { running: "good", completed: "good", busy: "busy", starting: "busy", stopping: "busy" };

let filter = "";

const problemOf = ({ name, replica }) => problemsOf(name).find((one) => (one.replica ?? replica) === replica);

// Errors, then warnings, then the rest.
export const rank = (replica) => ({ error: 0, warning: 1 })[problemOf(replica)?.severity] ?? 2;

const isInLongCall = (replica) => replica.call && replica.call_age_seconds >= LONG_CALL_SECONDS;

// Far longer than its calls have taken so far.
const isSlow = (replica) =>
  isInLongCall(replica) &&
  replica.stats.execution_count > 0 &&
  replica.call_age_seconds > (TIMES_THE_USUAL * replica.stats.avg_duration_ms) / 1000;

export function activity(replica) {
  const { call, call_age_seconds: age, next_run: next, stats } = replica;
  if (isSlow(replica))
    return `${call.replace(/^the /, "")} · ${duration(age)}, usually ${duration(stats.avg_duration_ms / 1000)}`;
  if (replica.state === "backoff") return "waits to restart";
  if (call) return call.replace(/^the /, "") + (age >= 0.5 ? ` · ${duration(age)}` : "");
  if (["completed", "failed"].includes(replica.state) && stats.last_execution)
    return `ran ${roughly(secondsSince(stats.last_execution))} ago`;
  if (replica.state !== "running") return "";
  return next ? `next in ${roughly(Math.round(-secondsSince(next)))}` : "idle";
}

// Why a worker has no replicas.
export function absence(name) {
  const range = state.status.autoscaling[name];
  return range && !range.pinned ? ["asleep", "wakes for work"] : ["no replicas", "scaled to 0"];
}

export function stateView(replica) {
  const problem = problemOf(replica);
  const tone = problem ? toneOf(problem) : isSlow(replica) ? "warn" : (TONES[replica.state] ?? "off");
  return stateWord(tone, replica.state);
}

export const cpuView = (replica, unit = "") => [
  sparkline(state.samples.get(idOf(replica)), "cpu", 25),
  h("span", replica.cpu_percent === null ? "–" : `${Math.round(replica.cpu_percent)}%${unit}`),
];
export const memoryView = (replica) => [
  sparkline(state.samples.get(idOf(replica)), "memory", 1),
  h("span", replica.memory_bytes ? size(replica.memory_bytes) : "–"),
];

function figure(kind, number, tone) {
  return h(`td.number.${kind}`, { class: number ? tone : "zero" }, count(number));
}

function cells(replica) {
  return [
    h("td.history", timeline(state.samples.get(idOf(replica)))),
    h("td.cpu", h("div.gauge", cpuView(replica))),
    h("td.memory", h("div.gauge", memoryView(replica))),
    figure("cycles", replica.stats.execution_count),
    figure("errors", replica.stats.errors_count, replica.failing && "alarming"),
    figure("restarts", replica.restarts, restartedLately(replica) && "alarming"),
    h("td.now", { title: replica.call, class: isSlow(replica) && "slow" }, activity(replica)),
  ];
}

function emptyCells(name) {
  const blank = ["history", "cpu", "memory", "number.cycles", "number.errors", "number.restarts"];
  return [blank.map((kind) => h(`td.${kind}`)), h("td.now", absence(name)[1])];
}

function row(replica) {
  const [href, problem] = [linkHere({ worker: replica.name }), problemOf(replica)];
  const selected = place().parameters.worker === replica.name;
  const present = replica.replica !== null;
  const onclick = (event) => {
    if (!getSelection().isCollapsed || event.target.closest("a")) return;
    event.currentTarget.querySelector("a").focus();
    go(href);
  };
  return h(
    "tr",
    { key: idOf(replica), class: [problem && toneOf(problem), selected && "selected"], onclick },
    h(
      "th.name",
      { scope: "row" },
      h("a", { href }, breakable(replica.name), present && h("span.muted", `.${replica.replica}`)),
      (isInLongCall(replica) || replica.state === "backoff") &&
        h("div.meanwhile", { class: isSlow(replica) && "slow" }, activity(replica)),
    ),
    h("td.condition", stateView(replica)),
    present ? cells(replica) : emptyCells(replica.name),
  );
}

async function reload() {
  const detail = "Workers whose tables have changed are restarted, added or removed.";
  if (!(await confirmed("Reload the configuration?", "Reload", detail))) return;
  const outcome = ({ changes }) => `Reloaded: ${changes?.join("; ") || "nothing has changed"}.`;
  perform("reload", outcome, "admin/reload", {}, "Could not reload");
}

export function workersView() {
  const absent = state.status.without_replicas.map((name) => ({ name, replica: null, state: absence(name)[0] }));
  const all = [...state.status.workers, ...absent];
  const wanted = (one) =>
    `${one.name}.${one.replica ?? ""} ${one.state}`.toLowerCase().includes(filter.trim().toLowerCase());
  const ranks = Map.groupBy(all.filter(wanted), rank);
  const shown = [0, 1, 2].flatMap((one) => ranks.get(one) ?? []);
  const headings = {
    name: "Replica",
    condition: "State",
    history: `Last ${span()}`,
    cpu: "CPU",
    memory: "Memory",
    "number.cycles": "Calls",
    "number.errors": "Errors",
    "number.restarts": "Restarts",
    now: "Now",
  };
  const oninput = (event) => {
    filter = event.target.value;
    change({});
  };
  const search =
    (all.length >= FILTER_FROM || filter) &&
    h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter workers", value: filter, oninput });
  return h(
    "section",
    { key: "workers" },
    h("div.title", h("h2", "Workers"), legend(), search, button("Reload config", "reload", reload)),
    h(
      "div.panel",
      h(
        "table.workers",
        { class: all.some((one) => one.name.length > LONG_NAME) && "roomy" },
        h(
          "thead",
          h(
            "tr",
            Object.entries(headings).map(([kind, text]) => h(`th.${kind}`, { scope: "col" }, text)),
          ),
        ),
        h("tbody", shown.map(row)),
      ),
      !shown.length && h("p.empty", "No worker matches."),
    ),
  );
}
