// What the server answers, and what the page's modules pass to each other.

/** A number, or "NaN", "Infinity" or "-Infinity". */
type Real = number | string;

interface State {
  version: number;
  /** Tells this run of the server from any other. */
  run: string;
  jobAddress: string;
  jobsNeedToken: boolean;
  refusals: Refusal[];
  /** Counts the jobs that have attached. */
  job: number;
  worldSize: number;
  goal: "run" | "pause" | "exit";
  /** The step to whose end the ranks may run, if that is the goal. */
  lastStep: number | null;
  /** How the last order went, if not as the user may have expected. */
  notice: string;
  /** The first rank that failed or was lost. */
  firstFailure: number | null;
  wasWatched: boolean;
  ranks: Rank[];
  graphs: { id: string; name: string; size: number; ranks: number[] }[];
  watchpoints: Record<string, Watchpoint>;
  hits: { count: number; dropped: number; version: number };
  /** Where a NaN or an infinity began: the first since the user went on from the last. */
  origin: Hit | null;
  pausedBy: Hit | null;
}

interface Rank {
  rank: number;
  host: string;
  pid: number;
  program: string;
  presence: "running" | "stopped" | "finished" | "failed" | "exited" | "lost";
  step: number;
  /** How many kernels have run, or null at a step's end. */
  order: number | null;
  node: string;
  blockedIn: string;
  isHeld: boolean;
  isSilent: boolean;
  trouble: string;
}

interface Seen {
  run: string;
  job: number;
  hit: number | null;
}

interface Refusal {
  who: string;
  reason: string;
  count: number;
  /** In seconds since 1970. */
  time: number;
}

interface Wait {
  call: string;
  site: string;
  /** In seconds. */
  waiting: number;
  waitsFor: number[];
  /** How many more ranks it waits for. */
  unlisted: number;
}

interface Health {
  rank: number;
  /** Null if the rank has gone, or is silent. */
  now: Wait | null;
  /** How much of each second it waited, the oldest first, and how much of them all. */
  percentages: number[];
  percentage: number;
  mostAwaited: number | null;
}

interface Frame {
  file: string;
  line: number;
  code: string;
}

interface GraphNode {
  name: string;
  op: string;
  inputs: number[];
  outputs: string[];
  attributes: [string, string][];
  frames: Frame[];
  collective: boolean;
}

interface Condition {
  id: string;
  label: string;
  parameters: [string, number | null][];
}

interface Watchpoint {
  condition: string;
  parameters: Record<string, number>;
  target: "all" | "parameters" | { names: string[] };
  pauses: boolean;
  /** Its names that mean nothing in the job's graphs. */
  unmatched?: string[];
}

interface Hit {
  id: number;
  rank: number;
  step: number;
  op: string;
  source: Frame | null;
  watchpoint: number;
  condition: string;
  isOrigin: boolean;
  isPassedOn: boolean;
  errorCode: number;
  /** A parameter's name, its threshold and the value found. */
  findings: [string, Real, Real][];
  statistics: Statistics | null;
  /** The one that hit, then those that its node read. */
  tensors: { node: string; slot: number; id: number | null }[];
}

interface Statistics {
  count: number;
  nan: number;
  positiveInfinite: number;
  negativeInfinite: number;
  zero: number;
  negative: number;
  min: Real | null;
  max: Real | null;
  mean: Real | null;
  sd: Real | null;
}

interface Histograms {
  values: number[];
  magnitudes: number[];
  leastExponent: number;
  firstNonFinite: number[] | null;
}

interface Summary {
  statistics: Statistics | null;
  /** Null if the value is too large to hold. */
  histograms: Histograms | null;
}

interface Tensor extends Summary {
  id: number;
  rank: number;
  node: string;
  slot: number;
  step: number;
  takenIn: number;
  dtype: string;
  shape: number[];
}

/** A tensor, or its difference from another. */
interface Source {
  id: number;
  minus?: number;
}

interface Table {
  rows: number;
  columns: number;
  row: number;
  column: number;
  rowLabels: string[];
  columnLabels: string[];
  cells: string[][];
}

interface HeatMap {
  rows: number;
  columns: number;
  blockRows: number;
  blockColumns: number;
  cells: Real[][];
}

/** What the user is looking at. */
interface Choice {
  /** A node, or a scope, which ends in "/". */
  name: string;
  /** The hit that led here, if one did, and which of its tensors this is. */
  hit?: Hit;
  place?: number;
  /** The step of the hit that led here by way of other nodes. */
  step?: number;
}

/** A node or a scope of the graph. Its box is valid while it is on show. */
interface Item {
  name: string;
  label: string;
  parent: Item | null;
  depth: number;
  children: Item[];
  /** Null for a scope. */
  node: GraphNode | null;
  /** How many nodes it holds. */
  size: number;
  /** The place of its first operation, or -1 if it has only inputs and parameters. */
  order: number;
  isOpen: boolean;
  x: number;
  y: number;
  width: number;
  height: number;
}

interface Link {
  from: Item;
  to: Item;
  /** x and y in turn. */
  points: number[];
  /** It runs upwards, or is too long to have been routed. */
  isStray: boolean;
}

/** The graph as it is folded now. Scopes come before what they hold. */
interface Scene {
  items: Item[];
  links: Link[];
}

interface Camera {
  /** The point of the graph at the middle of the canvas. */
  x: number;
  y: number;
  zoom: number;
}

type Mark = "origin" | "hit" | "here";
