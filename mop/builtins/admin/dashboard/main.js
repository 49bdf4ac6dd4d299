// The page as a whole, and the loop that keeps it live.

import { attentionView, findings } from "./attention.js";
import { detailView } from "./detail.js";
import { h, patch } from "./dom.js";
import { duration, plural } from "./format.js";
import { routesView } from "./routes.js";
import { scriptsView } from "./scripts.js";
import { onChange, refresh, select, state } from "./store.js";
import { workersView } from "./workers.js";

const REFRESH_MS = 1000;
const LONG_TABLE = 20; // would push all else out of sight, so it goes last

function verdict(found) {
  const { state: phase, workers } = state.status;
  const present = found.filter((one) => one.tone !== "past");
  if (state.trouble) return ["bad", state.trouble];
  if (phase === "STARTING")
    return [
      "busy",
      `Starting: ${workers.filter((replica) => replica.state !== "starting").length} of ${plural(workers.length, "replica")} up`,
    ];
  if (phase !== "RUNNING")
    return [phase === "ERROR" ? "bad" : "busy", phase === "ERROR" ? "Stopping after an error" : "Stopping"];
  if (present.length)
    return [present[0].tone, `${plural(present.length, "problem")} need${present.length === 1 ? "s" : ""} attention`];
  return ["good", "All is well"];
}

function header(tone, text) {
  const { name, state: phase, host, pid, uptime_seconds: uptime, workers } = state.status;
  const well = workers.filter((replica) => replica.healthy).length;
  const stale = state.trouble && `last heard at ${new Date(state.status.time).toLocaleTimeString()}`;
  const about = [
    `${well} of ${plural(workers.length, "replica")} well`,
    `up ${duration(Math.max(1, uptime))}`,
    `${host}, pid ${pid}`,
  ];
  return h(
    "header.top",
    { key: "top" },
    h("div.identity", h("img", { src: "assets/icon.svg", alt: "MOP" }), h("h1", name), h("span.tag.off", phase)),
    h(`p.verdict.${tone}`, { role: "status" }, h("i.dot"), text),
    h("p.about", stale || about.join(" · ")),
  );
}

function draw() {
  const page = document.getElementById("page");
  if (!state.status) return patch(page, [h("p.empty", state.trouble ?? "")]);
  const found = findings();
  const [tone, text] = verdict(found);
  document.title = `${state.status.name}: ${text}`;
  const sections = [workersView(), routesView(), scriptsView()];
  if (state.status.workers.length > LONG_TABLE) sections.push(sections.shift());
  const main = h(
    "main",
    { key: "main", class: state.trouble && "stale" },
    header(tone, text),
    attentionView(found),
    sections,
  );
  const notice =
    state.notice && h(`p.notice.${state.notice.tone}`, { key: "notice", role: "alert" }, state.notice.text);
  patch(page, [main, detailView(), notice].filter(Boolean));
}

// A worker's name has no slash, so "#/..." is free for places on the page.
function followAddress() {
  select(location.hash.startsWith("#/") ? null : new URLSearchParams(`name=${location.hash.slice(1)}`).get("name"));
}

async function keepLive() {
  if (!document.hidden || !state.status) await refresh();
  setTimeout(keepLive, REFRESH_MS);
}

onChange(draw);
addEventListener("hashchange", followAddress);
addEventListener("keydown", (event) => event.key === "Escape" && state.detail && (location.hash = "#/"));
keepLive();
followAddress();
