// The hits of all ranks in execution order, and the banner that names the origin.

import { ask } from "./api.js";
import { button, complain, fill, make, part, refill, sourceLine, typed } from "./dom.js";
import { rove } from "./focus.js";
import { count, finding } from "./format.js";
import { isLive } from "./ranks.js";

/** @param {Hit} hit */
const badge = ({ isOrigin, isPassedOn }) =>
  isOrigin
    ? make("span", "badge origin", "origin")
    : isPassedOn && make("span", "badge", "passed on");

/** @param {Hit} hit */
const nameOf = ({ tensors: [{ node, slot }] }) => (slot ? `${node}:${slot}` : node);

/** @param {Hit} hit */
function whatItDid(hit) {
  if (!hit.isOrigin) return ` hit: ${finding(hit)}.`;
  if (["input", "scalar"].includes(hit.op)) return ` was fed ${finding(hit)}.`;
  // It read nothing, or the rank doesn't know what it read.
  if (hit.tensors.length === 1) return ` is the first to hold ${finding(hit)}.`;
  return ` made ${finding(hit)}.`;
}

/**
 * @param {State} state
 * @param {boolean} onlyOrigins
 */
function whyNone({ ranks, hits, watchpoints, wasWatched }, onlyOrigins) {
  if (hits.count) return onlyOrigins && "None is an origin.";
  if (ranks.length && !ranks.some(isLive)) {
    return wasWatched ? "None." : "None, since the job had no watchpoint.";
  }
  return Object.keys(watchpoints).length ? "None so far." : "Only a watchpoint makes hits.";
}

/**
 * @param {(choice: Choice) => void} choose
 * @param {() => void} changed
 */
export function hitsPanel(choose, changed) {
  const onlyOrigins = typed("only-origins", HTMLInputElement);
  /** @type {{total: number, offset: number, size: number, hits: Hit[]}} */
  const none = { total: 0, offset: 0, size: 0, hits: [] };
  let [page, job, offset, loaded, isLoading] = [none, 0, 0, "", false];
  rove(part("hit-list"));

  /** @param {number} to */
  function turn(to) {
    offset = to;
    changed();
  }
  onlyOrigins.onchange = () => turn(0);
  part("clear-hits").onclick = () => ask("clear-hits").catch(complain);

  /** @param {State} state */
  async function load({ hits }) {
    const wanted = { offset, onlyOrigins: onlyOrigins.checked, job, version: hits.version };
    if (isLoading || loaded === JSON.stringify(wanted)) return;
    [loaded, isLoading] = [JSON.stringify(wanted), true];
    page = (await ask("hits", wanted).catch(complain)) ?? page;
    isLoading = false;
    changed();
  }

  /** @param {Hit} hit */
  const open = (hit) => () => choose({ name: hit.tensors[0].node, hit });

  /**
   * @param {Hit} hit
   * @param {boolean} isChosen
   */
  function row(hit, isChosen) {
    const entry = button(
      hit.isOrigin ? "hit origin" : "hit",
      open(hit),
      make("span", "when", `step ${count(hit.step)} · rank ${hit.rank}`, badge(hit)),
      make("span", "name", nameOf(hit)),
      make("span", "found", [hit.op, finding(hit)].filter(Boolean).join(" · ")),
      hit.isOrigin &&
        hit.source &&
        sourceLine({ ...hit.source, file: hit.source.file.replace(/.*\//, "") }),
    );
    Object.assign(entry, { value: `${hit.id}`, ariaCurrent: `${isChosen}` });
    return make("li", {}, entry);
  }

  /** @param {Hit} hit */
  function verdict(hit) {
    const words = make(
      "p",
      {},
      make("b", {}, `Rank ${hit.rank}, step ${count(hit.step)}: `),
      button("link name", open(hit), nameOf(hit)),
      hit.op && ` (${hit.op})`,
      whatItDid(hit),
    );
    return [badge(hit), words, hit.source && sourceLine(hit.source)];
  }

  function pager() {
    const { total, offset: first, size } = page;
    return [
      first > 0 && button("quiet", () => turn(first - size), "Earlier"),
      total > size && `${count(first + 1)}–${count(Math.min(first + size, total))}`,
      first + size < total && button("quiet", () => turn(first + size), "Later"),
      first + size < total && button("quiet", () => turn(total), "Last"),
    ];
  }

  return {
    listed: () => page.hits,
    /**
     * @param {State} state
     * @param {Choice | null} choice
     */
    show(state, choice) {
      if (state.job !== job) [page, job, offset] = [none, state.job, 0];
      load(state);
      fill(part("no-hits"), !page.hits.length && whyNone(state, onlyOrigins.checked));
      const { count: total, dropped } = state.hits;
      part("hit-count").textContent =
        `${count(total)}${dropped ? `, ${count(dropped)} dropped` : ""}`;
      refill(part("hit-list"), [page.hits, choice?.hit?.id], () =>
        page.hits.map((hit) => row(hit, hit.id === choice?.hit?.id)),
      );
      refill(part("hit-pages"), [page.total, page.offset], pager);
      const { origin, pausedBy } = state;
      const headline =
        origin && (!pausedBy || pausedBy.isOrigin || pausedBy.isPassedOn) ? origin : pausedBy;
      part("verdict").hidden = !headline;
      refill(part("verdict"), headline, () => (headline ? verdict(headline) : []));
    },
  };
}
