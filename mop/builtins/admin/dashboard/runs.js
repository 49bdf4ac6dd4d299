// The page of runs. Each row is kept up to date where it is: none comes, goes or moves until the reader asks.

import { h } from "./dom.js";
import { count, moment, roughly } from "./format.js";
import { go, link, linkHere, place } from "./navigation.js";
import { readingNote } from "./panel.js";
import { buttonsForAll, buttonsOf, stateView, whyGone } from "./runs-changes.js";
import { ageView, inquire, isShared, readRuns } from "./runs-reading.js";
import { startable } from "./runs-start.js";
import { change, secondsSince, state } from "./store.js";

const PAGE = 50;
const TYPING_MS = 250;
const STATUSES = { "": "All", running: "Running", failed: "Failed", done: "Done", cancelled: "Cancelled" };

const trail = new Map(); // for each page that was turned to: the cursor of the one before, and the rows before it
let typing;

function listing(query) {
  const get = async (reading) => {
    const followed = reading.data?.rows.map((run) => run.id) ?? [];
    const latest = await inquire("admin/runs", { ...query, limit: PAGE, followed });
    return merged(reading.data, latest, new Set(followed));
  };
  return readRuns(`runs ${JSON.stringify(query)}`, get, () => isShared() && query.status === "failed");
}

const inOrder = (latest) => ({
  rows: [...Map.groupBy(latest.runs, (run) => run.id).values()].map(([newest]) => newest),
  cursor: latest.cursor,
  latest,
});

function merged(before, latest, followed) {
  if (!before?.rows.length) return inOrder(latest);
  const known = new Map([...latest.followed, ...latest.runs.toReversed()].map((run) => [run.id, run]));
  const rows = before.rows.map((run) => known.get(run.id) ?? { ...run, isGone: followed.has(run.id) });
  return { rows, cursor: before.cursor, latest };
}

// What putting the list in order would bring: null if nothing, and else the number of newer runs.
function news({ rows, cursor, latest }) {
  const [shown, ids] = [rows, inOrder(latest).rows].map((runs) => runs.map((run) => run.id));
  if (JSON.stringify(shown) === JSON.stringify(ids)) return null;
  const last = ids.findLastIndex((id) => shown.includes(id));
  return (cursor && last >= 0 ? ids.slice(0, last) : ids).filter((id) => !shown.includes(id)).length;
}

function whenView({ ended, started, held_until: until, isGone }) {
  if (isGone) return h("span.when");
  const time = until ?? ended ?? started;
  const seconds = time && secondsSince(time);
  const words = until ? `in ${roughly(-seconds)}` : `${roughly(seconds)} ago`;
  const what = until ? "Held until" : ended ? "Ended" : "Started";
  return h("span.when", { title: time && `${what} ${moment(time)}` }, time && words);
}

// Its height depends on its id alone, so that a change in one row moves no other.
export function rowView(run, { name = run.id, buttons = buttonsOf(run) } = {}) {
  const href = linkHere({ run: run.id });
  const where = [name === run.id && run.route, run.status !== "done" && run.step_id].filter(Boolean).join(" › ");
  const attempt = run.status === "running" && run.attempt > 1 && `, attempt ${run.attempt}`;
  const onclick = ({ target }) => {
    if (!target.closest("a") && getSelection().isCollapsed) go(href);
  };
  return h(
    "li.run",
    { key: run.id, onclick, class: [place().parameters.run === run.id && "selected", run.isGone && "gone"] },
    stateView(run),
    h("a.id", { href }, name),
    h(
      "span.what",
      run.isGone
        ? h("span", whyGone(run.id))
        : [where && h("span.where", where, attempt), run.error && h("span.error", run.error)],
    ),
    whenView(run),
    buttons && h("span.buttons", buttons),
  );
}

function filters({ status = "", route = "", step = "", search = "" }) {
  const address = (changes) => linkHere({ ...changes, cursor: null });
  const { routes, steps } = state.status;
  const counted = route || search ? [] : Object.keys(steps).filter((name) => !step || name === step);
  const failed = counted.reduce((sum, name) => sum + steps[name].failed, 0);
  const tab = ([value, label]) =>
    h(
      "a",
      { href: address({ status: value }), "aria-current": value === status && "true" },
      label,
      value === "failed" && failed > 0 && h("b", count(failed)),
    );
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      typing = null;
      if (target.isConnected) go(address({ search: target.value.trim() }), { replace: true });
    }, TYPING_MS);
  };
  const group = (label, kind, names) => {
    const options = [...new Set(names)]
      .filter(Boolean)
      .map((name) => h("option", { key: name, value: `${kind} ${name}` }, name));
    return options.length > 0 && h("optgroup", { key: kind, label }, options);
  };
  const onchange = ({ target }) => {
    const [, kind, name] = target.value.match(/^(\w+) (.*)/s) ?? [];
    go(address({ route: null, step: null, ...(kind && { [kind]: name }) }));
  };
  // Once the reader has touched a field, only its property sets it, as after the Back button.
  queueMicrotask(() => {
    const [input, select] = ["input", "select"].map((tag) => document.querySelector(`.filters ${tag}`));
    if (input && input !== document.activeElement && !typing) input.value = search;
    if (select && select !== document.activeElement) select.value = step ? `step ${step}` : route && `route ${route}`;
  });
  return h(
    "div.filters",
    h("div.statuses", { role: "group", "aria-label": "Status" }, Object.entries(STATUSES).map(tab)),
    h(
      "select",
      { "aria-label": "Route or step", onchange },
      h("option", { value: "" }, "Every route and step"),
      group("Routes", "route", [...Object.keys(routes), route]),
      group("At the step", "step", [...Object.keys(steps), step]),
    ),
    h("input", { type: "search", "aria-label": "Search runs", placeholder: "Id or error", oninput }),
  );
}

