// Keeps the keyboard's place, and the second click of a double click, as the page changes.

import { identity } from "./dom.js";

/**
 * A button that is `disabled` would lose its focus, so it only says that it is.
 * @param {HTMLElement} control
 * @param {boolean} isEnabled
 */
export function enable(control, isEnabled) {
  control.setAttribute("aria-disabled", `${!isEnabled}`);
  return control;
}

/** A button may be made again between two clicks. @type {string | null} */
let clicked = null;

document.addEventListener(
  "click",
  (event) => {
    if (!(event.target instanceof Element)) return;
    const control = event.target.closest("button");
    const name = control && identity(control);
    // The first click may have put another button under the pointer.
    const isStray = event.detail > 1 && (name !== clicked || control?.matches(".once"));
    if (event.detail <= 1) clicked = name;
    if (control && (isStray || control.matches("[aria-disabled=true]"))) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);

/** What had the focus last, and then all that is around it. @type {HTMLElement[]} */
let focusPath = [];

document.addEventListener("focusin", (event) => {
  focusPath = event.composedPath().filter((it) => it instanceof HTMLElement);
});
document.addEventListener("pointerdown", () => {
  focusPath = [];
});

// When the focused control goes, the focus stays in its panel.
new MutationObserver(() => {
  const [last] = focusPath;
  if (!last || ![last, document.body].some((it) => it === document.activeElement)) return;
  if (last.checkVisibility()) return;
  const panel = focusPath.find((it) => it.matches("section, aside") && it.checkVisibility());
  (panel ?? document.getElementById("inspector"))?.focus({ preventScroll: true });
}).observe(document.body, { subtree: true, childList: true, attributeFilter: ["hidden"] });

/**
 * Makes a list of buttons one tab stop, inside which the arrows move.
 * @param {HTMLElement} list
 */
export function rove(list) {
  const buttons = () => [...list.querySelectorAll("button")];
  function settle() {
    const all = buttons();
    const stop =
      all.find((it) => it === document.activeElement) ??
      all.find((it) => it.matches("[aria-current=true], [aria-pressed=true]")) ??
      all[0];
    for (const it of all) it.tabIndex = it === stop ? 0 : -1;
  }
  // Firefox would stop at a list that scrolls.
  list.tabIndex = -1;
  const attributeFilter = ["aria-current", "aria-pressed"];
  new MutationObserver(settle).observe(list, { subtree: true, childList: true, attributeFilter });
  list.addEventListener("focusin", settle);
  list.addEventListener("keydown", (event) => {
    const all = buttons();
    const at = all.findIndex((it) => it.matches(":focus"));
    const across = all.filter((it) => it.offsetTop === all[0].offsetTop).length;
    const down = across < all.length ? across : 1;
    /** @type {Record<string, number>} */
    const places = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      ArrowUp: at - down,
      ArrowDown: at + down,
      Home: 0,
      End: all.length - 1,
    };
    if (!(event.key in places) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    all[Math.max(0, Math.min(all.length - 1, places[event.key]))]?.focus();
  });
}
