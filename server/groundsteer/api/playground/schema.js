// JSON mode: the schema editor, and the `response_format` that it specifies.

import { getElement } from "./dom.js";

export const isJsonMode = () => getElement("json-mode").checked;

// Returns `{ schema }`, `{ error }` if the editor's text is not a JSON object, or `{}` outside JSON mode.
function parseSchema() {
  if (!isJsonMode()) return {};
  try {
    const schema = JSON.parse(getElement("schema").value);
    return schema instanceof Object && !Array.isArray(schema) ? { schema } : { error: "The schema must be a JSON object." };
  } catch (error) {
    return { error: `The schema is not valid JSON: ${error.message}` };
  }
}

export const getSchemaError = () => parseSchema().error;

// Undefined outside JSON mode, and while the schema is invalid.
export function getResponseFormat() {
  const { schema } = parseSchema();
  return schema && { type: "json_schema", json_schema: { name: "answer", schema } };
}
