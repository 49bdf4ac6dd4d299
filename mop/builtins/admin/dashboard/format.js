// Figures as short text.

export function duration(seconds) {
  if (seconds < 0.001) return seconds > 0 ? "<1ms" : "0s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 9.95) return `${+seconds.toFixed(1)}s`;
  const whole = Math.round(seconds);
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  const largest = parts.findIndex(([amount]) => amount >= 1);
  const shown = parts.slice(largest, largest + 2).filter(([amount]) => amount >= 1);
  return shown.map(([amount, unit]) => Math.floor(amount) + unit).join(" ");
}

// For an age or a wait: never under a second.
export const roughly = (seconds) => duration(Math.max(1, seconds));

// Those that are not empty, on one line.
export const dotted = (facts) => facts.filter(Boolean).join(" · ");

export function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export function count(number) {
  return number < 100_000 ? number.toLocaleString("en") : compact.format(number);
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

// In the application's zone, as in its log.
export function clock(time) {
  return time.slice(11, 19);
}

// "UTC+01:00"
export const zone = (time) => `UTC${time.match(/[+-](?!00:00)\d\d:\d\d$/)?.[0] ?? ""}`;

const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");

export function moment(time) {
  const [year, month, day] = time.slice(0, 10).split("-").map(Number);
  return `${day} ${MONTHS[month - 1]}${year === new Date().getFullYear() ? "" : ` ${year}`} ${clock(time)}`;
}

// For a sentence that has times in it.
export const withMoments = (text) => text.replace(/\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)/g, moment);

// "5 running, 1 stopped"
export function census(replicas) {
  const states = Map.groupBy(replicas, (replica) => (replica.state === "busy" ? "running" : replica.state));
  return [...states].map(([name, some]) => `${count(some.length)} ${name}`).join(", ") || "no replicas";
}

export function value(anything) {
  return typeof anything === "string" ? anything : JSON.stringify(anything);
}
