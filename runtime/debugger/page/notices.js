// What the user should know besides the hits: a failure, a job that was refused, or a run in vain.

import { ask } from "./api.js";
import { button, complain, make, part, refill } from "./dom.js";
import { count, sentence } from "./format.js";
import { isLive } from "./ranks.js";

/** @param {State} state */
function failure({ ranks, firstFailure }) {
  const first = ranks.find((it) => it.rank === firstFailure);
  if (!first) return "";
  const when = `in step ${count(first.step)}`;
  const process = first.pid ? ` (pid ${first.pid}${first.host && ` on ${first.host}`})` : "";
  return first.presence === "lost"
    ? `Rank ${first.rank}${process} was killed, crashed or was cut off ${when}.`
    : sentence(`Rank ${first.rank}${process} failed ${when}: ${first.trouble}`);
}

/** @param {State} state */
function advice({ ranks, goal, watchpoints, wasWatched, hits }) {
  if (!ranks.length || hits.count || goal === "exit") return "";
  const hasWatchpoints = Object.keys(watchpoints).length > 0;
  if (ranks.some(isLive)) {
    return goal === "run" && !hasWatchpoints
      ? "No watchpoint is set, so nothing is checked and nothing will pause the job. Add one now."
      : "";
  }
  if (wasWatched) return "";
  const remedy = hasWatchpoints ? "Start the job again" : "Add one and start the job again";
  return `The job ran with no watchpoint, so nothing was checked. ${remedy}: watchpoints stay for the next job.`;
}

/** @param {Refusal} refusal */
function refusal({ who, reason, count: times, time }) {
  const processes = times > 1 ? ` (${count(times)} processes)` : "";
  const when = new Date(1000 * time).toLocaleTimeString();
  return sentence(
    `Refused at ${when}: ${who}${processes} went on without the debugger, since ${reason}`,
  );
}

/** @param {State} state */
export function showNotices(state) {
  const failed = failure(state);
  const notes = [state.notice, advice(state), ...state.refusals.map(refusal)].filter(Boolean);
  refill(part("notices"), [failed, notes], () => [
    failed && make("p", "failure", failed),
    ...notes.map((text) => make("p", {}, text)),
    state.refusals.length > 0 &&
      button("quiet", () => ask("clear-refusals").catch(complain), "Dismiss refusals"),
  ]);
}
