// What a parameter's type takes, in words for someone who fills in a form.

// By a word of the annotation: what to type, and its layout if it has one.
const KINDS = [
  [/^(list|tuple|set|frozenset|Sequence)\b/i, 'a list in JSON, such as ["a", "b"] or [1, 2]'],
  [/^(dict|Mapping)\b/i, 'an object in JSON, such as {"a": 1}'],
  [/^datetime$/, "a date and time", "YYYY-MM-DD HH:MM:SS"],
  [/^date$/, "a date", "YYYY-MM-DD"],
  [/^time$/, "a time", "HH:MM:SS"],
  [/^timedelta$/, "a duration, such as 90s or 2h"],
  [/^int$/, "a whole number"],
  [/^(float|Decimal)$/, "a number, such as 12.5"],
  [/^UUID$/, "a UUID"],
];

function kindOf(type) {
  const bare = (type ?? "")
    .replace(/^Optional\[(.*)\]$/, "$1")
    .replace(/ \| None$/, "")
    .replace(/^(\w+\.)+/, "");
  return KINDS.find(([pattern]) => pattern.test(bare)) ?? [];
}

export const layoutOf = (type) => kindOf(type)[2];

// The parameter that the worker refused, if the error is about one, and what to tell of it.
export function refusal(error, action, parameters) {
  const opening = `${action}: `;
  if (error.status !== 400 || !error.message.startsWith(opening)) return null;
  const message = error.message.slice(opening.length);
  const blamed = parameters.find(({ name }) => message.split(/[:.[]/)[0] === name);
  if (!blamed) return null;
  const [, words, layout] = kindOf(blamed.type);
  // The worker's own words say more of a fault inside a list or a record.
  const text =
    words && message.startsWith(`${blamed.name}: `) && !message.includes(" - at `")
      ? `${blamed.name} must be ${words}${layout ? `, as ${layout}` : ""}.`
      : message;
  return { name: blamed.name, text };
}
