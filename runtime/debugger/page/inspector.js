// The chosen node or scope: what it is, where it comes from, and what it reads and feeds.

import { canStep, order } from "./controls.js";
import { button, make, part, refill, sourceLine } from "./dom.js";
import { enable } from "./focus.js";
import { count, counted } from "./format.js";
import { tensorPanel } from "./tensor/panel.js";
import { editWatchpoint } from "./watchpoints.js";

/** @typedef {import("./graph/model.js").Model} Model */

const MOST_NEIGHBOURS = 12;

/** @param {(choice: Choice) => void} choose */
export function inspector(choose) {
  const tensor = tensorPanel(choose);

  /**
   * @param {string} title
   * @param {Choice[]} choices
   */
  function links(title, choices) {
    const shown = choices.slice(0, MOST_NEIGHBOURS);
    const buttons = shown.map((it) => button("link name", () => choose(it), it.name));
    const rest = choices.length - shown.length;
    const more = rest > 0 && `and ${count(rest)} more`;
    return shown.length ? [make("dt", {}, title), make("dd", {}, ...buttons, more)] : [];
  }

  /**
   * @param {Choice} choice
   * @param {Model | null} model
   */
  function facts({ name, hit, place = 0, step = hit?.step }, model) {
    const item = model?.find(name);
    /** The way from a hit stays in its step. @param {Item[] | undefined} items */
    const named = (items = []) => items.map((it) => ({ name: it.name, step }));
    // A hit has what its node read at that moment, which outlives the job.
    const evidence = (hit && place === 0 ? hit.tensors : []).map((it, at) => ({
      name: it.node,
      hit,
      place: at,
    }));
    const attributes = (item?.node?.attributes ?? []).flatMap(([key, value]) => [
      make("dt", {}, key),
      make("dd", {}, make("code", {}, value)),
    ]);
    return make(
      "dl",
      "facts",
      ...links(
        "Reads",
        evidence.length > 1 ? evidence.slice(1) : named(item && model?.inputsOf(item)),
      ),
      ...links("Feeds", named(item && model?.readersOf(item))),
      ...links("Input of", hit && place > 0 ? [{ name: hit.tensors[0].node, hit }] : []),
      ...attributes,
    );
  }

  /**
   * @param {Choice} choice
   * @param {Model | null} model
   * @param {boolean} canRun
   */
  function describe(choice, model, canRun) {
    const { name } = choice;
    const item = model?.find(name);
    const kind = item?.node
      ? [item.node.op, ...item.node.outputs]
      : [item && counted(item.size, "node")];
    const isOperation = Boolean(item?.node?.inputs.length);
    return [
      make("h2", "name", name),
      make(
        "div",
        "row",
        make("span", "kind", kind.filter(Boolean).join(" · ")),
        button("quiet", () => editWatchpoint({ target: { names: [name] } }), "Watch…"),
        isOperation &&
          enable(
            button("quiet once", () => order({ node: name }), "Run to here"),
            canRun,
          ),
      ),
      ...(item?.node?.frames ?? []).map(sourceLine),
      facts(choice, model),
    ];
  }

  return {
    /**
     * @param {State} state
     * @param {number} rank
     * @param {Choice | null} choice
     * @param {Model | null} model
     */
    show(state, rank, choice, model) {
      refill(part("node"), [choice, model?.id, canStep(state)], () =>
        choice
          ? describe(choice, model, canStep(state))
          : [make("p", "hint", "Choose a node or a hit to see its tensor.")],
      );
      const item = choice && model?.find(choice.name);
      const isScope = item && !item.node;
      tensor.show(state, rank, isScope ? null : choice, item?.node?.outputs.length ?? 1);
    },
  };
}
