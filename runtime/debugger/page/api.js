// Requests to the server.

/** The token comes in the link's fragment, which no server sees, and leaves the address bar. */
function token() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    sessionStorage.setItem("token", given);
    history.replaceState(null, "", location.pathname);
  }
  return sessionStorage.getItem("token");
}

/** The request was about what the server no longer has. The page is about to catch up. */
export class Outdated extends Error {}

/** What is on show, which every request names. @type {Seen | null} */
let seen = null;

export const onShow = () => seen;

/** @param {State} state */
export function follow({ run, job, pausedBy }) {
  seen = { run, job, hit: pausedBy?.id ?? null };
}

/**
 * @param {string} call
 * @param {unknown} body
 * @param {AbortSignal} [signal]
 * @param {Seen | null} [about] what was on show when the user asked
 */
export async function request(call, body, signal, about = seen) {
  const headers = new Headers({ "Content-Type": "application/json" });
  const secret = token();
  if (secret) headers.set("Authorization", `Bearer ${secret}`);
  if (about) headers.set("Rankwise-Seen", JSON.stringify(about));
  const sent = fetch(`api/${call}`, {
    method: "POST",
    headers,
    body: JSON.stringify(body),
    signal,
  });
  const response = await sent.catch(() => {
    throw new Error("the debugger's server does not answer");
  });
  if (response.status === 409) throw new Outdated(await response.text());
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/**
 * @param {string} call
 * @param {unknown} [body]
 * @param {AbortSignal} [signal]
 */
export async function ask(call, body = {}, signal = undefined) {
  const job = seen?.job;
  const answer = await (await request(call, body, signal)).json();
  if (job !== seen?.job) throw new Outdated("another job has attached");
  return answer;
}

/** Makes a function that gives a new signal, and aborts the one that it gave before. */
export function latestOnly() {
  let controller = new AbortController();
  return () => {
    controller.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
