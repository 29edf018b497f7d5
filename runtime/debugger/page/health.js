// Who waits for whom, and a plot of each rank's waiting.

import { ask } from "./api.js";
import { button, fill, make, part, refill, typed } from "./dom.js";
import { rove } from "./focus.js";
import { count, counted, spans } from "./format.js";

const PERIOD_MS = 1000;
/** In seconds. Shorter waits come and go too quickly to be read, and show in the plots. */
const NOTABLE_WAIT = 0.5;
/** In percent. */
const NOTABLE_SHARE = 10;
const MOST_WAITS = 8;
/** With more ranks, the plots are small and have no words. */
const MOST_SPELT_OUT = 12;
/** A plot is at least this many seconds wide. */
const LEAST_SECONDS = 10;

/** @param {number[]} ranks */
const named = (ranks) => `rank${ranks.length > 1 ? "s" : ""} ${spans(ranks)}`;

/** @param {string} text */
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/**
 * The waits of this moment, the longest first. Ranks that wait alike share a sentence.
 * @param {Health[]} all
 */
function waits(all) {
  /** @type {Map<string, {ranks: number[], wait: Wait}>} */
  const alike = new Map();
  for (const { rank, now } of all) {
    if (!now || now.waiting < NOTABLE_WAIT) continue;
    const key = JSON.stringify([now.call, now.site, now.waitsFor, now.unlisted]);
    const group = alike.get(key) ?? { ranks: [], wait: now };
    group.ranks.push(rank);
    if (now.waiting > group.wait.waiting) group.wait = now;
    alike.set(key, group);
  }
  const longestFirst = [...alike.values()].sort((a, b) => b.wait.waiting - a.wait.waiting);
  return longestFirst.map(({ ranks, wait: { call, site, waiting, waitsFor, unlisted } }) => {
    const more = unlisted ? ` and ${count(unlisted)} more` : "";
    const whom = waitsFor.length ? ` for ${named(waitsFor)}${more}` : "";
    const who = `${capital(named(ranks))} ${ranks.length > 1 ? "wait" : "waits"}${whom}`;
    const where = `${call && ` in ${call}`}${site && ` at ${site}`}`;
    return { who, sentence: `${who}${where}, for ${count(Math.ceil(waiting))} s so far.` };
  });
}

/**
 * For whom the ranks that wait much have mostly waited.
 * @param {Health[]} all
 * @returns {[number, Health[]][]} each with those that waited for it, the most first
 */
function awaited(all) {
  /** @type {Map<number, Health[]>} */
  const waiters = new Map();
  for (const it of all) {
    if (it.mostAwaited === null || it.percentage < NOTABLE_SHARE) continue;
    // On a busy machine, equals wait for each other.
    const other = all.find(({ rank }) => rank === it.mostAwaited);
    if (other && 2 * other.percentage > it.percentage) continue;
    waiters.set(it.mostAwaited, [...(waiters.get(it.mostAwaited) ?? []), it]);
  }
  return [...waiters].sort((a, b) => b[1].length - a[1].length);
}

/** @param {Health[]} some */
function shares(some) {
  const all = some.map((it) => it.percentage);
  const [least, most] = [Math.min(...all), Math.max(...all)];
  return least === most ? `${most}%` : `${least}–${most}%`;
}

/** @param {Health} health */
function describe({ rank, percentages, percentage, mostAwaited }) {
  if (!percentages.length) return `Rank ${rank} has not run yet`;
  const whom = mostAwaited === null ? "" : `, most often for rank ${mostAwaited}`;
  const whole = `Rank ${rank} waited for ${percentage}% of its last ${percentages.length} s${whom}`;
  return `${whole}. Peak ${Math.max(...percentages)}%, latest ${percentages.at(-1)}%`;
}

/**
 * The outline of one column a second, with the latest at the right.
 * @param {number[]} percentages
 * @param {number} seconds
 */
