// Exchanges the token for a key, and keeps that. Not in a cookie, which would also go to this host's other ports.

import { h } from "./dom.js";
import { KEY, NOT_ANSWERING } from "./requests.js";
import { change } from "./store.js";

const LAST_VISIT = `${KEY} seen`;
const KEY_LASTS_MS = 30 * 86_400_000;
let problem = null;

async function signIn(typed) {
  try {
    const response = await fetch("dashboard", { method: "POST", body: typed });
    if (response.ok) localStorage.setItem(KEY, (await response.json()).key);
    problem = response.ok ? null : response.status === 401 ? "That is not the token." : NOT_ANSWERING;
  } catch {
    problem = NOT_ANSWERING;
  }
}

export async function beginVisit() {
  const { origin, pathname, search, hash } = location;
  history.replaceState(null, "", origin + pathname + hash);
  if (Date.now() - localStorage.getItem(LAST_VISIT) > KEY_LASTS_MS) localStorage.removeItem(KEY);
  localStorage.setItem(LAST_VISIT, Date.now());
  if (new URLSearchParams(search).has("token")) await signIn(search);
}

async function onsubmit(event) {
  event.preventDefault();
  await signIn(event.target.token.value);
  if (problem) change({});
  else location.reload();
}

export function signInView() {
  const help = ["Paste the token, or the whole address that ", h("code", "mop dashboard"), " prints."];
  return h(
    "form.signin.panel",
    { onsubmit },
    h("div.identity", h("img", { src: "assets/icon.svg", alt: "" }), h("h1", "Sign in to MOP")),
    h("label.muted", { for: "token" }, help),
    h("input", { id: "token", type: "password", autocomplete: "current-password", required: true }),
    problem && h("p.problem", { role: "alert" }, problem),
    h("button.primary", "Sign in"),
  );
}
