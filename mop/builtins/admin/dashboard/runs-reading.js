// Reads runs. On RabbitMQ that can take a scan of the failed runs, so a slow reading is repeated seldom.

import { h } from "./dom.js";
import { clock } from "./format.js";
import { ask, NOT_ANSWERING } from "./requests.js";
import { read, secondsSince, state } from "./store.js";

const SECONDS_BETWEEN_SCANS = 5;
const REST_AFTER_A_READING = 10; // times as long as it took
const OLD_SECONDS = 10;
const QUICK_SECONDS = 0.3;

export const isShared = () => state.status.broker.engine === "rabbitmq";

// As a POST, which has room for long ids and no time limit.
export async function inquire(path, body) {
  try {
    return await ask(path, body);
  } catch (error) {
    throw error.status ? error : new Error(NOT_ANSWERING);
  }
}

export const ageView = ({ time }) => secondsSince(time) > OLD_SECONDS && h("span", `as of ${clock(time)}`);

// As `read`, but `get` does the asking, and `isScan` says of its data whether that took a scan.
export function readRuns(key, get, isScan) {
  const reading = read(key, {
    async get(reading) {
      const [began, { time }] = [performance.now(), state.status];
      const data = await get(reading);
      const seconds = (performance.now() - began) / 1000;
      const usual = Math.min(seconds, reading.seconds ?? 0); // one slow answer may be bad luck
      const rest = Math.max(isScan(data) ? SECONDS_BETWEEN_SCANS : 0, usual * REST_AFTER_A_READING);
      Object.assign(reading, { time, seconds, due: began + rest * 1000 });
      return data;
    },
  });
  const failed = Object.values(state.status.steps).map((step) => step.failed);
  if (String(failed) !== String(reading.failed ?? failed) && !(reading.seconds > QUICK_SECONDS)) reading.due = 0;
  return Object.assign(reading, { failed });
}
