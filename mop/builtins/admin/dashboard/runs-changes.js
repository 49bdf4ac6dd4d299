// Retrying, discarding and cancelling runs, and the words for what has become of one.

import { button, confirmed, perform } from "./changes.js";
import { stateWord } from "./dom.js";
import { count, plural } from "./format.js";
import { link, linkHere } from "./navigation.js";
import { dismiss } from "./notices.js";
import { secondsSince } from "./store.js";

const MOST_REMEMBERED = 1000;
const TONES = { running: "busy", done: "good", failed: "bad", cancelled: "off" };

const deeds = new Map(); // by id, what the reader last did to a run, and when it had ended then

function remember(runs, deed) {
  for (const { id, ended } of runs) deeds.set(id, { deed, ended });
  for (const id of [...deeds.keys()].slice(0, -MOST_REMEMBERED)) deeds.delete(id);
}

export const isPart = (run) => run.id.includes("@@") && run.id.endsWith("]");

// With `isGone`, MOP no longer knows it.
export function stateView({ id, status, ended, error, held_until: until, isGone }) {
  const last = deeds.get(id);
  let [word, tone] = [status, TONES[status]];
  if (isGone) [word, tone] = [last?.deed ?? "gone", "off"];
  else if (status === "failed" && last?.deed === "retried" && last.ended !== ended) {
    word = "failed again";
    if (!last.isSeen) setTimeout(() => [`run ${id}`, "all runs"].forEach(dismiss)); // "Retrying" is over
    last.isSeen = true;
  } else if (status === "running" && error) [word, tone] = ["retrying", "warn"];
  else if (until && secondsSince(until) < 0) [word, tone] = ["held", "off"];
  return stateWord(tone, word);
}

export function whyGone(id) {
  const reasons = {
    discarded: "It was discarded.",
    retried: "It is running again. Only the instance that started it can tell how it ends, unless it fails.",
  };
  return reasons[deeds.get(id)?.deed] ?? "It was discarded, retried by another instance, or has passed its retention.";
}

function retry(run) {
  const told = () => {
    remember([run], "retried");
    return { text: `Retrying ${run.id}`, link: linkHere({ run: run.id }) };
  };
  return perform(`run ${run.id}`, told, "admin/runs/retry", { id: run.id }, `Could not retry ${run.id}`);
}

async function discard(run) {
  const told = () => {
    remember([run], "discarded");
    return `Discarded ${run.id}`;
  };
  if (await confirmed(`Discard ${run.id}?`, "Discard it", "It is deleted for good, with its payload."))
    await perform(`run ${run.id}`, told, "admin/runs/discard", { id: run.id }, `Could not discard ${run.id}`);
}

async function cancel({ id }) {
  const told = ({ cancelled }) => (cancelled ? `Cancelled ${id}` : { text: `${id} had ended already`, tone: "warn" });
  if (await confirmed(`Cancel ${id}?`, "Cancel the run", "No further step begins, and it cannot be retried."))
    await perform(`run ${id}`, told, "admin/runs/cancel", { id }, `Could not cancel ${id}`);
}

// A part is retried and cancelled with its run. One that the run has tolerated can only be discarded.
export function buttonsOf(run) {
  const one = (label, act) => button(label, `run ${run.id}`, () => act(run), { key: label });
  if (run.isGone) return [];
  if (run.status === "failed") return [!isPart(run) && one("Retry", retry), !run.is_held && one("Discard", discard)];
  return [run.status === "running" && !isPart(run) && one("Cancel", cancel)];
}

// `shown` are the rows in sight.
export function buttonsForAll({ runs, tolerated }, shown) {
  const retryAll = async () => {
    const detail = "Each goes on from the step that failed, with all its attempts anew.";
    const told = ({ retried }) => {
      remember(
        shown.filter((run) => run.status === "failed" && !isPart(run)),
        "retried",
      );
      return { text: `Retrying ${plural(retried, "run")}`, link: link("runs", { status: "running" }) };
    };
    if (await confirmed(`Retry ${plural(runs, "failed run")}?`, `Retry ${plural(runs, "run")}`, detail))
      await perform("all runs", told, "admin/runs/retry?all=true", {}, "Could not retry them all");
  };
  const discardAll = async () => {
    const what = plural(tolerated, "tolerated part");
    const told = ({ discarded }) => {
      remember(shown.filter(isPart), "discarded");
      return `Discarded ${plural(discarded, "tolerated part")}`;
    };
    if (
      await confirmed(`Discard ${what}?`, "Discard them", "Their runs went on without them. They are deleted for good.")
    )
      await perform("all runs", told, "admin/runs/discard?tolerated=true", {}, "Could not discard them");
  };
  return [
    tolerated > 0 && button(`Discard ${count(tolerated)} tolerated`, "all runs", discardAll, { key: "discard" }),
    runs > 0 && button(`Retry all ${count(runs)}`, "all runs", retryAll, { key: "retry" }),
  ];
}
