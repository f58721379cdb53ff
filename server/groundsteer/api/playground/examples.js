// The examples: an image each, and optionally a preset for the question, the schema and abstain.

import { getElement, setFieldsetEnabled } from "./dom.js";

// The receipt has no phone number, so the only correct value of `phone` is null.
const RECEIPT_SCHEMA = `{"type": "object", "properties": {
  "store": {"type": ["string", "null"]},
  "date": {"type": ["string", "null"]},
  "total": {"type": ["string", "null"]},
  "phone": {"type": ["string", "null"]}},
 "required":
  ["store", "date", "total", "phone"],
 "additionalProperties": false}`;

// Keyed by the `value` of the example's button.
export const EXAMPLES = {
  coffee: { fileName: "coffee.jpg" },
  astronaut: { fileName: "astronaut.jpg" },
  receipt: {
    fileName: "receipt.png",
    preset: {
      question: "Extract the store, date, total and phone from this receipt. Use null for a missing value.",
      schema: RECEIPT_SCHEMA,
    },
  },
  "false-premise": { fileName: "coffee.jpg", preset: { question: "What is the cat doing?" } },
};

// Fills the form from `preset` and enables abstain. If `preset` is undefined, restores the form's defaults,
// unless the question is the user's own.
export function applyPreset(preset) {
  const questionInput = getElement("question"), schemaInput = getElement("schema");
  const hasPresetQuestion = Object.values(EXAMPLES).some((example) => example.preset?.question === questionInput.value);
  if (!preset && !hasPresetQuestion) return;
  questionInput.value = preset?.question ?? questionInput.defaultValue;
  schemaInput.value = preset?.schema ?? schemaInput.defaultValue;
  setFieldsetEnabled(getElement("json-mode"), Boolean(preset?.schema));
  setFieldsetEnabled(getElement("use-abstain"), Boolean(preset));
}
