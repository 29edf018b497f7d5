// Fetches the chosen tensor and the one that it is compared with, and hands them to the views.

import { ask, latestOnly, request } from "../api.js";
import { button, complain, fill, make, offer, part, typed } from "../dom.js";
import { enable } from "../focus.js";
import { count, sentence } from "../format.js";
import { isLive } from "../ranks.js";
import { clearSlice, showElements } from "./elements.js";
import { histogram } from "./histogram.js";
import { statisticsTable } from "./statistics.js";

const slot = typed("slot", HTMLSelectElement);
const against = typed("against", HTMLSelectElement);
const shown = typed("shown", HTMLSelectElement);
const download = typed("download", HTMLButtonElement);

/** @param {Tensor} tensor */
const origin = ({ rank, step }) => `rank ${rank}, step ${count(step)}`;

/**
 * @param {Tensor} tensor
 * @param {Tensor} [minus]
 */
async function save(tensor, minus) {
  const file = await request("npy", { id: tensor.id, minus: minus?.id });
  const href = URL.createObjectURL(await file.blob());
  const places = [tensor, minus].flatMap((it) => (it ? [`rank${it.rank}.step${it.step}`] : []));
  const name = `${tensor.node.replace(/[^\w.-]+/g, "_")}.${places.join(".minus.")}.npy`;
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * @param {number} rank
 * @param {Choice} choice
 * @param {AbortSignal} signal
 * @returns {Promise<Tensor>}
 */
function fetchChosen(rank, { name, hit, place = 0, step = hit?.step }, signal) {
  const { id, slot: output = Number(slot.value) } = hit?.tensors[place] ?? {};
  if (id) return ask("tensor", { id }, signal);
  return ask("view", { rank, node: name, slot: output, step }, signal);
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
  const minus = shown.value === "difference" && difference ? theirs : undefined;
  const { statistics, histograms } = (minus && difference) || tensor;
  shown.hidden = !theirs;
  enable(download, Boolean(histograms));
  download.onclick = () => save(tensor, minus).catch(complain);
  const type = make("b", {}, `${tensor.dtype}[${tensor.shape.join(", ")}]`);
  fill(
    part("caption"),
    make("p", "row", type, origin(tensor), minus && ` minus ${origin(minus)}`, link),
    trouble && make("p", "error", trouble),
    difference?.statistics && verdict(difference.statistics),
    !tensor.histograms && make("p", "hint", "It is too large to hold; see --tensor-memory."),
  );
  /** @type {[string, Summary | undefined][]} */
  const columns = [
    [origin(ours), ours],
    [theirs ? origin(theirs) : "", theirs],
    ["difference", difference],
  ];
  fill(part("statistics"), statisticsTable(columns));
  fill(part("histogram"), statistics && histograms && histogram(statistics, histograms));
  showElements(histograms && { id: tensor.id, minus: minus?.id });
}

/** @param {(Node | false)[]} message */
function presentNothing(...message) {
  shown.hidden = true;
  enable(download, false);
  fill(part("caption"), ...message);
  fill(part("statistics"));
  fill(part("histogram"));
  showElements(null);
}

/** @param {(choice: Choice) => void} choose */
export function tensorPanel(choose) {
  const nextSignal = latestOnly();
  let [subject, moment, sliced] = ["", "", ""];
  let load = async () => {};
  against.onchange = shown.onchange = () => load();
  slot.onchange = () => {
    clearSlice();
    load();
  };

  /**
   * @param {Rank} rank
   * @param {Choice} choice
   */
  async function fetchAndPresent(rank, choice) {
    const signal = nextSignal();
    const step = choice.step ?? choice.hit?.step;
    const isPast = step !== undefined && isLive(rank) && rank.step !== step;
    const link =
      isPast && button("link", () => choose({ name: choice.name }), "Show the present value");
    try {
      const ours = await fetchChosen(rank.rank, choice, signal);
      const comparison = await fetchComparison(ours, signal);
      if (!signal.aborted) present(ours, comparison, link);
    } catch (error) {
      if (!signal.aborted) presentNothing(make("p", "hint", `No value. ${sentence(error)}`), link);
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
        [subject, sliced] = ["", ""];
        nextSignal();
        return;
      }
      // A slice and an output belong to one node, on any rank and in any step.
      if (sliced !== `${job} ${choice.name}`) {
        [sliced, slot.value] = [`${job} ${choice.name}`, "0"];
        clearSlice();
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
      const wanted = JSON.stringify([job, rank.rank, { ...choice, hit: choice.hit?.id }]);
      if (wanted === subject && (!isAtRest || now === moment)) return;
      if (wanted !== subject) presentNothing(make("p", "hint", `Asking rank ${rank.rank}…`));
      [subject, moment] = [wanted, isAtRest ? now : ""];
      load();
    },
  };
}
