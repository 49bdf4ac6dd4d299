// Looks inside a worker as it runs: its stacks at one moment, or where its time goes.

import { button, perform } from "./changes.js";
import { h } from "./dom.js";
import { duration, moment, plural } from "./format.js";
import { ask, workerPath } from "./requests.js";
import { lineView, stackView } from "./stacks.js";
import { change, onRestart, state } from "./store.js";

const PROFILE_SECONDS = 5;
const MOST_LINES = 5;
const DRAWN = ["svg", "g", "rect", "text", "title"];

// The latest look at each worker.
const looks = new Map();
onRestart(() => looks.clear());

async function takeStacks(name) {
  const key = `look ${name}`;
  state.pending.add(key);
  change({});
  const found = await ask(workerPath(name, "stacks")).then(
    (stacks) => ({ stacks }),
    (error) => ({ error }),
  );
  looks.set(name, { ...found, time: state.status.time });
  state.pending.delete(key);
  change({});
}

async function takeProfile(name, replicas) {
  const [time, pids] = [state.status.time, replicas.map((replica) => replica.pid).filter(Boolean)];
  const keep = (found) => void looks.set(name, { ...found, time, pids });
  const path = workerPath(name, `profile?seconds=${PROFILE_SECONDS}`);
  await perform(
    `profile ${name}`,
    (profile) => keep({ profile, graph: graphOf(profile) }),
    path,
    {},
    (error) => keep({ error }),
  );
}

function graphOf({ flame_graph: text }) {
  const viewOf = (node) => {
    if (node.nodeType === Node.TEXT_NODE) return node.data;
    if (!DRAWN.includes(node.localName)) return null;
    const attributes = [...node.attributes].filter(({ name }) => !/^(on|xmlns|style)/.test(name));
    return h(
      node.localName,
      Object.fromEntries(attributes.map(({ name, value }) => [name, value])),
      [...node.childNodes].map(viewOf),
    );
  };
  return text && viewOf(new DOMParser().parseFromString(text, "image/svg+xml").documentElement);
}

function stacksView({ stacks, time }, replicas) {
  const view = ({ replica, pid, stack, line }) => {
    const alive = pid && replicas.some((one) => one.pid === pid);
    return h(
      "div",
      { key: replica },
      h("h4", `Replica ${replica}`, pid && `, pid ${pid}`, `, at ${moment(time)}`),
      alive
        ? stackView(stack || "It gave no stacks.", line)
        : h("p.muted", pid ? "That process has ended." : "It had no process."),
    );
  };
  return stacks.map(view);
}

function profileView({ profile, graph, time, pids }, replicas) {
  const ended = pids.some((pid) => !replicas.some((replica) => replica.pid === pid));
  const hot = (line) => h("li", h("b", `${Math.round(line.percent)}%`), lineView(line));
  const lines = profile.own_lines.length ? profile.own_lines : profile.lines;
  return [
    h(
      "h4",
      `${plural(profile.samples, "sample")} in ${duration(profile.seconds)} from ${moment(time)}`,
      ended && ", of a process that has since ended",
    ),
    !profile.samples && h("p", "It was idle throughout."),
    profile.notes.map((note) => h("p.muted", note)),
    h("ol.hot", lines.slice(0, MOST_LINES).map(hot)),
    graph && h("div.flames", { tabindex: 0 }, graph),
  ];
}

export function looksView(name, replicas) {
  const look = looks.get(name);
  if (!look && !replicas.some((replica) => replica.pid)) return null;
  const sampling = state.pending.has(`profile ${name}`);
  return h(
    "section",
    { key: "looks" },
    h(
      "div.title",
      h("h3", "Inside"),
      h(
        "div.buttons",
        button("Live stacks", `look ${name}`, () => takeStacks(name)),
        button(sampling ? `Sampling for ${PROFILE_SECONDS}s…` : "Flame graph", `profile ${name}`, () =>
          takeProfile(name, replicas),
        ),
      ),
    ),
    look?.error && h("p.problem", look.error.message),
    look?.stacks && stacksView(look, replicas),
    look?.profile && profileView(look, replicas),
  );
}
