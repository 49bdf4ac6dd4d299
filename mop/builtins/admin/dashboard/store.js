// What the page knows, and the requests that keep it current.

import { ask, NOT_ANSWERING } from "./requests.js";

const PATIENCE_MS = 2000;
const NO_CHARTS = { round: 0, interval: 5, kept: 120 };

export const state = {
  status: null,
  trouble: null, // why the status may be stale
  signedOut: false,
  samples: new Map(),
  charts: NO_CHARTS,
  pending: new Set(), // the keys of changes under way
};

const readings = new Map();
const restartListeners = [];
let draw = () => {};
let latestRefresh = 0;

export function onChange(callback) {
  draw = callback;
}

// For forgetting what belonged to the MOP before this one.
export function onRestart(callback) {
  restartListeners.push(callback);
}

export function change(values) {
  Object.assign(state, values);
  for (const reading of readings.values()) reading.wanted = false;
  draw();
  for (const [path, reading] of readings) if (!reading.wanted) readings.delete(path);
}

export const idOf = (replica) => `${replica.name}.${replica.replica}`;

// By the application's clock, since the browser's may be wrong.
export const secondsSince = (time) => (Date.parse(state.status.time) - Date.parse(time)) / 1000;

// For views: gives { data, error }, both undefined at first. While a view keeps asking for the path, it is read
// again every so many seconds, when `version` differs, and after each change. With an error, the data is stale.
export function read(path, { every = 1, version, get = () => ask(path) } = {}) {
  const isNew = !readings.has(path);
  if (isNew) readings.set(path, { turn: 0 });
  const reading = readings.get(path);
  const outdated = reading.version !== version;
  Object.assign(reading, { wanted: true, every, version, get });
  if (isNew) load(path, reading);
  else if (outdated) reading.due = 0;
  return reading;
}

async function load(path, reading) {
  const turn = ++reading.turn;
  Object.assign(reading, { loading: true, due: performance.now() + (reading.every - 0.5) * 1000 });
  const found = await reading.get(reading).then(
    (data) => ({ data, error: undefined }),
    (error) => ({ error, due: 0 }),
  );
  if (turn !== reading.turn) return;
  Object.assign(reading, found, { loading: false });
  change({});
}

// With `all`, as after a change, every reading is renewed and waited for.
export async function refresh({ all = false } = {}) {
  const turn = ++latestRefresh;
  const update = (values) => turn === latestRefresh && change(values);
  const watchdog = setTimeout(update, PATIENCE_MS, { trouble: NOT_ANSWERING });
  try {
    const status = await ask("admin/workers");
    const restarted = state.status && status.started !== state.status.started;
    const charts = await ask(`admin/samples?after=${restarted ? 0 : state.charts.round}`);
    if (turn === latestRefresh) {
      if (restarted) forget();
      addSamples(charts);
    }
    update({ status, charts, trouble: null, signedOut: false });
  } catch (error) {
    const signedOut = error.status === 401;
    return update({ trouble: signedOut ? error.message : NOT_ANSWERING, signedOut });
  } finally {
    clearTimeout(watchdog);
  }
  const due = [...readings].filter(([, reading]) => all || (!reading.loading && reading.due <= performance.now()));
  const loads = due.map(([path, reading]) => load(path, reading));
  if (all) await Promise.all(loads);
}

function forget() {
  state.samples.clear();
  readings.clear();
  for (const listener of restartListeners) listener();
}

function addSamples({ replicas, kept }) {
  for (const [id, rows] of Object.entries(replicas)) {
    const known = state.samples.get(id) ?? [];
    const fresh = rows
      .map(([round, time, condition, cpu, memory, cycles, errors, restarts]) => ({
        round,
        time,
        condition,
        cpu,
        memory,
        cycles,
        errors,
        restarts,
      }))
      .filter((sample) => sample.round > (known.at(-1)?.round ?? 0));
    state.samples.set(id, [...known, ...fresh].slice(-kept));
  }
}
