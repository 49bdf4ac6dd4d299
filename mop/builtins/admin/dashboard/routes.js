// Each route as a diagram, with the counts, rate and duration of each step.

import { breakable, h } from "./dom.js";
import { count, dotted, duration, roughly } from "./format.js";
import { link, linkHere } from "./navigation.js";
import { secondsSince, state } from "./store.js";

const LONGEST_INLINE = 4; // a longer sub-route is only named, since it has a diagram of its own

const stepsOf = (item) => (item.shape ? Object.values(item.branches).flatMap(stepsOf) : (item.step ?? []));

const nameView = (name) => h("b", breakable(name, /(?<=[_.:-])/));

function tags({ name, each, tolerate, mode }) {
  const words = dotted([
    each && (each === true ? "for each" : `for each of ${each}`),
    name && `as ${name}`,
    tolerate && `tolerates ${count(tolerate)}`,
    mode !== "async" && mode,
  ]);
  return words && h("span.mode", words);
}

const look = ({ mode, each }) => [mode === "detached" && mode, each && "each"];

function pace({ rate, seconds }) {
  const figure = (number) => count(number < 10 ? +number.toFixed(1) : Math.round(number));
  const words = [
    rate >= 1 ? `${figure(rate)}/s` : rate > 0 && `${figure(rate * 60)}/min`,
    seconds && duration(seconds),
  ];
  const title = "Successes over the last minute, and the mean time of an attempt, on this instance";
  return h("span.pace", { title }, dotted(words));
}

function stepBox(item) {
  const step = state.status.steps[item.step];
  const failures = link("runs", { status: "failed", step: item.step });
  const counts = [
    !step.consumers && h("span.failed", "no consumer"),
    step.waiting > 0 && h("span.queued", `${count(step.waiting)} waiting`),
    step.running > 0 && h("span.running", `${count(step.running)} running`),
    step.failed > 0 && h("a.failed", { href: failures }, `${count(step.failed)} failed`),
  ].filter(Boolean);
  return h(
    "div.step",
    {
      class: [...look(item), step.failed ? "warn" : step.running && "active"],
      title: step.worker && `Run by ${step.worker}`,
    },
    h("div.label", nameView(item.step), pace(step)),
    tags(item),
    h("div.counts", counts.length ? counts : "idle"),
  );
}

// Solid lines are all taken, and of dashed ones only one.
function fork(item, isInner) {
  const label = (name) => (item.shares ? `${+(item.shares[name] * 100).toPrecision(3)}%` : item.key && name);
  const branch = ([name, one]) => h("li", label(name) && h("span.case", label(name)), box(one, isInner));
  return h(
    `div.shape.${item.shape}`,
    { class: look(item) },
    h("div.kind", h("span", item.key ? `choose by ${item.key}` : item.shape), tags(item)),
    h("ul.branches", Object.entries(item.branches).map(branch)),
  );
}

function subRoute(item, isInner) {
  const items = state.status.routes[item.route] ?? [];
  const title = h("div", nameView(item.route), tags(item));
  return isInner || items.length > LONGEST_INLINE
    ? h("div.step", { class: look(item) }, title, h("div.counts", "sub-route"))
    : h("div.sub", { class: look(item) }, title, chain(items, true));
}

function box(item, isInner) {
  return item.shape ? fork(item, isInner) : item.route ? subRoute(item, isInner) : stepBox(item);
}

function chain(items, isInner) {
  return h(
    "ol.chain",
    items.map((item) => h("li", box(item, isInner))),
  );
}

function schedule({ cron, timezone, next_run: next }) {
  const wait = next && -secondsSince(next);
  const when = wait > -1 ? `next in ${roughly(wait)}` : `${duration(-wait)} late`;
  return h("div.schedule", { title: timezone }, h("code", cron), next && h("span", when));
}

function routeView([name, items]) {
  const cron = state.status.cron_routes[name];
  return h(
    "div.route",
    { key: name },
    h(
      "div",
      nameView(name),
      cron?.cron && schedule(cron),
      h(
        "div.ways",
        h("a.plain", { href: link("runs", { route: name }), "aria-label": `Runs of ${name}` }, "Runs"),
        h("a.plain", { href: linkHere({ start: name }), "aria-label": `Start ${name}` }, "Start"),
      ),
    ),
    h("div.diagram", chain(items)),
  );
}

export function routesView() {
  const { routes, steps } = state.status;
  const named = new Set(Object.values(routes).flat().flatMap(stepsOf));
  const loose = Object.keys(steps).filter((step) => !named.has(step));
  if (!named.size && !loose.length) return null;
  const others = h(
    "ul.chain",
    loose.map((step) => h("li", box({ step }))),
  );
  return h(
    "section",
    { key: "routes" },
    h("div.title", h("h2", "Routes")),
    h(
      "div.panel",
      Object.entries(routes).map(routeView),
      loose.length > 0 && h("div.route", h("span.muted", "Other steps"), others),
    ),
  );
}

// They are in the overview too, so this has a tab only while a link has led here.
export const routesPage = { name: "routes", title: "Routes", view: routesView, shown: () => false };
