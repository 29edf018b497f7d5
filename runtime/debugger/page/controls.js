// The buttons that run and pause all ranks, and the job's state in one line.

import { Outdated, onShow, request } from "./api.js";
import { complain, part, refill, typed } from "./dom.js";
import { enable } from "./focus.js";
import { count, counted, sentence } from "./format.js";
import { isLive } from "./ranks.js";

const steps = typed("steps", HTMLInputElement);

/** Orders go one at a time, so that they arrive as they were given. @type {Promise<unknown>} */
let sent = Promise.resolve();

/** @param {string | {steps: number} | {node: string}} what */
export function order(what) {
  const about = onShow();
  sent = sent
    .then(() => request("order", what, undefined, about))
    .catch((error) => {
      complain(error instanceof Outdated ? `nothing was done, since ${error.message}` : error);
    });
}

/** @type {Record<string, () => unknown>} */
const ACTIONS = {
  run: () => order("run"),
  pause: () => order("pause"),
  step: () => steps.reportValidity() && order({ steps: steps.valueAsNumber }),
  "next-node": () => order({ node: "" }),
  recheck: () => order("recheck"),
  exit: () => confirm("End the job on all ranks?") && order("exit"),
};
for (const [id, action] of Object.entries(ACTIONS)) part(id).onclick = action;
steps.addEventListener("keydown", (event) => {
  if (event.key === "Enter") part("step").click();
});

/**
 * @param {Record<string, boolean>} enabled
 * @param {string} tone
 * @param {string} text
 */
function present(enabled, tone, text) {
  for (const id of Object.keys(ACTIONS)) enable(part(id), Boolean(enabled[id]));
  part("status").dataset.tone = tone;
  refill(part("status"), text, () => [text]);
  document.title = `${text} · rankwise debug`;
}

/** @param {State} state */
const isPaused = ({ goal, ranks }) =>
  goal === "pause" && ranks.some((rank) => rank.presence === "stopped");

/** Whether it takes an order to step. Those that come while it moves wait their turn. @param {State} state */
export const canStep = ({ goal, ranks }) => goal === "pause" && ranks.some(isLive);

/**
 * @param {State} state
 * @returns {[string, string]} a tone and a text
 */
function status({ ranks, goal, lastStep, worldSize, pausedBy, firstFailure }) {
  const live = ranks.filter(isLive);
  const furthest = Math.max(0, ...(live.length ? live : ranks).map((rank) => rank.step));
  const step = count(furthest);
  if (!ranks.length) return ["gone", "Waiting for a job"];
  const culprit = ranks.find((it) => it.rank === firstFailure);
  if (!live.length && culprit) {
    const fate = culprit.presence === "lost" ? "was lost" : "failed";
    const loss = `${fate} in step ${count(culprit.step)}`;
    return ranks.some((it) => it.presence === "finished" && it.step > culprit.step)
      ? ["finished", `The job finished without rank ${culprit.rank}, which ${loss}`]
      : ["failed", `The job failed: rank ${culprit.rank} ${loss}`];
  }
  if (!live.length) {
    return ranks.every((it) => it.presence === "finished")
      ? ["finished", `The job finished, after step ${step}`]
      : ["gone", `The job was ended, in step ${step}`];
  }
  if (goal === "exit") return ["running", "Exiting"];
  const running = live.filter((rank) => rank.presence === "running");
  const last = pausedBy ? 0 : (lastStep ?? 0);
  const moves = live.some((it) => it.step < last) || running.some((it) => !it.blockedIn);
  if (goal === "run" || moves || running.length === live.length) {
    return [
      "running",
      `Running step ${step}${last > furthest ? `, until step ${count(last)}` : ""}`,
    ];
  }
  if (ranks.length < worldSize) {
    return ["paused", `${ranks.length} of ${counted(worldSize, "rank")} attached`];
  }
  if (pausedBy) return ["hit", `Paused by a hit in step ${count(pausedBy.step)}`];
  if (live.some((rank) => rank.order !== null)) return ["paused", `Paused in step ${step}`];
  return ["paused", step === "0" ? "Paused before step 1" : `Paused after step ${step}`];
}

/** @param {State} state */
export function showControls(state) {
  const obeys = state.goal !== "exit" && state.ranks.some(isLive);
  const enabled = {
    run: obeys && state.goal !== "run",
    // It does no harm, and the job may be moving before the page knows.
    pause: obeys && !state.pausedBy,
    step: canStep(state),
    "next-node": canStep(state),
    recheck: isPaused(state) && Object.keys(state.watchpoints).length > 0,
    exit: obeys,
  };
  present(enabled, ...status(state));
}

/** @param {unknown} error */
export function showOffline(error) {
  present({}, "failed", sentence(error));
  return null;
}
