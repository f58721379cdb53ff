// The playground's entry point: its state and event handlers.

import { clearPanel, streamCompletion } from "./completions.js";
import { createElement, getElement, setFieldsetEnabled, setMessage, showMessage } from "./dom.js";
import { EXAMPLES, applyPreset } from "./examples.js";
import { API_BASE_URL, fetchApi, fetchResponse, runWithTimeout } from "./http.js";
import { getResponseFormat, getSchemaError, isJsonMode } from "./schema.js";
import { buildSteering, getMethodSettings, getSelectedProfile, renderProfiles, renderRecommendedSettings } from "./settings.js";
import { formatCurlSnippet, formatPythonSnippet } from "./snippets.js";

const PANEL_IDS = ["plain", "steered"];
// `image` has `dataUrl`, and `fileName` or `sourceUrl` if generated code can read the image from there.
let model, image, generationController, formatSnippet;
// By panel ID: the `getRequestKey` of the displayed completion.
let displayedRequestKeys = {};

// Loads the model name and the profiles. Returns whether that succeeded.
async function loadServerInfo() {
  setMessage("status", "Connecting…");
  try {
    const [modelList, profileList] = await runWithTimeout((signal) =>
      Promise.all(["models", "steering/profiles"].map(async (route) => (await fetchApi(route, { signal })).json())));
    getElement("model").textContent = model = modelList.data[0].id;
    getElement("max-tokens").max = modelList.data[0].max_model_len - 1;
    renderProfiles(profileList.data);
    refreshOutputs();
    setMessage("status", profileList.data.length ? "" : "The server has no profile, so abstain is the only method.");
    return true;
  } catch (error) {
    showMessage("status", error.message, true);
    return false;
  }
}

const getRequestKey = (panelId) => JSON.stringify([buildRequestBody(null, panelId), getSelectedProfile()?.sha256]);

function getInputError() {
  if (!image) return "Choose an image first.";
  if (!getElement("question").value.trim()) return "Type a question first.";
  if (getSchemaError()) return getSchemaError();
  const invalidInput = getElement("form").querySelector("input:invalid");
  if (!invalidInput) return null;
  const label = invalidInput.name ? `${invalidInput.closest("fieldset").name} ${invalidInput.name}` : "Max tokens";
  return `${label}: ${invalidInput.validationMessage}`;
}

function buildRequestBody(imageUrl, panelId = "steered") {
  const imageParts = imageUrl ? [{ type: "image_url", image_url: { url: imageUrl } }] : [];
  const content = [...imageParts, { type: "text", text: getElement("question").value }];
  return {
    model,
    messages: [{ role: "user", content }],
    temperature: 0,
    max_tokens: +getElement("max-tokens").value,
    response_format: getResponseFormat(),
    steering: buildSteering(panelId === "steered"),
  };
}

function stopGeneration() {
  generationController?.abort();
  getElement("stop").disabled = true;
}

async function generateCompletions() {
  if (getInputError()) return showMessage("status", getInputError(), true);
  if (!(await loadServerInfo())) return;
  stopGeneration();
  const { signal } = (generationController = new AbortController());
  getElement("claim-legend").hidden = isJsonMode();
  getElement("field-legend").hidden = !isJsonMode();
  getElement("stop").disabled = false;
  const completions = PANEL_IDS.map(async (panelId) => {
    displayedRequestKeys[panelId] = getRequestKey(panelId);
    getElement(panelId).ariaBusy = true;
    await streamCompletion(panelId, buildRequestBody(image.dataUrl, panelId), getMethodSettings(), signal);
    if (!signal.aborted) getElement(panelId).ariaBusy = false;
  });
  refreshOutputs();
  if (getElement("results").getBoundingClientRect().top > innerHeight / 2) getElement("results").scrollIntoView();
  await Promise.all(completions);
  if (!signal.aborted) stopGeneration();
}

// `source` has the `fileName` or `sourceUrl` of `file`, if it has either.
async function loadImage(file, source = {}) {
  if (!file) return;
  const dataUrl = await new Promise((resolve) => {
    Object.assign(new FileReader(), { onloadend: ({ target }) => resolve(target.result) }).readAsDataURL(file);
  });
  try {
    await Object.assign(new Image(), { src: dataUrl }).decode();
  } catch {
    return showMessage("status", `${file.name} is not an image that this browser can decode.`, true);
  }
  stopGeneration();
  PANEL_IDS.forEach(clearPanel);
  setMessage("status", "");
  displayedRequestKeys = {};
  image = { dataUrl, ...source };
  Object.assign(getElement("preview"), { src: dataUrl, hidden: false });
  getElement("hint").hidden = true;
  refreshOutputs();
}

