// Building the page. Strings become text nodes here, and nothing is ever parsed as markup.

import { Outdated } from "./api.js";
import { sentence } from "./format.js";

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} properties or just its class
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/**
 * @param {string} className
 * @param {() => unknown} onclick
 * @param {Child[]} children
 */
export function button(className, onclick, ...children) {
  return make("button", { type: "button", className, onclick }, ...children);
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 * @returns {Kind}
 */
export function typed(id, kind) {
  const element = document.getElementById(id);
  if (!(element instanceof kind)) throw new Error(`the page lacks #${id}`);
  return element;
}

/** @param {string} id */
export const part = (id) => typed(id, HTMLElement);

/** @type {WeakMap<Element, string>} */
const shownFor = new WeakMap();

/** @param {Element} control */
export const identity = (control) =>
  control.getAttribute("value") ?? control.ariaLabel ?? control.textContent;

/**
 * Fills an element afresh only if `key` has changed, so that focus and clicks survive updates.
 * @param {Element} element
 * @param {unknown} key
 * @param {() => Child[]} build
 */
export function refill(element, key, build) {
  const text = JSON.stringify(key);
  if (shownFor.get(element) === text) return;
  shownFor.set(element, text);
  const focused = element.querySelector("button:focus");
  fill(element, ...build());
  if (!focused) return;
  const buttons = [...element.querySelectorAll("button")];
  buttons.find((it) => identity(it) === identity(focused))?.focus({ preventScroll: true });
}

/**
 * Sets a menu's options, and keeps its choice if that is still among them.
 * @param {HTMLSelectElement} select
 * @param {[string, string][]} options each a value and a label
 */
export function offer(select, options) {
  const chosen = select.value;
  refill(select, options, () => options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}

/** @param {Frame} frame */
export function sourceLine({ file, line, code }) {
  const place = make("span", "place", `${file}:${line}`);
  return make("span", { className: "source", title: code }, place, code && make("code", {}, code));
}

/** The panels are stacked, and the page scrolls. The style sheets have the same width. */
export const narrow = matchMedia("(width < 900px)");

let toastTimer = 0;

/** @param {unknown} error */
export function complain(error) {
  if (error instanceof Outdated) return;
  const toast = part("toast");
  toast.textContent = sentence(error);
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.toggleAttribute("hidden", true), 6000);
}
