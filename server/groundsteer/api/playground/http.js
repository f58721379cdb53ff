// HTTP requests to the server that serves this page.

import { getElement } from "./dom.js";

export const API_BASE_URL = new URL("v1", location.href).href;
export const TIMEOUT_SECONDS = 15;

// Calls `load` with an abort signal, and rejects if it takes longer than TIMEOUT_SECONDS.
export async function runWithTimeout(load) {
  const controller = new AbortController();
  const timer = setTimeout(() => controller.abort(), 1000 * TIMEOUT_SECONDS);
  try {
    return await load(controller.signal);
  } catch (error) {
    throw controller.signal.aborted ? new Error(`The server did not respond within ${TIMEOUT_SECONDS} seconds.`) : error;
  } finally {
    clearTimeout(timer);
  }
}

export async function fetchResponse(url, options) {
  return fetch(url, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
}

// Requests `route`, relative to API_BASE_URL, with the form's API key. Rejects on an error status.
export async function fetchApi(route, options = {}) {
  const apiKey = getElement("api-key").value.trim();
  if (/[^ -\xff]/.test(apiKey)) throw new Error("The API key contains a character that is invalid in an HTTP header.");
  const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetchResponse(`${API_BASE_URL}/${route}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new Error(apiKey ? "The API key is invalid." : "Enter the server's API key.");
  const errorBody = await response.json().catch(() => ({}));
  throw new Error(errorBody.error?.message ?? `The server returned HTTP ${response.status}.`);
}