async function loadExample({ fileName, preset }) {
  const sourceUrl = new URL(`playground/${fileName}`, location.href).href;
  try {
    const blob = await runWithTimeout(async (signal) => {
      const response = await fetchResponse(sourceUrl, { signal });
      if (!response.ok) throw new Error(`The server returned HTTP ${response.status}.`);
      return response.blob();
    });
    applyPreset(preset);
    await loadImage(new File([blob], fileName, { type: blob.type }), { sourceUrl });
  } catch (error) {
    showMessage("status", error.message, true);
  }
}

// Updates the outputs that depend on the form: the panels' stale labels and the snippet.
function refreshOutputs() {
  for (const panelId of PANEL_IDS) {
    const isStale = panelId in displayedRequestKeys && displayedRequestKeys[panelId] !== getRequestKey(panelId);
    getElement(panelId).parentElement.classList.toggle("stale", isStale);
    setMessage(`${panelId}-stale`, isStale ? "Out of date. Ask again." : "");
  }
  setMessage("copy-status", "");
  const code = formatSnippet && !getInputError() ? formatSnippet(API_BASE_URL, buildRequestBody, image) : "";
  // An embedded image is clipped on screen, but a selection still copies all of it.
  const base64 = code && image.dataUrl.slice(image.dataUrl.indexOf(",") + 1);
  const start = code.indexOf(base64);
  const clipBase64 = () => [code.slice(0, start), createElement("span", { className: "base64" }, base64), code.slice(start + base64.length)];
  getElement("snippet").replaceChildren(...(code && start >= 0 ? clipBase64() : [code]));
  getElement("snippet").hidden = !code;
}

async function copySnippet(formatter) {
  if (!model && !(await loadServerInfo())) return;
  if (getInputError()) return showMessage("copy-status", getInputError(), true);
  formatSnippet = formatter;
  refreshOutputs();
  try {
    await navigator.clipboard.writeText(getElement("snippet").textContent);
  } catch {
    // Without HTTPS, only localhost has navigator.clipboard.
    getSelection().selectAllChildren(getElement("snippet"));
    if (!document.execCommand("copy")) return showMessage("copy-status", "The browser denied clipboard access; copy the selected code.", true);
  }
  showMessage("copy-status", image.fileName ? `Copied. Run it in the directory that contains ${image.fileName}.` : "Copied.");
}

getElement("form").onsubmit = (event) => {
  event.preventDefault();
  generateCompletions();
};
// The browser shows a validation message only for a visible input.
getElement("form").addEventListener("invalid", () => (getElement("settings").open = true), true);
getElement("form").oninput = ({ target }) => {
  if (target.matches("legend [type=checkbox]")) setFieldsetEnabled(target, target.checked);
  refreshOutputs();
};
getElement("stop").onclick = () => {
  stopGeneration();
  for (const panelId of PANEL_IDS.filter((id) => getElement(id).ariaBusy === "true")) {
    setMessage(`${panelId}-note`, "Stopped.");
    getElement(panelId).classList.add("truncated");
    getElement(panelId).ariaBusy = false;
  }
};
getElement("profile").oninput = renderRecommendedSettings;
getElement("reset-settings").onclick = () => {
  renderRecommendedSettings();
  setFieldsetEnabled(getElement("use-abstain"), false);
  getElement("verify").checked = false;
  refreshOutputs();
};
getElement("api-key").onchange = loadServerInfo;
getElement("image-file").onchange = (event) => {
  const [file] = event.target.files;
  loadImage(file, { fileName: file?.name });
  event.target.value = "";
};
for (const button of document.querySelectorAll(".example")) {
  button.onclick = () => loadExample(EXAMPLES[button.value]);
}
getElement("curl").onclick = () => copySnippet(formatCurlSnippet);
getElement("python").onclick = () => copySnippet(formatPythonSnippet);
// A pasted or dropped image may come from another page and have no file, so snippets embed it.
document.onpaste = (event) => loadImage(event.clipboardData.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  loadImage(event.dataTransfer.files[0]);
};
loadServerInfo();
