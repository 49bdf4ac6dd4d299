// Routes as chains, and the runs that failed.

import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { stackView } from "./stacks.js";
import { perform, secondsSince, state } from "./store.js";

const MOST_RUNS = 50;

function link({ step: name, route, mode }) {
  const tag = mode && mode !== "async" && h("span.mode", mode);
  if (route)
    return h("li", { class: mode }, h("div.link.sub", h("div", h("b", route), tag), h("div.counts", "sub-route")));
  const step = state.status.steps[name];
  const counts = ["waiting", "running", "failed"]
    .filter((key) => step[key])
    .map((key) => h(`span.${key}`, `${count(step[key])} ${key}`));
  return h(
    "li",
    { class: mode },
    h(
      "div.link",
      { class: step.failed ? "warn" : step.running && "active", title: step.worker && `Run by ${step.worker}` },
      h("div", h("b", name), tag),
      h(
        "div.counts",
        !step.consumers && h("span.failed", "no consumer"),
        counts.length || !step.consumers ? counts : "idle",
      ),
    ),
  );
}

function button(label, key, success, path, body, question) {
  const onclick = (event) => {
    event.preventDefault();
    if (!question || confirm(question)) perform(key, success, path, body);
  };
  return h("button", { onclick, disabled: state.pending.has(key) }, label);
}

function failedRun(run) {
  const key = `run ${run.id}`;
  return h(
    "details.run",
    { key },
    h(
      "summary",
      h("code.id", { title: run.id }, run.id),
      h("span.where", `${run.route} › ${run.step_id}`),
      h("span.error", run.error),
      h("span.when", run.ended && `${duration(Math.max(1, secondsSince(run.ended)))} ago`),
      h(
        "span.buttons",
        button("Retry", key, `Retrying ${run.id}`, "admin/runs/retry", { id: run.id }),
        button(
          "Discard",
          key,
          `Discarded ${run.id}`,
          "admin/runs/discard",
          { id: run.id },
          `Delete the run ${run.id} for good?`,
        ),
      ),
    ),
    stackView(run.traceback ?? run.error),
  );
}

export function routesView() {
  const { routes, steps } = state.status;
  const named = new Set(
    Object.values(routes)
      .flat()
      .map((item) => item.step),
  );
  const loose = Object.keys(steps).filter((step) => !named.has(step));
  if (!named.size && !loose.length) return null;
  const runs = state.failedRuns;
  return [
    h(
      "section",
      { key: "routes" },
      h("div.title", h("h2", "Routes")),
      h(
        "div.panel",
        Object.entries(routes).map(([name, items]) =>
          h("div.route", { key: name }, h("strong", name), h("ol.chain", items.map(link))),
        ),
        loose.length > 0 &&
          h(
            "div.route",
            h("span.muted", "Other steps"),
            h(
              "ul.chain",
              loose.map((step) => link({ step })),
            ),
          ),
      ),
    ),
    runs.length > 0 &&
      h(
        "section",
        { key: "runs", id: "/runs" },
        h(
          "div.title",
          h("h2", "Failed runs"),
          button("Retry all", "all runs", "Retrying every failed run", "admin/runs/retry?all=true"),
        ),
        h(
          "div.panel",
          runs.slice(0, MOST_RUNS).map(failedRun),
          runs.length > MOST_RUNS && h("p.empty", `These are the latest ${MOST_RUNS}; “mop routes failed” lists more.`),
        ),
      ),
  ];
}
