// The list of watchpoints, and their editor.

import { ask, request } from "./api.js";
import { button, complain, fill, make, offer, part, refill, typed } from "./dom.js";
import { number, parameter, sentence } from "./format.js";

/** @type {Watchpoint} */
const NON_FINITE = { condition: "non_finite", parameters: {}, target: "all", pauses: true };

const dialog = typed("editor", HTMLDialogElement);
const condition = typed("condition", HTMLSelectElement);
const target = typed("target", HTMLSelectElement);
const names = typed("names", HTMLTextAreaElement);
const pauses = typed("pauses", HTMLInputElement);

/** @type {Condition[]} */
let conditions = [];
/** The watchpoint that saving replaces. @type {number | undefined} */
let replaced;

async function loadConditions() {
  if (!conditions.length) conditions = await ask("conditions");
}

/** @param {Record<string, number>} [given] */
function showParameters(given) {
  const { parameters = [] } = conditions.find(({ id }) => id === condition.value) ?? {};
  // The protocol has this one, and no client reads it.
  const offered = parameters.filter(([name]) => name !== "equal_nan");
  const fields = offered.map(([name, usual]) => {
    const value = `${(given ? given[name] : usual) ?? ""}`;
    const input = make("input", {
      type: "number",
      step: "any",
      name,
      value,
      placeholder: "unused",
    });
    return make("label", "field", parameter(name).join(" "), input);
  });
  const tests = parameters.filter(([name]) => parameter(name)[1]);
  const hint =
    tests.length > 1 && make("p", "hint", "It hits when any test that is filled in holds.");
  fill(part("parameters"), ...fields, hint);
}

function showTarget() {
  names.hidden = target.value !== "names";
}

/**
 * Opens the editor.
 * @param {Partial<Watchpoint>} start
 * @param {number} [id] of the watchpoint that it replaces
 */
export async function editWatchpoint(start, id) {
  const watchpoint = { ...NON_FINITE, ...start };
  await loadConditions().catch(complain);
  offer(
    condition,
    conditions.map((it) => [it.id, it.label]),
  );
  replaced = id;
  condition.value = watchpoint.condition;
  target.value = typeof watchpoint.target === "string" ? watchpoint.target : "names";
  names.value = typeof watchpoint.target === "string" ? "" : watchpoint.target.names.join("\n");
  pauses.checked = watchpoint.pauses;
  showParameters(watchpoint.parameters);
  showTarget();
  fill(part("editor-error"));
  if (!dialog.open) dialog.showModal();
}

async function save() {
  const filled = [...part("parameters").querySelectorAll("input")].filter((input) => input.value);
  const listed = names.value.split("\n").map((line) => line.trim());
  const watchpoint = {
    condition: condition.value,
    parameters: Object.fromEntries(filled.map((input) => [input.name, input.valueAsNumber])),
    target: target.value === "names" ? { names: listed.filter(Boolean) } : target.value,
    pauses: pauses.checked,
  };
  if (replaced === undefined) await request("watch", watchpoint);
  else await request("rewatch", { id: replaced, watchpoint });
  dialog.close();
}

condition.onchange = () => showParameters();
target.onchange = showTarget;
part("editor-cancel").onclick = () => dialog.close();
part("add-watchpoint").onclick = () => editWatchpoint({});
part("watch-non-finite").onclick = () => ask("watch", NON_FINITE).catch(complain);
part("editor-form").onsubmit = (event) => {
  event.preventDefault();
  save().catch((error) => fill(part("editor-error"), sentence(error)));
};

/**
 * @param {number} id
 * @param {Watchpoint} watchpoint
 */
function row(id, watchpoint) {
  const { label = "" } = conditions.find((it) => it.id === watchpoint.condition) ?? {};
  const tests = Object.entries(watchpoint.parameters).map(([name, value]) =>
    [...parameter(name), number(value)].filter(Boolean).join(" "),
  );
  const watched = watchpoint.target;
  const where =
    watched === "all"
      ? "every node"
      : watched === "parameters"
        ? "every parameter"
        : watched.names.join(", ");
  const notes = [...tests, where, !watchpoint.pauses && "no pause"].filter(Boolean).join(" · ");
  const edit = button(
    "watchpoint",
    () => editWatchpoint(watchpoint, id),
    make("b", {}, label),
    make("span", {}, notes),
    !!watchpoint.unmatched?.length &&
      make("em", "error", `No node matches ${watchpoint.unmatched.join(", ")}`),
  );
  const remove = button("quiet", () => ask("unwatch", { id }).catch(complain), "×");
  Object.assign(remove, { ariaLabel: `Delete ${label}`, value: `delete ${id}` });
  return make("li", {}, edit, remove);
}

/** @param {State} state */
export async function showWatchpoints({ watchpoints }) {
  const all = Object.entries(watchpoints);
  part("watch-non-finite").hidden = all.length > 0;
  await loadConditions().catch(complain);
  refill(part("watchpoint-list"), [all, conditions.length], () =>
    all.map(([id, it]) => row(Number(id), it)),
  );
}