// Always there, and of one height.
function summaryView(reading, query) {
  const { data } = reading;
  if (!data?.rows.length) return null;
  const [before, newer] = [query.cursor ? trail.get(query.cursor)?.rows : 0, news(data)];
  const { totals } = data.latest;
  const total = totals && newer === null ? totals.runs + totals.tolerated : !data.cursor && before + data.rows.length;
  const range = before === undefined ? "Older runs" : `${count(before + 1)} to ${count(before + data.rows.length)}`;
  const left = query.status ? data.rows.filter((run) => run.isGone || run.status !== query.status).length : 0;
  const update = () => {
    reading.data = inOrder(data.latest);
    change({});
  };
  const label = newer ? `Show ${newer}${newer === PAGE ? "+" : ""} new` : "Update the list";
  return h(
    "div.summary",
    h("span.range", range, left ? `, ${count(left)} no longer ${query.status}` : total > 0 && ` of ${count(total)}`),
    ageView(reading),
    newer !== null && h("button.news", { onclick: update }, label),
    pager(data, query, before),
  );
}

function pager({ rows, cursor }, query, before) {
  const turn = (label, to, onclick) =>
    to === undefined ? h("span.end", label) : h("a.plain", { href: linkHere({ cursor: to }), onclick }, label);
  const onward = () => {
    if (before !== undefined) trail.set(cursor, { cursor: query.cursor, rows: before + rows.length });
    scrollTo(0, 0);
  };
  const back = query.cursor && (trail.get(query.cursor)?.cursor ?? null);
  const backLabel = query.cursor && before === undefined ? "‹ Newest" : "‹ Newer";
  return (
    (cursor || query.cursor) && h("span.pager", turn(backLabel, back), turn("Older ›", cursor ?? undefined, onward))
  );
}

function emptyView({ status, route, step, search, cursor }) {
  if (cursor)
    return h("p.empty", "There are no older runs. ", h("a.plain", { href: linkHere({ cursor: null }) }, "Newest"));
  if (search) return h("p.empty", "No run matches. Only ids and errors are searched, not payloads.");
  if (route || step) return h("p.empty", "No run matches.");
  return h(
    "p.empty",
    status === "failed" ? "No run has failed." : status ? `No run is ${status}.` : "There are no runs yet.",
  );
}

// A scan of the broker can be slow. Meanwhile, this instance may know the very run.
function foundMeanwhile({ status, route, step, search }) {
  const own = isShared() && status === "failed" && search && listing({ route, step, search }).data?.rows[0];
  return own && own.id === search && own.status === status && h("ol.rows", rowView(own, { buttons: null }));
}

function view({ status, route, step, search, cursor }) {
  const query = { status, route, step, search, cursor };
  const reading = listing(query);
  const { rows, latest } = reading.data ?? {};
  const start = startable().find((name) => name === (step ?? route)) ?? startable()[0];
  const note = readingNote(reading);
  return h(
    "section.runs",
    h(
      "div.title",
      h("h2", "Runs"),
      h(
        "div.buttons",
        latest?.totals && buttonsForAll(latest.totals, rows),
        start && h("button", { key: "start", onclick: () => go(linkHere({ start })) }, "Start a run"),
      ),
    ),
    filters(query),
    h(
      "div.panel",
      !rows && foundMeanwhile(query),
      note && h("div.empty", note),
      summaryView(reading, query),
      rows &&
        (rows.length
          ? h(
              "ol.rows",
              rows.map((run) => rowView(run)),
            )
          : emptyView(query)),
    ),
    isShared() &&
      status !== "failed" &&
      h(
        "p.scope",
        "These are the runs that this instance started. ",
        h("a.plain", { href: link("runs", { status: "failed", route, step, search }) }, "The failed runs"),
        " are those of every instance.",
      ),
  );
}

export const runsPage = { name: "runs", title: "Runs", view, shown: () => Object.keys(state.status.steps).length > 0 };
