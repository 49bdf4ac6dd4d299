// The buttons that change a worker.

import { button, confirmed, failureNote, perform } from "./changes.js";
import { h } from "./dom.js";
import { duration, plural } from "./format.js";
import { link } from "./navigation.js";
import { workerPath } from "./requests.js";
import { state } from "./store.js";

const BUILT_IN = ["admin", "http", "scripts"];
const DOWN = ["stopped", "completed", "failed"];

// What was interrupted or killed on the way belongs to the outcome.
const told =
  (text) =>
  ({ harms }) =>
    harms ? { text: [`${text}, but:`, ...harms].join("\n"), tone: "warn" } : text;

// Lines past the first are the worker's last words, which its panel has. Those of a refused restart are not there.
const failed = (name, failure) => (error) => {
  const note = failureNote(error, failure);
  const text = error.answer?.not_restarted ? note.text : note.text.split("\n")[0];
  return { ...note, text, link: link("", { worker: name }) };
};

const askedAt = new Map(); // by worker, when Run now was last pressed

// A cycle cannot begin while each replica is in a call from before it was asked for.
function runningLabel(name, replicas) {
  const waited = (performance.now() - askedAt.get(name)) / 1000;
  const isHeldUp = (replica) => replica.state === "backoff" || replica.call_age_seconds > waited;
  return replicas.every(isHeldUp) ? "Waiting its turn…" : "Running…";
}

function runNow(name) {
  const began = performance.now();
  askedAt.set(name, began);
  const outcome = (answer) => told(`${name} ran a cycle in ${duration((performance.now() - began) / 1000)}`)(answer);
  perform(`run ${name}`, outcome, workerPath(name, "trigger?wait=true"), {}, failed(name, name));
}

async function restart(name) {
  const builtIn = BUILT_IN.includes(name);
  if (builtIn && !(await confirmed(`Restart ${name}?`, "Restart", "It is built in, and may be away for a moment.")))
    return;
  const outcome = told(name === "admin" ? "admin is restarting" : `Restarted ${name}`);
  const path = workerPath(name, `restart?force=${builtIn}`);
  perform(`restart ${name}`, outcome, path, {}, failed(name, `Could not restart ${name}`));
}

async function stop(name, replicas) {
  const until = "until you start it or MOP restarts";
  const detail = `It has ${plural(replicas.length, "replica")}, and does no work ${until}.`;
  if (await confirmed(`Stop ${name}?`, "Stop", detail))
    perform(`stop ${name}`, told(`Stopped ${name}`), workerPath(name, "stop"), {}, `Could not stop ${name}`);
}

function start(name) {
  const failure = failed(name, `Could not start ${name}`);
  perform(`start ${name}`, told(`Started ${name}`), workerPath(name, "start"), {}, failure);
}

async function scale(name, replicas) {
  if (replicas === 0 && !(await confirmed(`Scale ${name} to 0?`, "Scale to 0", "It will do no work."))) return;
  const text =
    replicas === "auto" ? `${name} follows its work again` : `Scaled ${name} to ${plural(replicas, "replica")}`;
  const failure = failed(name, `Could not scale ${name}`);
  await perform(`scale ${name}`, told(text), workerPath(name, "scale"), { replicas }, failure);
}

export function buttonsView(name, replicas) {
  const control = (verb, label, meanwhile, act) =>
    button(state.pending.has(`${verb} ${name}`) ? meanwhile : label, `${verb} ${name}`, () => act(name, replicas), {
      key: verb === "start" ? "stop" : verb, // one gives way to the other, and keeps the focus
    });
  const every = (...states) => replicas.every((replica) => states.includes(replica.state));
  const asleep = !replicas.length && state.status.autoscaling[name]?.pinned === false;
  const hasCycles = replicas.some((replica) => replica.has_cycles);
  // A job that has ended is run again, whereas a program that has ended is started.
  const down = hasCycles ? every("stopped") : every(...DOWN);
  const starts = state.pending.has(`start ${name}`) || (down && !asleep && !state.pending.has(`stop ${name}`));
  if (!replicas.length && !asleep) return [];
  return [
    hasCycles && !every("stopped", "disabled") && control("run", "Run now", runningLabel(name, replicas), runNow),
    !every(...DOWN) && control("restart", "Restart", "Restarting…", restart),
    name !== "admin" &&
      (starts ? control("start", "Start", "Starting…", start) : control("stop", "Stop", "Stopping…", stop)),
  ];
}

export function scaleView(name, replicas) {
  if (name === "admin" || name === "scripts") return null;
  const range = state.status.autoscaling[name];
  const onsubmit = (event) => {
    event.preventDefault();
    scale(name, event.target.elements.replicas.valueAsNumber).then(() => event.target.reset());
  };
  const attributes = { name: "replicas", type: "number", min: 0, required: true, value: replicas.length };
  return h(
    "form.scale",
    { onsubmit },
    range && h("span.muted", range.pinned ? "pinned" : `from ${range.min} to ${range.max}, by its work`),
    range?.pinned && button("Release", `scale ${name}`, () => scale(name, "auto"), { key: "release" }),
    h("input", { ...attributes, "aria-label": "Replicas" }),
    button("Scale", `scale ${name}`),
  );
}
