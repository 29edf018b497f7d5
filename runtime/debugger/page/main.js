// Follows the server's state, and keeps the panels on the same rank and node.

import { ask, follow } from "./api.js";
import { showControls, showOffline } from "./controls.js";
import { complain, narrow, part } from "./dom.js";
import { graphPanel } from "./graph/panel.js";
import { healthPanel } from "./health.js";
import { hitsPanel } from "./hits.js";
import { inspector } from "./inspector.js";
import { showNotices } from "./notices.js";
import { ranksPanel } from "./ranks.js";
import { showWatchpoints } from "./watchpoints.js";

/** A running job changes with every step. */
const UPDATE_MS = 120;
const RETRY_MS = 1000;

/** @type {State | null} */
let state = null;
/** @type {Choice | null} */
let choice = null;
/** The rank that was asked for, and the one on show, which is another until that has attached. */
let [wanted, rank] = [0, 0];

const ranks = ranksPanel(chooseRank);
const health = healthPanel(chooseRank);
const graph = graphPanel(choose, show);
const hits = hitsPanel(choose, show);
const details = inspector(choose);

/** @param {number} chosen */
function chooseRank(chosen) {
  if (chosen !== rank && choice)
    choice = { name: choice.name, step: choice.step ?? choice.hit?.step };
  wanted = rank = chosen;
  show();
}

/**
 * @param {Choice} chosen
 * @param {boolean} isPassing the user is on the way to another
 */
function choose(chosen, isPassing = false) {
  if (chosen.hit) wanted = rank = chosen.hit.rank;
  choice = chosen;
  graph.reveal(chosen.name, rank).catch(complain);
  show();
  if (narrow.matches && !isPassing) part("inspector").scrollIntoView();
}

/** Of stacked panels, the tensor comes first. It is moved, so that the Tab key follows. */
function arrange() {
  if (narrow.matches) part("left").before(part("inspector"));
  else part("graph").after(part("inspector"));
}
narrow.addEventListener("change", arrange);
arrange();

function show() {
  if (!state) return;
  showControls(state);
  showWatchpoints(state);
  showNotices(state);
  ranks.show(state, rank);
  health.show(state, rank);
  hits.show(state, choice);
  graph.show(state, rank, choice?.name ?? null, hits.listed());
  details.show(state, rank, choice, graph.model());
}

/**
 * Where the chosen rank has stopped inside a step, if it has.
 * @param {State | null} when
 */
function stop(when) {
  const found = when?.ranks.find((it) => it.rank === rank && it.presence === "stopped");
  return found?.node && found.order !== null ? found : null;
}

/**
 * Takes in a new state, and turns to a new hit or to the node that was stepped to.
 * @param {State} next
 */
function update(next) {
  const last = state?.job === next.job ? state : null;
  state = next;
  follow(next);
  if (!last) choice = null;
  rank = (next.ranks.find((it) => it.rank === wanted) ?? next.ranks[0])?.rank ?? 0;
  show();
  const hit = [
    next.origin?.id !== last?.origin?.id && next.origin,
    next.pausedBy?.id !== last?.pausedBy?.id && next.pausedBy,
  ].find(Boolean);
  const [here, before] = [stop(next), stop(last)];
  if (hit) {
    choose({ name: hit.tensors[0].node, hit });
    // The banner is above the tensor.
    if (narrow.matches) part("verdict").scrollIntoView();
  } else if (here && !next.pausedBy && next.goal === "pause") {
    if (here.order !== before?.order || here.step !== before.step) choose({ name: here.node });
  }
}

document.addEventListener("keydown", (event) => {
  const isTyping =
    event.target instanceof Element &&
    event.target.closest("input:not([type=checkbox]), select, dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const shortcut = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (event.key === "/") part("search").focus();
  else if (shortcut instanceof HTMLElement) shortcut.click();
  else return;
  event.preventDefault();
});

/** @type {string | undefined} */
let run;
for (let version = 0; ; ) {
  /** @type {State | null} */
  const next = await ask("state", { version }).catch(showOffline);
  // Nothing that the page holds is true of another run, whose page may differ too.
  run ??= next?.run;
  if (next && next.run !== run) break;
  version = next?.version ?? 0;
  if (next) update(next);
  await new Promise((resolve) => setTimeout(resolve, next ? UPDATE_MS : RETRY_MS));
}
location.reload();
