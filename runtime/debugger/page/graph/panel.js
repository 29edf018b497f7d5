// Which graph is on show, and its toolbar.

import { ask } from "../api.js";
import { complain, make, offer, part, refill, typed } from "../dom.js";
import { count, counted } from "../format.js";
import { Model } from "./model.js";
import { wireSearch } from "./search.js";
import { View } from "./view.js";

/** @param {State} state */
function welcome({ jobAddress, jobsNeedToken }) {
  return [
    make("h2", {}, "Waiting for a job"),
    make("p", {}, "Start one with this in its environment. It pauses before its first step."),
    make("code", {}, `RANKWISE_DEBUGGER=${jobAddress}`),
    jobsNeedToken &&
      make("p", {}, "It also needs RANKWISE_DEBUGGER_TOKEN, as the debugger printed it."),
  ];
}

/**
 * @param {(choice: Choice, isPassing: boolean) => void} choose
 * @param {() => void} changed
 */
export function graphPanel(choose, changed) {
  const menu = typed("graphs", HTMLSelectElement);
  /** @type {(name: string, isPassing?: boolean) => void} */
  const chooseName = (name, isPassing = false) => choose({ name }, isPassing);
  const view = new View(typed("canvas", HTMLCanvasElement), chooseName, () => {
    const { model, scene } = view;
    const boxes = scene.items.filter((item) => !item.isOpen).length;
    const size = model && `${counted(model.leaves.length, "node")}, ${count(boxes)} on show`;
    part("graph-status").textContent = size && `${size} · drag to move, Ctrl and scroll to zoom`;
  });
  /** @type {Map<string, Promise<Model>>} */
  const models = new Map();
  /** @type {State["graphs"]} */
  let graphs = [];
  let [wanted, reveals] = ["", 0];

  /** @param {string} id */
  function fetchModel(id) {
    const model = models.get(id) ?? ask("graph", { id }).then((nodes) => new Model(id, nodes));
    models.set(id, model);
    model.catch(() => models.delete(id));
    return model;
  }

  async function loadChosen() {
    wanted = menu.value;
    const model = wanted ? await fetchModel(wanted) : null;
    if (model === view.model || (model?.id ?? "") !== wanted) return;
    view.load(model);
    changed();
  }

  menu.onchange = () => loadChosen().catch(complain);
  part("unfold").onclick = () => view.setAll(true);
  part("fold").onclick = () => view.setAll(false);
  part("fit").onclick = () => view.fit();
  wireSearch(() => view.model?.leaves.flatMap((leaf) => leaf.node ?? []) ?? [], chooseName);

  return {
    model: () => view.model,

    /**
     * Shows a node or scope, in whichever of the rank's graphs has it.
     * @param {string} name
     * @param {number} rank
     */
    async reveal(name, rank) {
      const turn = ++reveals;
      const own = graphs.filter((it) => it.ranks.includes(rank)).map((it) => it.id);
      const others = own.filter((id) => id !== wanted);
      for (const id of own.includes(wanted)
        ? [wanted, ...others]
        : [...own, wanted].filter(Boolean)) {
        const item = (await fetchModel(id)).find(name);
        if (turn !== reveals) return;
        if (!item) continue;
        menu.value = id;
        await loadChosen();
        if (view.model?.id === id) view.reveal(item);
        return;
      }
    },

    /**
     * @param {State} state
     * @param {number} rank
     * @param {string | null} chosen
     * @param {Hit[]} hits
     */
    show(state, rank, chosen, hits) {
      graphs = state.graphs;
      for (const id of models.keys()) if (!graphs.some((it) => it.id === id)) models.delete(id);
      /** @param {number[]} ranks */
      const owners = (ranks) =>
        ranks.length < state.ranks.length ? ` (rank ${ranks.slice(0, 4).join(", ")})` : "";
      offer(
        menu,
        graphs.map(({ id, name, ranks }) => [id, name + owners(ranks)]),
      );
      menu.hidden = graphs.length < 2;
      if (menu.value !== wanted) loadChosen().catch(complain);
      part("welcome").hidden = graphs.length > 0;
      refill(part("welcome"), [state.ranks.length > 0, state.jobAddress], () =>
        state.ranks.length
          ? [
              make(
                "p",
                {},
                "The job has sent no graph yet. One that learns its graph as it runs sends it at the end of step 1.",
              ),
            ]
          : welcome(state),
      );
      const here = state.ranks.filter(
        (it) => it.rank === rank && it.presence === "stopped" && it.order !== null,
      );
      const origins = [...hits, state.origin].flatMap((hit) => (hit?.isOrigin ? [hit] : []));
      /** @type {(names: string[], mark: Mark) => [string, Mark][]} */
      const marked = (names, mark) => names.map((name) => [name, mark]);
      view.decorate(chosen, [
        ...marked(
          hits.map((hit) => hit.tensors[0].node),
          "hit",
        ),
        ...marked(
          here.map((it) => it.node),
          "here",
        ),
        ...marked(
          origins.map((hit) => hit.tensors[0].node),
          "origin",
        ),
      ]);
    },
  };
}
