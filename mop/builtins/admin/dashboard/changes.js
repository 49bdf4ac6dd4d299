// Changes that the reader asks for: each is made once, and its outcome is told in words.

import { h, patch } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { ask } from "./requests.js";
import { change, refresh, state } from "./store.js";

const REPEAT_MS = 700;

// "Could not stop w: ...", but with no answer nobody knows that.
export function failureNote(error, failure) {
  if (!error.isOpen) return { text: [failure, error.message].filter(Boolean).join(": "), tone: "bad" };
  const attempt = failure.replace(/^Could not (.*)/s, "Asked to $1");
  const why = error.message.split("\n")[0].replace(/\.$/, "");
  const text = `${why}, so this may or may not have happened. Check before you repeat it.`;
  return { text: [attempt, text].filter(Boolean).join(": "), tone: "warn" };
}

// `success` is a text, a notice ({ text, tone, link }), or a function from the answer to either, which may be
// async. `failure` goes before an error's message, as in "Could not retry a1", or is such a function of the error.
// Gives the answer, or undefined.
export async function perform(key, success, path, body = {}, failure = "") {
  if (state.pending.has(key)) return undefined;
  state.pending.add(key);
  dismiss(key);
  let answer, outcome;
  try {
    answer = await ask(path, body);
    outcome = typeof success === "function" ? await success(answer) : success;
  } catch (error) {
    outcome = typeof failure === "function" ? failure(error) : failureNote(error, failure);
  }
  if (outcome) notify(key, typeof outcome === "string" ? { text: outcome } : outcome);
  await refresh({ all: true });
  state.pending.delete(key);
  change({});
  return answer;
}

// Idle while the change with its key is under way, or MOP is away. Unlike `disabled`, this keeps the focus.
// With no `act`, it submits its form.
export function button(label, key, act, attributes = {}) {
  const idle = state.pending.has(key) || Boolean(state.trouble);
  const onclick = (event) => {
    event.stopPropagation();
    if (idle || act) event.preventDefault();
    if (!idle) act?.(event);
  };
  const type = act ? "button" : "submit";
  return h("button", { type, onclick, "aria-disabled": idle && "true", ...attributes }, label);
}

// await confirmed("Retry 300 failed runs?", "Retry 300 runs", "Each goes on from the step that failed.")
export function confirmed(question, verb, detail) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.ariaLabel = question;
  patch(dialog, [
    h("h2", question),
    h("p.muted", detail),
    h(
      "div.buttons",
      h("button", { onclick: () => dialog.close(), autofocus: true }, "Go back"),
      h("button.primary", { onclick: () => dialog.close("yes") }, verb),
    ),
  ]);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

// The second click of a double click would press a button again, or whatever has taken its place.
// So would a second Enter or space, which the browser turns into a click with no count.
let beganOnButton = false;
let keyedAt = -Infinity;
function isKeyedAgain(event) {
  const before = keyedAt;
  keyedAt = event.timeStamp;
  return keyedAt - before < REPEAT_MS;
}
function moveOn(event) {
  if (event.key !== "Enter" && event.key !== " ") keyedAt = -Infinity;
}
for (const type of ["keydown", "input", "pointerdown"]) addEventListener(type, moveOn, true);

function dropRepeats(event) {
  const onButton = Boolean(event.target.closest?.("button"));
  if (event.type === "click" && event.detail <= 1) beganOnButton = onButton;
  const repeated =
    event.type === "click"
      ? (event.detail > 1 && (onButton || beganOnButton)) || (!event.detail && onButton && isKeyedAgain(event))
      : event.repeat && event.key === "Enter" && !event.target.matches("textarea");
  if (!repeated) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", dropRepeats, true);
addEventListener("keydown", dropRepeats, true);
