// One run, in a panel at the side.

import { h } from "./dom.js";
import { count, duration, moment, plural, roughly } from "./format.js";
import { link, linkHere } from "./navigation.js";
import { factsView, panel, part, readingNote } from "./panel.js";
import { buttonsOf, isPart, stateView, whyGone } from "./runs-changes.js";
import { ageView, inquire, isShared, readRuns } from "./runs-reading.js";
import { rowView } from "./runs.js";
import { lineView, stackView } from "./stacks.js";
import { read, secondsSince } from "./store.js";

// A run that MOP forgets stays in sight as it last was.
function story(id) {
  const get = ({ data }) =>
    inquire("admin/runs/one", { id }).catch((error) => {
      if (error.status !== 404) throw error;
      return { ...data, id, isGone: true };
    });
  return readRuns(`run ${id}`, get, (run) => isShared() && (run.isGone || run.is_foreign));
}

function sentence(run) {
  const { status, step_id: step, attempt, most_attempts: most, at_work: replica, started, ended, progress } = run;
  const after =
    started && ended ? ` after ${duration(Math.max(0, Date.parse(ended) - Date.parse(started)) / 1000)}` : "";
  if (run.isGone) return run.status ? whyGone(run.id) : "There is no such run.";
  if (status === "done") return `Done${after}.`;
  if (status === "cancelled") return `Cancelled${step ? ` at ${step}` : ""}${after}.`;
  const fate = isPart(run) ? (run.is_held ? " It is retried with its run." : " Its run went on without it.") : "";
  if (status === "failed")
    return `Failed at ${step}${attempt > 1 ? `, after ${plural(attempt, "attempt")}` : ""}.${fate}`;
  if (run.held_until) return `Held for another ${roughly(-secondsSince(run.held_until))}.`;
  if (!step) return "In the broker, at a step that this instance has not heard of.";
  if (progress?.of_parts) return `At ${step}, waiting for its parts.`;
  const which = attempt > 1 ? `, attempt ${attempt}${most ? ` of ${most}` : ""}` : "";
  return replica ? `At ${step}${which}, on ${replica}.` : `${isShared() ? "At" : "Waiting for"} ${step}${which}.`;
}

function facts(run) {
  const owner = run.id.slice(0, Math.max(0, run.id.lastIndexOf("@@")));
  return factsView([
    ["Route", run.route && h("a.plain", { href: link("runs", { route: run.route }) }, run.route)],
    [isPart(run) ? "Part of" : "Child of", owner && h("a.plain", { href: linkHere({ run: owner }) }, owner)],
    ["Started", run.started && moment(run.started)],
    ["Held until", run.held_until && moment(run.held_until)],
    ["Ended", run.ended && moment(run.ended)],
    ["Priority", run.priority !== "normal" && run.priority],
    ["Still ahead", run.status !== "cancelled" && run.ahead.join(" → ")],
  ]);
}

function progressView({ done, total, failed, of_parts: ofParts }) {
  const share = (number) => (total ? (100 * Math.min(number, total)) / total : 100);
  const words = `${count(done)} of ${ofParts ? `${plural(total, "part")} ended` : count(total)}`;
  const good = share(done - (failed ?? 0));
  return h(
    "div.progress",
    h(
      "svg",
      { role: "progressbar", "aria-label": "Progress", "aria-valuenow": done, "aria-valuemax": total },
      h("rect.ended", { width: `${good}%`, height: "100%" }),
      failed > 0 &&
        h("rect.lost", { x: `${Math.min(good, 99.4)}%`, width: `${Math.max(share(failed), 0.6)}%`, height: "100%" }),
    ),
    h("span", words, failed > 0 && h("b", `, ${count(failed)} failed`)),
    h("span.muted", `${Math.floor(share(done))}%`),
  );
}

function errorView({ error, traceback, line }) {
  return [
    h("p.error", error),
    lineView(line),
    traceback && h("details.more", h("summary", "Traceback"), stackView(traceback, line)),
  ];
}

function attemptView(run, one) {
  const name = one.run_id === run.id ? one.step_id : one.run_id.slice(run.id.length + 2);
  return h(
    "details.attempt",
    { key: `${one.run_id} ${one.time} ${one.attempt}` },
    h("summary", h("time", moment(one.time)), h("span.muted", `${name}, attempt ${one.attempt}`), h("p", one.error)),
    one.traceback ? stackView(one.traceback, one.line) : h("p.muted", "It has no traceback."),
  );
}

function valueView(run) {
  const reading = read(`outline ${run.id}`, {
    every: Infinity,
    version: `${run.status} ${run.step_id} ${run.ended}`,
    get: async ({ data }) => (run.isGone ? data : inquire("admin/runs/outline", { id: run.id })),
  });
  if (run.isGone && !reading.data) return null;
  const { text, is_result: isResult = run.status === "done" } = reading.data ?? {};
  const absent =
    run.status === "cancelled" ? "It was dropped with the run." : "It is in the broker while the run goes on.";
  return h(
    "section",
    { key: "value" },
    h("h3", isResult ? "Result" : "Payload"),
    readingNote(reading),
    reading.data && (text === null ? h("p.muted", absent) : h("pre.stack.value", { tabindex: 0 }, text)),
  );
}

function partsView({ id, parts }) {
  const row = (one) => rowView(one, { name: one.id.slice(id.length + 2), buttons: null });
  return part(parts.every(isPart) ? "Parts" : "Parts and children", h("ol.rows.panel", parts.map(row)));
}

// What changes most comes last, where it pushes nothing.
export function runView(id) {
  const reading = story(id);
  const run = reading.data;
  const isKnown = Boolean(run?.status);
  return panel(
    {
      key: `run ${id}`,
      title: id,
      subtitle: run && [stateView(run), " ", ageView(reading)],
      buttons: isKnown && buttonsOf(run),
      close: linkHere({ run: null }),
    },
    h(
      "section.story",
      { key: "story" },
      readingNote(reading),
      run && h("p.outcome", sentence(run)),
      isKnown && [run.progress && progressView(run.progress), facts(run)],
    ),
    isKnown && [
      run.error &&
        h(
          "section.failure",
          { key: "error", class: run.status === "failed" ? "bad" : "warn" },
          h("h3", run.status === "failed" ? "Error" : "Last error"),
          errorView(run),
        ),
      valueView(run),
      run.attempts.length > 0 &&
        part(
          "Failed attempts",
          h(
            "div.attempts",
            run.attempts.toReversed().map((one) => attemptView(run, one)),
          ),
        ),
      run.parts.length > 0 && partsView(run),
    ],
  );
}
