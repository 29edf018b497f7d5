// A slice of the tensor, as a heat map and as a table.

import { ask, latestOnly } from "../api.js";
import { button, fill, make, part, typed } from "../dom.js";
import { enable } from "../focus.js";
import { count, sentence } from "../format.js";
import { heatMap } from "./heat-map.js";

/** The size of the window that the server sends. */
const [ROWS, COLUMNS] = [64, 32];

const slice = typed("slice", HTMLInputElement);
const logColours = typed("log-colours", HTMLInputElement);
const [mapSignal, tableSignal] = [latestOnly(), latestOnly()];

/** @type {Source | null} */
let source = null;

slice.onchange = logColours.onchange = () => showElements(source);

/**
 * @param {string} call
 * @param {object} window
 * @param {AbortSignal} signal
 */
function fetchPart(call, window, signal) {
  return ask(call, { ...source, slice: slice.value, ...window }, signal).catch((error) => {
    if (!signal.aborted) fill(part("slice-error"), sentence(error));
  });
}

export function clearSlice() {
  slice.value = "";
}

/** @param {Source | null} shown */
export async function showElements(shown) {
  const signal = mapSignal();
  // The last tensor's elements keep their room, but must not show under the new caption.
  if (shown?.id !== source?.id || shown?.minus !== source?.minus) {
    for (const id of ["heat-map", "table"]) part(id).ariaBusy = "true";
  }
  source = shown;
  part("elements").hidden = !shown;
  fill(part("slice-error"));
  if (!shown) {
    tableSignal();
    for (const id of ["heat-map", "table"]) fill(part(id));
    return;
  }
  showTable(0, 0);
  const map = await fetchPart("heat-map", {}, signal);
  if (signal.aborted) return;
  fill(part("heat-map"), map && heatMap(map, logColours.checked, showTable));
  part("heat-map").ariaBusy = "false";
}

/**
 * @param {number} row
 * @param {number} column
 */
async function showTable(row, column) {
  const signal = tableSignal();
  const window = await fetchPart("table", { row, column }, signal);
  if (signal.aborted) return;
  const focused = document.activeElement?.closest("#table button")?.ariaLabel;
  fill(part("table"), ...(window ? [table(window), pager(window)] : []));
  part("table").ariaBusy = "false";
  [...part("table").querySelectorAll("button")].find((it) => it.ariaLabel === focused)?.focus();
}

/** @param {Table} window */
function table({ rowLabels, columnLabels, cells }) {
  const head = make("tr", {}, make("td", {}), ...columnLabels.map((it) => make("th", {}, it)));
  /** @param {string} text */
  const cell = (text) =>
    make("td", /inf|NaN/.test(text) ? "bad" : Number(text) ? "" : "zero", text);
  const rows = cells.map((texts, at) =>
    make("tr", {}, make("th", { scope: "row" }, rowLabels[at]), ...texts.map(cell)),
  );
  const whole = make("table", "numbers", make("thead", {}, head), make("tbody", {}, ...rows));
  return make(
    "div",
    { className: "window", tabIndex: 0, role: "region", ariaLabel: "Table" },
    whole,
  );
}

/** @param {Table} window */
function pager({ rows, columns, row, column }) {
  /** @type {[string, string, boolean, number, number][]} */
  const moves = [
    ["↑", "Earlier rows", row > 0, Math.max(0, row - ROWS), column],
    ["↓", "Later rows", row + ROWS < rows, row + ROWS, column],
    ["←", "Earlier columns", column > 0, row, Math.max(0, column - COLUMNS)],
    ["→", "Later columns", column + COLUMNS < columns, row, column + COLUMNS],
  ];
  const buttons = moves.map(([arrow, ariaLabel, isPossible, ...to]) =>
    enable(
      Object.assign(
        button("quiet", () => showTable(...to), arrow),
        { ariaLabel },
      ),
      isPossible,
    ),
  );
  if (!rows) return make("p", "hint", "The slice is empty.");
  const place = `From row ${count(row)} of ${count(rows)}, column ${count(column)} of ${count(columns)}`;
  return (
    moves.some((move) => move[2]) && make("div", "row", make("span", "kind", place), ...buttons)
  );
}
