// Requests to the admin server. Whatever goes wrong becomes an error whose message is a sentence.

const READ_TIMEOUT_MS = 10_000;
export const NOT_ANSWERING = "MOP is not answering.";
// Where the sign-in's key is stored. A proxy may serve several instances, each under a prefix.
export const KEY = `mop ${location.pathname}`;

export const workerPath = (name, what) => `admin/workers/${encodeURIComponent(name)}/${what}`;

// A JavaScript number would round a 64-bit id.
function keepDigits(key, value, context) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && context ? JSON.rawJSON(context.source) : value;
}

// With a body it is a POST, which may take as long as it needs.
// An error that `isOpen` does not tell whether the request was carried out.
export async function ask(path, body) {
  const options = body
    ? { method: "POST", body: JSON.stringify(body) }
    : { signal: AbortSignal.timeout(READ_TIMEOUT_MS) };
  let response, answer;
  try {
    response = await fetch(path, { ...options, headers: { "x-mop-access-key": localStorage.getItem(KEY) ?? "" } });
    answer = JSON.parse(await response.text(), keepDigits);
  } catch {
    // No answer, or a proxy's own page of error.
    if (response?.status === 413) throw new Error("That is too large to send.");
    throw Object.assign(new Error(body ? "MOP did not answer." : NOT_ANSWERING), { isOpen: true });
  }
  if (response.ok) return answer;
  const message = response.status === 401 ? "You are signed out." : answer.error;
  const isOpen = response.status === 504 || answer.unanswered || answer.cut_short;
  throw Object.assign(new Error(message), { status: response.status, answer, isOpen });
}
