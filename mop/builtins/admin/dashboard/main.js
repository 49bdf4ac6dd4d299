// The page as a whole, and the loop that keeps it live.

import { detailView } from "./detail.js";
import { h, patch } from "./dom.js";
import { census, moment, plural, roughly, zone } from "./format.js";
import { historyPage, recentRestartsView } from "./history.js";
import { instancesPage } from "./instances.js";
import { link, place } from "./navigation.js";
import { noticesView } from "./notices.js";
import { keepingFocus } from "./panel.js";
import { problemsView, verdictOn } from "./problems.js";
import { routesPage, routesView } from "./routes.js";
import { runView } from "./runs-panel.js";
import { startView } from "./runs-start.js";
import { runsPage } from "./runs.js";
import { scriptsView } from "./scripts.js";
import { beginVisit, signInView } from "./signin.js";
import { change, onChange, refresh, state } from "./store.js";
import { workersView } from "./workers.js";

const REFRESH_MS = 1000;
const HIDDEN_REFRESH_MS = 15_000; // the tab's title still gives the verdict
const LONG_TABLE = 20; // would push all else out of sight, so it goes last

// A page is { name, title, view(parameters), shown(), verdict() }, and is at "#/name". The last two may be left out.
const PAGES = [{ name: "", title: "Overview", view: overview }, runsPage, routesPage, historyPage, instancesPage];
// Each panel's view, by the parameter that opens it and gives its subject.
const PANELS = {
  worker: detailView,
  run: runView,
  start: startView,
};

function verdict(page) {
  const { state: phase, workers } = state.status;
  if (state.trouble) return ["bad", state.trouble];
  if (phase === "STARTING") {
    const up = workers.filter((replica) => replica.state !== "starting");
    return ["busy", `Starting: ${up.length} of ${plural(workers.length, "replica")} up`];
  }
  if (phase === "ERROR") return ["bad", "Stopping after an error"];
  if (phase !== "RUNNING") return ["busy", "Stopping"];
  return page.verdict?.() ?? verdictOn(state.status.problems);
}

function header(tone, text, nav) {
  const { name, state: phase, host, pid, uptime_seconds: uptime, workers } = state.status;
  const about = [census(workers), `up ${roughly(uptime)}`, `${host}, pid ${pid}`];
  about.push(`times in ${zone(state.status.time)}`);
  return h(
    "header.top",
    { key: "top" },
    h(
      "div.identity",
      h("img", { src: "assets/icon.svg", alt: "MOP" }),
      h("h1", name),
      !state.trouble && h("span.tag.off", phase),
      nav,
    ),
    h(`p.verdict.${tone}`, { role: "status" }, h("i.dot"), text),
    h("p.about", !state.trouble && about.map((fact, index) => [index > 0 && " · ", h("span", fact)])),
  );
}

function tabs(current) {
  const shown = PAGES.filter((page) => page === current || (page.shown?.() ?? true));
  const tab = (page) =>
    h("a", { key: page.name, href: link(page.name), "aria-current": page === current && "page" }, page.title);
  return shown.length > 1 && h("nav", { "aria-label": "Pages" }, shown.map(tab));
}

function overview() {
  const sections = [workersView(), routesView(), scriptsView()];
  if (state.status.workers.length > LONG_TABLE) sections.push(sections.shift());
  const problems = problemsView(state.status.problems);
  return [
    problems && h("section", { key: "problems", "aria-label": "Problems" }, problems),
    recentRestartsView(),
    sections,
  ];
}

// Over the panel too, which on a phone is all that shows.
function staleView() {
  if (!state.trouble) return null;
  const time = state.status?.time;
  return h(
    "p.banner.bad",
    h("b", state.trouble),
    time && [" ", h("span", `This is how things stood at ${moment(time)} ${zone(time)}.`), " "],
    state.signedOut && h("button", { onclick: () => location.reload() }, "Sign in"),
  );
}

function views() {
  if (!state.status) return [state.signedOut ? signInView() : staleView()];
  const { page: name, parameters } = place();
  const page = PAGES.find((one) => one.name === name) ?? PAGES[0];
  const [tone, text] = verdict(page);
  document.title = `${state.status.name}: ${text}`;
  // The parameter that was added last wins, so closing one panel uncovers the one that led to it.
  const open = Object.keys(parameters).findLast((key) => Object.hasOwn(PANELS, key));
  return [
    staleView(),
    h("main", header(tone, text, tabs(page)), h("div.page", { key: page.name }, page.view(parameters))),
    open && PANELS[open](parameters[open]),
    noticesView(),
  ];
}

function draw() {
  const root = document.getElementById("page");
  root.classList.toggle("stale", Boolean(state.trouble));
  keepingFocus(() => patch(root, views().filter(Boolean)));
}

async function keepLive() {
  let last = -Infinity;
  for (;;) {
    if (!document.hidden || performance.now() - last > HIDDEN_REFRESH_MS) {
      await refresh();
      last = performance.now();
    }
    if (state.signedOut && !state.status) return document.getElementById("token").focus(); // in the sign-in form
    await new Promise((wake) => {
      setTimeout(wake, REFRESH_MS);
      document.onvisibilitychange = wake;
    });
  }
}

onChange(draw);
addEventListener("hashchange", () => change({}));
beginVisit().finally(keepLive);
