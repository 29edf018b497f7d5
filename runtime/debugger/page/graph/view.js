// The canvas: panning, zooming, folding and moving about, by pointer and by keyboard.

import { narrow } from "../dom.js";
import { boxOf, lineage } from "./model.js";
import { paint } from "./paint.js";
import { makeScene, TITLE_HEIGHT } from "./scene.js";

const [MOST_ZOOM, READABLE_ZOOM, DRAG_PIXELS] = [2.5, 0.6, 4];

/** @param {Item} item */
const middle = ({ x, width }) => x + width / 2;

export class View {
  /** @type {import("./model.js").Model | null} */
  model = null;
  /** @type {Scene} */
  scene = { items: [], links: [] };
  /** @type {Camera} */
  #camera = { x: 0, y: 0, zoom: 1 };
  /** @type {Item | null} */
  #chosen = null;
  /** @type {[string, Mark][]} */
  #marks = [];
  #frame = 0;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {(name: string, isPassing: boolean) => void} choose is told if the user stays in the graph
   * @param {() => void} changed is called when the boxes on show have
   */
  constructor(canvas, choose, changed) {
    this.canvas = canvas;
    this.choose = choose;
    this.changed = changed;
    new ResizeObserver(() => this.#repaint()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.#repaint();
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.onpointerdown = (event) => this.#press(event);
    canvas.onkeydown = (event) => this.#key(event);
    canvas.addEventListener("pointermove", (event) => {
      canvas.title = this.#itemAt(event)?.name ?? "";
      canvas.style.cursor = canvas.title ? "pointer" : "";
    });
  }

  /** @param {import("./model.js").Model | null} model */
  load(model) {
    [this.model, this.#chosen] = [model, null];
    this.#layOut();
    this.#start();
  }

  /**
   * @param {string | null} chosen
   * @param {[string, Mark][]} marks of which later ones win
   */
  decorate(chosen, marks) {
    const item = (chosen !== null && this.model?.find(chosen)) || null;
    if (item === this.#chosen && `${marks}` === `${this.#marks}`) return;
    [this.#chosen, this.#marks] = [item, marks];
    this.#repaint();
  }

  /** Unfolds the scopes around an item, and brings it into view. @param {Item} item */
  reveal(item) {
    const folded = lineage(item)
      .slice(1)
      .filter((scope) => !scope.isOpen);
    for (const scope of folded) scope.isOpen = true;
    if (folded.length) this.#layOut();
    const { x, y, zoom } = this.#camera;
    const isInView =
      Math.abs(middle(item) - x) * zoom < this.canvas.clientWidth / 2 - 20 &&
      Math.abs(item.y + 19 - y) * zoom < this.canvas.clientHeight / 2 - 20;
    if (folded.length || !(isInView || item.isOpen) || zoom < READABLE_ZOOM) {
      this.#camera = { x: middle(item), y: item.y + 19, zoom: zoom < READABLE_ZOOM ? 0.9 : zoom };
    }
    this.#repaint();
  }

  /** @param {boolean} isOpen */
  setAll(isOpen) {
    for (const scope of this.model?.scopes ?? []) scope.isOpen = isOpen;
    this.#layOut();
    this.#start();
  }

  fit() {
    const { width = 0, height = 0 } = this.model?.root ?? {};
    this.#camera = { x: width / 2, y: height / 2, zoom: this.#zoomToFit() };
    this.#repaint();
  }

  #zoomToFit() {
    const { width = 1, height = 1 } = this.model?.root ?? {};
    return Math.min(1.1, this.canvas.clientWidth / width, this.canvas.clientHeight / height) || 1;
  }

  /** Shows the whole graph if it could be read, and otherwise its top. */
  #start() {
    this.fit();
    if (this.#camera.zoom >= READABLE_ZOOM || !this.scene.items.length) return;
    const first = this.scene.items.reduce((top, it) =>
      !it.isOpen && (top.isOpen || it.y < top.y) ? it : top,
    );
    const zoom = 0.8;
    const { x } = this.#camera;
    const fits = 2 * x * zoom < this.canvas.clientWidth;
    this.#camera = { x: fits ? x : middle(first), y: this.canvas.clientHeight / 2 / zoom, zoom };
  }

  #layOut() {
    this.scene = this.model ? makeScene(this.model) : { items: [], links: [] };
    this.changed();
  }

  /** The scope's title stays where it is on the screen. @param {Item} scope */
  #toggle(scope) {
    const { x, y } = scope;
    scope.isOpen = !scope.isOpen;
    this.#layOut();
    this.#move(scope.x - x, scope.y - y);
  }

  /**
   * @param {number} across
   * @param {number} down
   */
  #move(across, down) {
    this.#camera.x += across;
    this.#camera.y += down;
    this.#repaint();
  }

