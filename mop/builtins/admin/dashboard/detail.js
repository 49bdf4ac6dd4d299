// One worker, in a panel at the side.

import { actionsView } from "./actions.js";
import { timeline } from "./charts.js";
import { buttonsView, scaleView } from "./controls.js";
import { h } from "./dom.js";
import { count, dotted, duration, roughly, value } from "./format.js";
import { workerHistoryView } from "./history.js";
import { logView } from "./log.js";
import { looksView } from "./looks.js";
import { linkHere } from "./navigation.js";
import { factsView, panel } from "./panel.js";
import { problemsOf, problemsView } from "./problems.js";
import { stackView } from "./stacks.js";
import { idOf, secondsSince, state } from "./store.js";
import { absence, activity, cpuView, memoryView, rank, stateView } from "./workers.js";

const STANDARD_STATS = [
  "state",
  "execution_count",
  "errors_count",
  "last_execution",
  "schedule",
  "total_duration_ms",
  "avg_duration_ms",
  "throughput_per_sec",
];
const FIRST_REPLICAS = 4;
const SCHEDULES = { PASSIVE: "passive", INTERVAL: "on an interval", ONCE: "a job, run once" };

function facts(replica) {
  const { stats, events, saved_state: saved } = replica;
  return factsView([
    ["Calls", stats.execution_count > 0 && count(stats.execution_count)],
    ["Errors", stats.errors_count > 0 && count(stats.errors_count)],
    ["Average", stats.execution_count > 0 && duration(stats.avg_duration_ms / 1000)],
    ["Last call", stats.last_execution && `${roughly(secondsSince(stats.last_execution))} ago`],
    ["Events waiting", events && count(events.waiting)],
    ["Saved state", saved && value(saved.state) + (saved.data === null ? "" : ` ${value(saved.data)}`)],
    ...Object.entries(replica.breakers).map(([name, breaker]) => [`Breaker ${name}`, breaker.state]),
    ...Object.entries(stats)
      .filter(([key]) => !STANDARD_STATS.includes(key))
      .map(([key, it]) => [key, value(it)]),
  ]);
}

function replicaView(replica) {
  const problem = problemsOf(replica.name).find((one) => one.replica === replica.replica && one.line);
  const about = [
    replica.pid && `pid ${replica.pid}`,
    replica.uptime_seconds !== null && `up ${roughly(replica.uptime_seconds)}`,
    activity(replica),
  ];
  return h(
    "div.replica",
    { key: idOf(replica) },
    h(
      "div.heading",
      h("strong", `Replica ${replica.replica}`),
      stateView(replica),
      h("span.aside", dotted(about)),
    ),
    replica.traceback && stackView(replica.traceback, problem?.line),
    h(
      "div.charts",
      timeline(state.samples.get(idOf(replica))),
      replica.cpu_percent !== null && h("div.gauge", cpuView(replica, " CPU")),
      replica.memory_bytes > 0 && h("div.gauge", memoryView(replica)),
    ),
    facts(replica),
  );
}

// Only replicas that are well are ever folded away.
function replicasView(name, replicas) {
  const sorted = replicas.toSorted((a, b) => rank(a) - rank(b));
  const shown = Math.max(FIRST_REPLICAS, sorted.filter((replica) => rank(replica) < 2).length);
  const others = sorted.slice(shown);
  return h(
    "section",
    { key: "replicas" },
    h("div.title", h("h3", "Replicas"), scaleView(name, replicas)),
    !replicas.length &&
      h("p.muted", `None: it ${absence(name)[0] === "asleep" ? "wakes for work" : "is scaled to 0"}.`),
    sorted.slice(0, shown).map(replicaView),
    others.length > 0 &&
      h("details.more", h("summary", `${others.length} more, with no problem`), others.map(replicaView)),
  );
}

export function detailView(name) {
  const replicas = state.status.workers.filter((replica) => replica.name === name);
  const frame = { key: `worker ${name}`, title: name, close: linkHere({ worker: null }) };
  if (!replicas.length && !state.status.without_replicas.includes(name))
    return panel({ ...frame, subtitle: "is not a worker of this application now" }, workerHistoryView(name));
  const schedule = replicas[0]?.stats.schedule ?? absence(name)[0];
  const problems = problemsView(problemsOf(name), { linked: false });
  return panel(
    { ...frame, subtitle: SCHEDULES[schedule] ?? schedule, buttons: buttonsView(name, replicas) },
    problems && h("section", { key: "problems" }, problems),
    replicasView(name, replicas),
    looksView(name, replicas),
    workerHistoryView(name),
    actionsView(name, replicas),
    logView(name, replicas.length > 1),
  );
}