function outline(percentages, seconds) {
  /** @param {number} place */
  const x = (place) => `${100 - (100 * (percentages.length - place)) / seconds}%`;
  const tops = percentages.map((it, at) => `${x(at)} ${100 - it}%, ${x(at + 1)} ${100 - it}%, `);
  return `polygon(${x(0)} 100%, ${tops.join("")}100% 100%)`;
}

/** @param {(rank: number) => void} choose */
export function healthPanel(choose) {
  const [panel, plots] = [typed("health", HTMLDetailsElement), part("health-plots")];
  /** @type {Health[]} */
  let all = [];
  let [job, chosen] = [0, 0];
  rove(plots);

  /** @param {Health} health */
  const card = ({ rank }) =>
    button(
      "plot",
      () => choose(rank),
      make("b", {}, make("i", {}, "rank "), `${rank}`),
      make("span", "share"),
      make("span", "area", make("span", {})),
    );

  /** @param {Set<number>} culprits */
  function drawPlots(culprits) {
    const seconds = Math.max(LEAST_SECONDS, ...all.map((it) => it.percentages.length));
    const isBrief = all.length > MOST_SPELT_OUT;
    plots.classList.toggle("brief", isBrief);
    refill(plots, [job, all.map((it) => it.rank)], () => all.map(card));
    plots.querySelectorAll("button").forEach((plot, place) => {
      const [health, [, share, area]] = [all[place], plot.querySelectorAll(":scope > *")];
      const { rank, percentage, percentages, mostAwaited } = health;
      const whom = isBrief || mostAwaited === null ? "" : `, mostly for rank ${mostAwaited}`;
      const text = `${describe(health)}${culprits.has(rank) ? ". Others wait for it" : ""}`;
      fill(share, `${percentage}%${whom}`);
      Object.assign(plot, { title: text, ariaLabel: text, ariaPressed: `${rank === chosen}` });
      plot.classList.toggle("awaited", culprits.has(rank));
      if (area.firstChild instanceof HTMLElement) {
        area.firstChild.style.clipPath = outline(percentages, seconds);
      }
    });
    fill(
      part("health-key"),
      `Each plot is the share of time that a rank waited for others, from 0 to 100%, over the last ${seconds} s without pauses. A red frame marks a rank that others wait for.`,
    );
  }

  function draw() {
    panel.hidden = all.length < 2;
    if (panel.hidden) return;
    const [now, lately] = [waits(all), awaited(all)];
    const habits = lately.map(
      ([rank, waiters]) =>
        `${capital(named(waiters.map((it) => it.rank)))} waited for ${shares(waiters)} of the time, mostly for rank ${rank}.`,
    );
    const usual = `Ranks waited for ${shares(all)} of the time.`;
    const headline = now.length ? `${now[0].who}.` : (habits[0] ?? usual);
    refill(part("health-headline"), headline, () => [headline]);
    if (!panel.open) return;
    const lines = [...now.map((it) => it.sentence), ...habits].filter((it) => it !== headline);
    const rest = lines.length - MOST_WAITS;
    refill(part("health-waits"), lines, () => [
      ...lines.slice(0, MOST_WAITS).map((line) => make("li", {}, line)),
      rest > 0 && make("li", {}, `And ${counted(rest, "other")}.`),
    ]);
    const waitedFor = all.flatMap(({ now }) =>
      now && now.waiting >= NOTABLE_WAIT ? now.waitsFor : [],
    );
    drawPlots(new Set([...waitedFor, ...lately.map(([rank]) => rank)]));
  }

  async function poll() {
    // The status line tells of a server that doesn't answer.
    if (job) all = await ask("health").catch(() => all);
    draw();
    setTimeout(poll, PERIOD_MS);
  }
  panel.ontoggle = draw;
  poll();

  return {
    /**
     * @param {State} state
     * @param {number} rank
     */
    show(state, rank) {
      if (state.job === job && rank === chosen) return;
      if (state.job !== job) all = [];
      [job, chosen] = [state.job, rank];
      draw();
    },
  };
}
