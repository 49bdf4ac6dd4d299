// Every instance on the bus, and its problems.

import { h, stateWord } from "./dom.js";
import { census, dotted, plural, roughly } from "./format.js";
import { readingNote } from "./panel.js";
import { problemsView, verdictOn } from "./problems.js";
import { read, secondsSince, state } from "./store.js";

const instances = () => read("admin/instances", { every: 3 });

// An older MOP lists no problems.
function verdictOf({ state: phase, problems, healthy }) {
  if (problems?.length) return [verdictOn(problems)[0], plural(problems.length, "problem")];
  if (phase !== "RUNNING") return ["busy", phase.toLowerCase()];
  return healthy ? ["good", "well"] : ["bad", "unhealthy"];
}

function instanceView(status) {
  const [[tone, text], own] = [verdictOf(status), status.instance === state.status.instance];
  const about = [census(status.workers), `up ${roughly(status.uptime_seconds)}`, `pid ${status.pid}`];
  return h(
    "article.instance",
    { key: status.instance },
    h(
      "div.heading",
      h("strong", status.host),
      h("code.muted", status.instance),
      stateWord(tone, text),
      h("span.aside", own ? "this one" : `heard ${roughly(Math.round(secondsSince(status.time)))} ago`),
    ),
    h("p.muted", dotted(about), !status.problems && " · its MOP is too old to list problems"),
    problemsView(status.problems ?? [], { now: status.time, linked: own }),
  );
}

export const instancesPage = {
  name: "instances",
  title: "Instances",
  shown: () => state.status.bus.engine === "redis",
  verdict() {
    const { data, error } = instances();
    if (error) return ["bad", "The other instances are out of sight"];
    const tones = (data ?? [state.status]).map((status) => verdictOf(status)[0]);
    const unwell = tones.filter((tone) => tone === "bad" || tone === "warn");
    if (!unwell.length) return null;
    const text = `${unwell.length} of ${plural(tones.length, "instance")} need${unwell.length === 1 ? "s" : ""} attention`;
    return [unwell.includes("bad") ? "bad" : "warn", text];
  },
  view() {
    const reading = instances();
    const others = reading.error ? [] : (reading.data?.slice(1) ?? []);
    return h(
      "section",
      h("div.title", h("h2", "Instances")),
      readingNote({ ...reading, data: reading.error ? undefined : reading.data }),
      h("div.panel", [state.status, ...others].map(instanceView)),
    );
  },
};
