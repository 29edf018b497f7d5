// A layered layout of one scope's boxes, after Sugiyama: give each a layer, give long edges dummy
// vertices, order each layer to undo crossings, and move boxes towards their neighbours.
//
// No library does this here. The layout changes with every fold, so it must be at hand in the page,
// which takes no outside code. Rust's crates for it, in the server, would cost a round trip a fold
// and a longer build, and they bound neither a layer's width nor the number of dummy vertices.

const [BOX_GAP, DUMMY_GAP, LAYER_GAP] = [18, 9, 30];
const [ORDERING_SWEEPS, PLACING_SWEEPS] = [6, 9];
const DRIFT_LAYERS = 24;
/** Bounds the work: if there would be more dummy vertices than this, the longest edges get none. */
const MOST_DUMMIES = 30_000;

/**
 * A box, or a dummy: the place where a long edge crosses a layer.
 * @typedef {object} Vertex
 * @property {number} layer
 * @property {number} width
 * @property {number} height
 * @property {number} x of its middle
 * @property {Vertex[]} above
 * @property {Vertex[]} below
 */

/**
 * Each box goes below what it reads. A full layer spills into the next, so that thousands of boxes
 * side by side make a block and not a line.
 * @param {number[][]} readers
 */
function assignLayers(readers) {
  const capacity = Math.max(10, Math.ceil(Math.sqrt(readers.length)));
  const layers = readers.map(() => 0);
  const inputs = new Int32Array(readers.length);
  /** How many boxes each layer has. @type {Map<number, number>} */
  const used = new Map();
  /** @type {(layer: number, change: number) => unknown} */
  const count = (layer, change) => used.set(layer, (used.get(layer) ?? 0) + change);
  for (const to of readers.flat()) inputs[to] += 1;
  /**
   * @param {number} box
   * @param {number} direction
   */
  const settle = (box, direction) => {
    while (used.get(layers[box]) === capacity) layers[box] += direction;
    count(layers[box], 1);
  };
  /** Inputs and parameters get their places last, just above their first readers. */
  const floats = readers.map((its, box) => !inputs[box] && its.length > 0);
  readers.forEach((its, box) => {
    if (!floats[box]) settle(box, 1);
    for (const to of its) layers[to] = Math.max(layers[to], layers[box] + 1);
  });
  for (let box = readers.length - 1; box >= 0; box--) {
    if (readers[box].length === 0 || readers[box].length < inputs[box]) continue;
    if (!floats[box]) count(layers[box], -1);
    layers[box] = readers[box].reduce((least, to) => Math.min(least, layers[to]), Infinity) - 1;
    settle(box, -1);
  }
  const distinct = [...new Set(layers)].sort((a, b) => a - b);
  const compact = new Map(distinct.map((layer, place) => [layer, place]));
  return layers.map((layer) => compact.get(layer) ?? 0);
}

/**
 * Ports have layers of their own, at the top and the bottom.
 * @param {number[][]} readers
 * @param {number} entries how many of the first are ports
 * @param {number} exits how many of the last are
 */
function layersWithPorts(readers, entries, exits) {
  const end = readers.length - exits;
  const inner = readers
    .slice(entries, end)
    .map((its) => its.flatMap((to) => (to < end ? [to - entries] : [])));
  const layers = assignLayers(inner).map((layer) => layer + Math.sign(entries));
  const last = layers.reduce((most, it) => Math.max(most, it)) + 1;
  return readers.map((_, box) => (box < entries ? 0 : (layers[box - entries] ?? last)));
}

/**
 * Joins each box to its readers. All edges from one box share a chain of dummies.
 * @param {Vertex[]} boxes
 * @param {number[][]} readers
 */
function makeChains(boxes, readers) {
  /**
   * @param {number} box
   * @param {number} limit
   */
  const chainLength = (box, limit) => {
    const skipped = readers[box].map((to) => boxes[to].layer - boxes[box].layer - 1);
    return skipped.reduce((most, it) => (it <= limit ? Math.max(most, it) : most), 0);
  };
  let limit = 256;
  while (boxes.reduce((sum, _, box) => sum + chainLength(box, limit), 0) > MOST_DUMMIES)
    limit >>= 1;
  /**
   * @param {Vertex | undefined} upper
   * @param {Vertex} lower
   */
  const join = (upper, lower) => {
    if (!upper) return;
    upper.below.push(lower);
    lower.above.push(upper);
  };
  return boxes.map((start, box) => {
    const path = [start];
    for (let left = chainLength(box, limit); left > 0; left--) {
      const place = {
        layer: start.layer + path.length,
        width: 0,
        height: 0,
        x: 0,
        above: [],
        below: [],
      };
      join(path.at(-1), place);
      path.push(place);
    }
    for (const to of readers[box]) join(path[boxes[to].layer - start.layer - 1], boxes[to]);
    return path.slice(1);
  });
}

/**
 * The mean position of a vertex's neighbours on one side.
 * @param {Vertex} vertex
 * @param {boolean} isDownwards
 */
function barycentre(vertex, isDownwards) {
  const [near, far] = isDownwards ? [vertex.above, vertex.below] : [vertex.below, vertex.above];
  const pulls = near.length ? near : far;
  return pulls.length ? pulls.reduce((sum, it) => sum + it.x, 0) / pulls.length : vertex.x;
}