  #repaint() {
    if (this.#frame) return;
    this.#frame = requestAnimationFrame(() => {
      this.#frame = 0;
      const marks = new Map();
      for (const [name, mark] of this.#marks) {
        const item = this.model?.find(name);
        if (item) marks.set(boxOf(item), mark);
      }
      paint(this.canvas, this.scene, this.#camera, this.#chosen && boxOf(this.#chosen), marks);
    });
  }

  /** @param {MouseEvent} event */
  #pointAt({ offsetX, offsetY }) {
    const { x, y, zoom } = this.#camera;
    const { clientWidth, clientHeight } = this.canvas;
    return [x + (offsetX - clientWidth / 2) / zoom, y + (offsetY - clientHeight / 2) / zoom];
  }

  /** A box, or the scope whose title is there. @param {MouseEvent} event */
  #itemAt(event) {
    const [x, y] = this.#pointAt(event);
    return this.scene.items.findLast(
      (it) =>
        x >= it.x &&
        x <= it.x + it.width &&
        y >= it.y &&
        y <= it.y + (it.isOpen ? TITLE_HEIGHT : it.height),
    );
  }

  /**
   * @param {number} factor
   * @param {number[]} fixed the point that stays where it is
   */
  #zoom(factor, [x, y] = [this.#camera.x, this.#camera.y]) {
    const old = this.#camera;
    const zoom = Math.min(MOST_ZOOM, Math.max(this.#zoomToFit() / 2, old.zoom * factor));
    this.#camera = {
      x: x + ((old.x - x) * old.zoom) / zoom,
      y: y + ((old.y - y) * old.zoom) / zoom,
      zoom,
    };
    this.#repaint();
  }

  /** @param {WheelEvent} event */
  #wheel(event) {
    // The graph is then as wide as the page, which could not be scrolled past it.
    if (narrow.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { zoom } = this.#camera;
    const step = Math.max(-40, Math.min(40, event.deltaY));
    if (event.ctrlKey || event.metaKey) this.#zoom(Math.exp(-step / 150), this.#pointAt(event));
    else this.#move(event.deltaX / zoom, event.deltaY / zoom);
  }

  /** @param {PointerEvent} press */
  #press(press) {
    if (press.button !== 0) return;
    const { canvas } = this;
    let last = press;
    canvas.setPointerCapture(press.pointerId);
    canvas.onpointermove = (event) => {
      const [across, down] = [last.clientX - event.clientX, last.clientY - event.clientY];
      if (last === press && Math.hypot(across, down) < DRAG_PIXELS) return;
      last = event;
      this.#move(across / this.#camera.zoom, down / this.#camera.zoom);
    };
    canvas.onlostpointercapture = () => {
      canvas.onpointermove = null;
    };
    canvas.onpointerup = (event) => {
      const item = last === press && this.#itemAt(event);
      if (item && !item.node) this.#toggle(item);
      if (item) this.choose(item.name, !item.node);
    };
  }

  /**
   * The box that an arrow leads to: along a link if there is one, and otherwise the nearest.
   * @param {Item} from
   * @param {number} across
   * @param {number} down
   */
  #neighbour(from, across, down) {
    const linked = this.scene.links.flatMap((link) => {
      const [near, far] = down > 0 ? [link.from, link.to] : [link.to, link.from];
      return down && near === from ? [far] : [];
    });
    /** @param {Item} it */
    const isThatWay = (it) =>
      !it.isOpen && across * (middle(it) - middle(from)) + down * (it.y - from.y) > 1;
    /** @param {Item} it */
    const distance = (it) =>
      Math.hypot(middle(it) - middle(from), (across ? 4 : 1) * (it.y - from.y));
    const candidates = linked.length ? linked : this.scene.items.filter(isThatWay);
    return candidates.sort((a, b) => distance(a) - distance(b))[0];
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    const here = this.#chosen && boxOf(this.#chosen);
    /** @type {(across: number, down: number) => void} */
    const go = (across, down) => {
      const next = here ? this.#neighbour(here, across, down) : this.scene.items[0];
      if (next) this.choose(next.name, true);
    };
    /** @param {Item | null | undefined} scope */
    const toggle = (scope) => {
      if (!scope?.parent || scope.node) return;
      this.#toggle(scope);
      this.choose(scope.name, true);
    };
    /** @type {Record<string, () => void>} */
    const actions = {
      ArrowUp: () => go(0, -1),
      ArrowDown: () => go(0, 1),
      ArrowLeft: () => go(-1, 0),
      ArrowRight: () => go(1, 0),
      Enter: () => toggle(here),
      Backspace: () => toggle(here?.isOpen ? here : here?.parent),
      "+": () => this.#zoom(1.3),
      "=": () => this.#zoom(1.3),
      "-": () => this.#zoom(1 / 1.3),
      0: () => this.fit(),
    };
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }
}
