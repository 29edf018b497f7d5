// A chip for each rank, with its state. The chosen rank is the one whose tensors are shown.

import { button, make, part } from "./dom.js";
import { rove } from "./focus.js";
import { count } from "./format.js";

/** With more ranks, only the chosen one and those in trouble say where they are. */
const MOST_SPELT_OUT = 8;

/** @param {Rank} rank */
export const isLive = ({ presence }) => presence === "running" || presence === "stopped";

/**
 * @param {Rank} rank
 * @returns {[string, string]} a tone and a text
 */
function describe({ presence, step, order, node, blockedIn, isHeld, isSilent, trouble }) {
  const when = `step ${count(step)}`;
  const place = order === null || !node ? "" : ` · ${node}`;
  if (isSilent) return ["hit", `not answering · ${when}`];
  if (isHeld) return ["hit", `hit · ${when}${place}`];
  if (presence === "failed") return ["hit", `failed · ${when} · ${trouble}`];
  if (presence === "lost") return ["hit", `connection lost · ${when}`];
  if (blockedIn) return ["paused", `waiting in ${blockedIn} · ${when}`];
  if (presence === "running") return ["running", `running · ${when}`];
  if (presence === "stopped")
    return ["paused", `paused · ${when}${place}${trouble && ` · ${trouble}`}`];
  return [presence === "finished" ? "finished" : "gone", `${presence} · ${when}`];
}

/** @param {(rank: number) => void} choose */
export function ranksPanel(choose) {
  /** Chips last, so that they can be clicked while the job runs. @type {HTMLElement[]} */
  let chips = [];
  let members = "";
  rove(part("ranks"));
  return {
    /**
     * @param {State} state
     * @param {number} chosen
     */
    show({ ranks }, chosen) {
      if (members !== ranks.map(({ rank }) => rank).join()) {
        members = ranks.map(({ rank }) => rank).join();
        chips = ranks.map(({ rank }) =>
          button(
            "chip",
            () => choose(rank),
            make("b", {}, make("i", {}, "rank "), `${rank}`),
            make("span", {}),
          ),
        );
        part("ranks").replaceChildren(...chips);
      }
      ranks.forEach((rank, place) => {
        const [chip, [tone, text]] = [chips[place], describe(rank)];
        const process = rank.pid ? `${rank.program} on ${rank.host}, pid ${rank.pid}\n` : "";
        const isChosen = rank.rank === chosen;
        chip.classList.toggle(
          "brief",
          ranks.length > MOST_SPELT_OUT && !isChosen && tone !== "hit",
        );
        const ariaLabel = `rank ${rank.rank}: ${text}`;
        Object.assign(chip, { title: process + text, ariaLabel, ariaPressed: `${isChosen}` });
        chip.dataset.tone = tone;
        if (chip.children[1].textContent !== text) chip.children[1].textContent = text;
      });
    },
  };
}
