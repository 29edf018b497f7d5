// Lays out the graph as it is folded now. An unfolded scope is one box among its siblings, with a
// layout of its own inside. A link enters and leaves it through ports, and is routed leg by leg.

import { layOutLayers } from "./layers.js";
import { boxOf } from "./model.js";

export const TITLE_HEIGHT = 26;
export const LETTER_WIDTH = 7.3;
const [BOX_HEIGHT, PADDING, MOST_LETTERS] = [38, 14, 26];

/** @param {string} text */
export const shorten = (text) =>
  text.length > MOST_LETTERS ? `${text.slice(0, 15)}…${text.slice(-10)}` : text;

/** @param {Item} item */
export const subtitle = ({ node, size }) =>
  shorten(
    node
      ? `${node.op} ${node.outputs[0]?.replaceAll(" ", "") ?? ""}`
      : `${size} node${size === 1 ? "" : "s"}`,
  );

/** @param {Item} item */
const textWidth = (item) =>
  LETTER_WIDTH *
    Math.max(shorten(item.label).length + (item.node ? 0 : 2), 0.85 * subtitle(item).length) +
  24;

/** Beyond this, the links into or out of a scope share a port. */
const MOST_PORTS = 48;

/** @typedef {{x: number, y: number, width: number, height: number}} Box */

/**
 * A link's way through one scope.
 * @typedef {object} Leg
 * @property {Box} from
 * @property {Box} to
 * @property {() => {exit: number, bends: number[], entry: number} | null} route
 */

/** What crosses an unfolded scope. Its ports are known by the box whose value passes there. */
class Traffic {
  /** @type {Map<Item, Box>} */
  entries = new Map();
  /** @type {Map<Item, Box>} */
  exits = new Map();
  /** @type {Leg[]} */
  legs = [];

  /**
   * @param {Box} from
   * @param {Box} to
   */
  add(from, to) {
    this.legs.push({ from, to, route: () => null });
    return this.legs[this.legs.length - 1];
  }
}

/**
 * @param {Map<Item, Box>} ports
 * @param {Item} source
 */
function portFor(ports, source) {
  const known = ports.get(source) ?? (ports.size === MOST_PORTS && ports.values().next().value);
  if (known) return known;
  const port = { x: 0, y: 0, width: 0, height: 0 };
  ports.set(source, port);
  return port;
}

/**
 * The pairs of boxes on show of which one reads the other.
 * @param {import("./model.js").Model} model
 */
function pairs({ leaves }) {
  const boxes = leaves.map(boxOf);
  const inputs = new Map(boxes.map((box) => [box, /** @type {Set<Item>} */ (new Set())]));
  leaves.forEach(({ node }, place) => {
    for (const input of node?.inputs ?? []) inputs.get(boxes[place])?.add(boxes[input]);
  });
  return [...inputs].flatMap(([to, its]) =>
    [...its].flatMap((from) => (from === to ? [] : [{ from, to }])),
  );
}

/**
 * Enters a link in each scope that it crosses. Returns what makes it, once all boxes have places.
 * @param {{from: Item, to: Item}} ends
 * @param {(scope: Item | null) => Traffic} trafficIn
 * @returns {() => Link}
 */
function plan(ends, trafficIn) {
  let { from, to } = ends;
  /** @type {[Leg[], Leg[]]} */
  const [outwards, inwards] = [[], []];
  while (from.parent && to.parent && from.parent !== to.parent) {
    if (from.depth > to.depth) {
      const traffic = trafficIn(from.parent);
      outwards.push(traffic.add(from, portFor(traffic.exits, ends.from)));
      from = from.parent;
    } else {
      const traffic = trafficIn(to.parent);
      inwards.unshift(traffic.add(portFor(traffic.entries, ends.from), to));
      to = to.parent;
    }
  }
  const legs = [...outwards, trafficIn(from.parent).add(from, to), ...inwards];
  const stops = [
    ends.from,
    ...outwards.map((it) => it.to),
    ...inwards.map((it) => it.from),
    ends.to,
  ];
  return () => {
    const xs = stops.map(({ x, width }) => x + width / 2);
    const routes = legs.map((leg) => leg.route());
    const isStray = routes.includes(null);
    const middle = routes.flatMap((it, at) =>
      it && !isStray ? [xs[at], it.exit, ...it.bends, xs[at + 1], it.entry] : [],
    );
    const points = [xs[0], ends.from.y + ends.from.height, ...middle, xs[legs.length], ends.to.y];
    return { ...ends, points, isStray };
  };
}

/**
 * Gives an item its size, and its children and ports their places within it.
 * @param {Item} item
 * @param {(scope: Item) => Traffic} trafficIn
 */
function measure(item, trafficIn) {
  [item.width, item.height] = [textWidth(item), BOX_HEIGHT];
  if (!item.isOpen || !item.children.length) return;
  for (const child of item.children) measure(child, trafficIn);
  const { entries, exits, legs } = trafficIn(item);
  // Scopes can read each other. In this order, the edges that close a cycle point backwards.
  const boxes = [
    ...entries.values(),
    ...item.children.toSorted((a, b) => a.order - b.order),
    ...exits.values(),
  ];
  const places = new Map(boxes.map((box, place) => [box, place]));
  const edges = legs.map(({ from, to }) => [places.get(from) ?? 0, places.get(to) ?? 0]);
  const readers = boxes.map(() => new Set());
  for (const [from, to] of edges) if (from < to) readers[from].add(to);
  const layout = layOutLayers(
    boxes,
    readers.map((its) => [...its]),
    entries.size,
    exits.size,
  );
  const top = entries.size ? TITLE_HEIGHT - 6 : TITLE_HEIGHT + 4;
  item.width = Math.max(item.width, layout.width + 2 * PADDING);
  item.height = top + layout.height + (exits.size ? 0 : PADDING);
  const left = (item.width - layout.width) / 2;
  for (const box of boxes) [box.x, box.y] = [box.x + left, box.y + top];
  edges.forEach(([from, to], at) => {
    if (from < to) legs[at].route = () => layout.route(from, to, item.x + left, item.y + top);
  });
}

/**
 * @param {import("./model.js").Model} model
 * @returns {Scene}
 */
export function makeScene(model) {
  const traffic = new Map();
  /** @type {(scope: Item | null) => Traffic} */
  const trafficIn = (scope) => traffic.get(scope) ?? traffic.set(scope, new Traffic()).get(scope);
  const links = pairs(model).map((ends) => plan(ends, trafficIn));
  measure(model.root, trafficIn);

  /** @type {Item[]} */
  const items = [];
  /** @param {Item} scope */
  function place(scope) {
    const { entries, exits } = trafficIn(scope);
    for (const box of [...entries.values(), ...scope.children, ...exits.values()]) {
      [box.x, box.y] = [box.x + scope.x, box.y + scope.y];
    }
    for (const item of scope.children) {
      items.push(item);
      if (item.isOpen) place(item);
    }
  }
  place(model.root);
  return { items, links: links.map((make) => make()) };
}