/**
 * Puts a layer's vertices as near their targets as they go without overlap, by least squares:
 * neighbours that collide become one block, which moves to their mean.
 * @param {Vertex[]} layer
 * @param {number[]} targets
 */
function spread(layer, targets) {
  const offsets = [0];
  /** @type {{sum: number, weight: number, start: number}[]} */
  const blocks = [];
  layer.forEach((vertex, at) => {
    const left = layer[at - 1];
    const gap = vertex.width || left?.width ? BOX_GAP : DUMMY_GAP;
    if (left) offsets.push(offsets[at - 1] + (left.width + vertex.width) / 2 + gap);
    // Dummies weigh more, which keeps long edges straight.
    const weight = vertex.width ? 1 : 2;
    let block = { sum: weight * (targets[at] - offsets[at]), weight, start: at };
    for (
      let last = blocks.at(-1);
      last && last.sum / last.weight > block.sum / block.weight;
      last = blocks.at(-1)
    ) {
      block = { sum: last.sum + block.sum, weight: last.weight + block.weight, start: last.start };
      blocks.pop();
    }
    blocks.push(block);
  });
  blocks.forEach(({ sum, weight, start }, place) => {
    const end = blocks[place + 1]?.start ?? layer.length;
    for (let at = start; at < end; at++) layer[at].x = sum / weight + offsets[at];
  });
}

/** @param {Vertex[][]} layers */
function arrange(layers) {
  for (const layer of layers)
    spread(
      layer,
      layer.map(() => 0),
    );
  for (let sweep = 0; sweep < ORDERING_SWEEPS + PLACING_SWEEPS; sweep++) {
    const isDownwards = sweep % 2 === 0;
    for (const layer of isDownwards ? layers : layers.toReversed()) {
      for (const vertex of layer) vertex.x = barycentre(vertex, isDownwards);
      if (sweep < ORDERING_SWEEPS) layer.sort((a, b) => a.x - b.x);
      spread(
        layer,
        layer.map((vertex) => vertex.x),
      );
    }
  }
}

/**
 * A repeated pattern makes a long graph drift sideways. This takes off the running mean.
 * @param {Vertex[][]} layers
 */
function straighten(layers) {
  if (layers.length <= 2 * DRIFT_LAYERS) return;
  const middles = layers.map((layer) => (layer[0].x + layer[layer.length - 1].x) / 2);
  layers.forEach((layer, at) => {
    const near = middles.slice(Math.max(0, at - DRIFT_LAYERS), at + DRIFT_LAYERS);
    const drift = near.reduce((sum, it) => sum + it) / near.length;
    for (const vertex of layer) vertex.x -= drift;
  });
}

/**
 * Sets each box's `x` and `y`, from the top left corner of the whole.
 * @param {{x: number, y: number, width: number, height: number}[]} boxes
 * @param {number[][]} readers for each box, the later boxes that read it
 * @param {number} entries how many of the first boxes are ports, where edges come in
 * @param {number} exits how many of the last are ports, where edges leave
 */
export function layOutLayers(boxes, readers, entries, exits) {
  /** @type {Vertex[]} */
  const vertices = layersWithPorts(readers, entries, exits).map((layer, box) => {
    return {
      layer,
      width: boxes[box].width,
      height: boxes[box].height,
      x: 0,
      above: [],
      below: [],
    };
  });
  const chains = makeChains(vertices, readers);
  const all = vertices.concat(chains.flat());
  /** @type {Vertex[][]} */
  const layers = [];
  for (const vertex of all) {
    layers[vertex.layer] ??= [];
    layers[vertex.layer].push(vertex);
  }
  arrange(layers);
  straighten(layers);

  const left = all.reduce((least, it) => Math.min(least, it.x - it.width / 2), Infinity);
  const right = all.reduce((most, it) => Math.max(most, it.x + it.width / 2), -Infinity);
  const heights = layers.map((layer) => layer.reduce((most, it) => Math.max(most, it.height), 0));
  const tops = [0];
  for (const [layer, height] of heights.entries()) tops.push(tops[layer] + height + LAYER_GAP);
  vertices.forEach(({ x, width, height, layer }, box) => {
    boxes[box].x = x - width / 2 - left;
    boxes[box].y = tops[layer] + (heights[layer] - height) / 2;
  });
  return {
    width: right - left,
    height: tops[layers.length] - LAYER_GAP,
    /**
     * The points of an edge between its layers, from the bottom of the first to the top of the
     * last, or null if it has no dummies.
     * @param {number} from
     * @param {number} to
     * @param {number} x where the whole has come to lie
     * @param {number} y
     */
    route(from, to, x, y) {
      const [start, end] = [vertices[from].layer, vertices[to].layer];
      if (end - start - 1 > chains[from].length) return null;
      const bends = chains[from].slice(0, end - start - 1).flatMap((it) => {
        const [across, top] = [x + it.x - left, y + tops[it.layer]];
        return [across, top, across, top + heights[it.layer]];
      });
      return { exit: y + tops[start] + heights[start], bends, entry: y + tops[end] };
    },
  };
}
