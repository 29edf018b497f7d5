// Fetches the chosen tensor and the one that it is compared with, and hands them to the views.

import { ask, latestOnly, request } from "../api.js";
import { button, complain, fill, make, offer, part, typed } from "../dom.js";
import { count, sentence } from "../format.js";
import { isLive } from "../ranks.js";
import { showElements } from "./elements.js";
import { histogram } from "./histogram.js";
import { statisticsTable } from "./statistics.js";

const slot = typed("slot", HTMLSelectElement);
const against = typed("against", HTMLSelectElement);
const shown = typed("shown", HTMLSelectElement);
const download = typed("download", HTMLButtonElement);

/** @param {Tensor} tensor */
const origin = ({ rank, step }) => `rank ${rank}, step ${count(step)}`;

/** @param {Tensor} tensor */
async function save({ id, node, rank, step }) {
  const href = URL.createObjectURL(await (await request("npy", { id })).blob());
  const name = `${node.replace(/[^\w.-]+/g, "_")}.rank${rank}.step${step}.npy`;
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * @param {number} rank
 * @param {Choice} choice
 * @param {AbortSignal} signal
 * @returns {Promise<Tensor>}
 */
function fetchChosen(rank, { name, hit, place = 0 }, signal) {
  const { id, slot: output = Number(slot.value) } = hit?.tensors[place] ?? {};
  if (id) return ask("tensor", { id }, signal);
  return ask("view", { rank, node: name, slot: output, step: hit?.step }, signal);
}

/**
 * @param {Tensor} ours
 * @param {AbortSignal} signal
 * @returns {Promise<[Tensor?, Summary?, string?]>} the other, the difference, and what went wrong
 */
async function fetchComparison(ours, signal) {
  if (!against.value) return [];
  const previous = against.value === "previous";
  const rank = previous ? ours.rank : Number(against.value);
  let theirs;
  try {
    const wanted = { rank, node: ours.node, slot: ours.slot, step: ours.takenIn, previous };
    theirs = await ask("view", wanted, signal);
    return [theirs, await ask("compare", { id: ours.id, minus: theirs.id }, signal)];
  } catch (error) {
    return [theirs, undefined, `Cannot compare. ${sentence(error)}`];
  }
}

/** @param {Statistics} difference */
function verdict({ count: all, zero }) {
  const text =
    all === zero
      ? "All elements are equal."
      : `${count(all - zero)} of ${count(all)} elements differ.`;
  return make("p", { id: "difference" }, text);
}

/**
 * @param {Tensor} ours
 * @param {[Tensor?, Summary?, string?]} comparison
 * @param {Node | false} link
 */
function present(ours, [theirs, difference, trouble], link) {
  const tensor = (shown.value === "theirs" && theirs) || ours;
  const minus = shown.value === "difference" && difference ? theirs?.id : undefined;
  const { statistics, histograms } = (minus && difference) || tensor;
  shown.hidden = !theirs;
  download.disabled = !tensor.histograms;
  download.onclick = () => save(tensor).catch(complain);
  fill(
    part("caption"),
    make("p", "row", make("b", {}, `${ours.dtype}[${ours.shape.join(", ")}]`), origin(ours), link),
    trouble && make("p", "error", trouble),
    difference?.statistics && verdict(difference.statistics),
    !ours.histograms && make("p", "hint", "It is too large to hold; see --tensor-memory."),
  );
  /** @type {[string, Summary | undefined][]} */
  const columns = [
    [origin(ours), ours],
    [theirs ? origin(theirs) : "", theirs],
    ["difference", difference],
  ];
  fill(part("statistics"), statisticsTable(columns));
  fill(part("histogram"), statistics && histograms && histogram(statistics, histograms));
  showElements(histograms && { id: tensor.id, minus });
}

/** @param {Node} message */
function presentNothing(message) {
  shown.hidden = download.disabled = true;
  fill(part("caption"), message);
  fill(part("statistics"));
  fill(part("histogram"));
  showElements(null);
}

/** @param {(choice: Choice) => void} choose */
export function tensorPanel(choose) {
  const nextSignal = latestOnly();
  let [subject, moment] = ["", ""];
  let load = async () => {};
  for (const menu of [slot, against, shown]) menu.onchange = () => load();

  /**
   * @param {Rank} rank
   * @param {Choice} choice
   */
  async function fetchAndPresent(rank, choice) {
    const signal = nextSignal();
    try {
      const ours = await fetchChosen(rank.rank, choice, signal);
      const comparison = await fetchComparison(ours, signal);
      const isPast = choice.hit && isLive(rank) && rank.step !== ours.takenIn;
      const link =
        isPast && button("link", () => choose({ name: choice.name }), "Show the present value");
      if (!signal.aborted) present(ours, comparison, link || false);
    } catch (error) {
      if (!signal.aborted) presentNothing(make("p", "hint", `No value. ${sentence(error)}`));
    }
  }

  return {
    /**
     * @param {State} state
     * @param {number} chosenRank
     * @param {Choice | null} choice
     * @param {number} outputs
     */
    show({ job, ranks, goal }, chosenRank, choice, outputs) {
      const rank = ranks.find((it) => it.rank === chosenRank);
      part("tensor").hidden = !rank || !choice;
      if (!rank || !choice) {
        subject = "";
        return;
      }
      slot.hidden = outputs < 2 || Boolean(choice.hit);
      offer(
        slot,
        Array.from({ length: outputs || 1 }, (_, at) => [`${at}`, `Output ${at}`]),
      );
      /** @type {[string, string][]} */
      const peers = ranks
        .filter((it) => it !== rank)
        .map((it) => [`${it.rank}`, `Against rank ${it.rank}`]);
      offer(against, [["", "No comparison"], ["previous", "Against the last step"], ...peers]);
      load = () => fetchAndPresent(rank, choice);

      // Values are fetched again when the ranks come to rest, and not at every step on the way.
      const involved = ranks.filter((it) => it === rank || `${it.rank}` === against.value);
      const isAtRest =
        goal !== "run" && involved.every((it) => it.presence !== "running" || it.blockedIn);
      const now = JSON.stringify(involved.map((it) => [it.step, it.order]));
      const wanted = JSON.stringify([job, rank.rank, choice.name, choice.hit?.id, choice.place]);
      if (wanted === subject && (!isAtRest || now === moment)) return;
      if (wanted !== subject) presentNothing(make("p", "hint", `Asking rank ${rank.rank}…`));
      [subject, moment] = [wanted, isAtRest ? now : ""];
      load();
    },
  };
}
