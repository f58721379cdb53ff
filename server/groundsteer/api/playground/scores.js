// Builds the elements that show a report's scores: a claim, the premises and the table of fields.

import { createElement } from "./dom.js";

// A claim with a lower `p_absent` shows its percentage only on hover or focus.
const MIN_LABELED_P_ABSENT = 0.25;

const formatProbability = (probability) => (probability === null ? "not scored" : `${Math.round(100 * probability)}%`);

export function createClaimElement({ text, p_absent }) {
  const percentage = formatProbability(p_absent);
  const title = `${percentage} probability that this object is absent from the image`;
  const element = createElement("span", { className: "claim", tabIndex: 0, title }, text);
  element.dataset.percentage = percentage;
  element.classList.toggle("labeled", p_absent >= MIN_LABELED_P_ABSENT);
  element.style.setProperty("--probability", p_absent);
  return element;
}

function createProbabilityCell(probability) {
  const cell = createElement("td", { className: "probability" }, formatProbability(probability));
  cell.style.setProperty("--probability", probability ?? 0);
  return cell;
}

// Returns null if `rows` is empty.
function createTable(className, headings, rows) {
  if (!rows.length) return null;
  const headerRow = createElement("tr", {}, ...headings.map((heading) => createElement("th", { scope: "col" }, heading)));
  return createElement("table", { className }, createElement("thead", {}, headerRow), createElement("tbody", {}, ...rows));
}

function createPremiseTable({ premises = [] }) {
  const rows = premises.map(({ text, p_absent }) => createElement("tr", {}, createElement("td", {}, text), createProbabilityCell(p_absent)));
  return createTable("premises", ["Premise of the question", "p_absent"], rows);
}

// Lists the delivered fields, then the removed ones. The last column exists only if abstain ran.
function createFieldTable({ fields = [], methods: { abstain } = {} }) {
  const { removed = [], kept = [] } = abstain ?? {};
  // Not the pointer, because removing an array item changes the indices of the items after it.
  const getFieldKey = ({ value, p_error }) => JSON.stringify([value, p_error]);
  const keptKeys = new Set(kept.map(getFieldKey));
  const createRow = ({ pointer, value, p_error }, outcome) => createElement(
    "tr",
    { className: outcome === "removed" ? "removed" : "" },
    createElement("td", {}, pointer),
    createElement("td", { className: "value" }, JSON.stringify(value)),
    createProbabilityCell(p_error),
    ...(abstain ? [createElement("td", {}, outcome)] : []),
  );
  return createTable("fields", ["Pointer", "Value", "p_error", ...(abstain ? ["abstain"] : [])], [
    ...fields.map((field) => createRow(field, keptKeys.has(getFieldKey(field)) ? "kept: required by the schema" : "")),
    ...removed.map((field) => createRow(field, "removed")),
  ]);
}

// The elements below a finished completion. `report` is that of the choice's last chunk.
export function createScoreElements(report) {
  const calibrationNote = report.calibrated === false
    && createElement("p", { className: "note" }, "Not calibrated for this model: use the scores as a ranking, not as probabilities.");
  return [createFieldTable(report), createPremiseTable(report), calibrationNote].filter(Boolean);
}
