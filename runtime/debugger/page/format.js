// Numbers and findings in words.

/** @param {Real | null} real */
export function number(real) {
  if (real === null) return "–";
  const value = Number(real);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const size = Math.abs(value);
  if (size !== 0 && (size >= 1e6 || size < 1e-3)) {
    return value.toExponential(3).replace(/\.?0*e\+?/, "e");
  }
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(5)));
}

/** @param {number} value */
export const count = (value) => value.toLocaleString("en");

/**
 * @param {number} value
 * @param {string} noun
 */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/**
 * Such as "0, 2–63".
 * @param {number[]} numbers
 */
export function spans(numbers) {
  const all = new Set(numbers.toSorted((a, b) => a - b));
  const starts = [...all].filter((it) => !all.has(it - 1));
  const ends = [...all].filter((it) => !all.has(it + 1));
  return starts.map((it, at) => (it === ends[at] ? it : `${it}–${ends[at]}`)).join(", ");
}

/** @param {unknown} error */
export function sentence(error) {
  const text = error instanceof Error ? error.message : String(error);
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}`.replace(/\.?$/, ".");
}

/** @type {Record<string, string>} */
const STATISTICS = {
  abs_mean: "mean magnitude",
  abs_mean_update_ratio: "relative change",
  max_min: "max − min",
  zero_percentage: "% of zeros",
  range_percentage: "% in range",
  range_start_inclusive: "range from",
  range_end_inclusive: "range to",
  param: "threshold",
};
/** @type {Record<string, string>} */
const RELATIONS = { gt: ">", lt: "<", ge: "≥", le: "≤" };

/**
 * What a condition's parameter measures, and its relation if it is a test.
 * @param {string} name
 */
export function parameter(name) {
  const [, statistic = name, relation = ""] = name.match(/^(.*)_([gl][te])$/) ?? [];
  const measure = Object.hasOwn(STATISTICS, statistic) ? STATISTICS[statistic] : statistic;
  return [measure, RELATIONS[relation] ?? ""];
}

/**
 * Such as "3 NaN, 1 +inf".
 * @param {Statistics} statistics
 */
export function nonFinite({ nan, positiveInfinite, negativeInfinite }) {
  const kinds = Object.entries({ NaN: nan, "+inf": positiveInfinite, "−inf": negativeInfinite });
  return kinds.flatMap(([kind, found]) => (found ? [`${count(found)} ${kind}`] : [])).join(", ");
}

const UNTESTED = ["it has a NaN", "it has an infinity", "it has no earlier value"];

/**
 * What a hit found.
 * @param {Hit} hit
 */
export function finding({ findings, statistics, errorCode, condition }) {
  const reasons = UNTESTED.filter((_, bit) => errorCode & (1 << bit));
  if (reasons.length) return `${condition} was not tested: ${reasons.join(", ")}`;
  const tests = findings.map(([name, threshold, value]) => {
    const [measure, relation] = parameter(name);
    if (!relation) return `${condition} ${number(threshold)}: ${number(value)}`;
    return `${measure} ${number(value)} ${relation} ${number(threshold)}`;
  });
  const bad = statistics && nonFinite(statistics);
  return tests.join(", ") || (bad ? `${bad} of ${count(statistics.count)}` : condition);
}
