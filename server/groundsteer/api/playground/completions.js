// Streams a completion into its panel, "plain" or "steered", and shows its scores.

import { getElement, setMessage } from "./dom.js";
import { TIMEOUT_SECONDS, fetchApi } from "./http.js";
import { createClaimElement, createScoreElements } from "./scores.js";

// Keyed by `claims_skipped`, `fields_skipped` and `methods.retract.skipped`. An unlisted reason is shown verbatim.
const SKIP_REASONS = new Map([
  ["language", "scoring does not cover this answer's language"],
  ["no_image", "the request has no image"],
  ["no_answer", "the completion contains only reasoning or a tool call"],
  ["no_json", "the answer contains no JSON"],
  ["incomplete", "part of the answer could not be scored"],
  ["grammar", "the completion is constrained by a grammar"],
  ["tools", "the request defines tools"],
]);
const describeSkipReason = (reason) => SKIP_REASONS.get(reason) ?? reason;

// Yields the JSON payload of each server-sent event. A read error ends the stream.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function describeAbstain({ removed = [], kept = [], premise }) {
  if (premise) return `abstain rejected the premise "${premise}"`;
  const keptDescription = kept.length ? ` and kept ${kept.length} that the schema requires` : "";
  return removed.length || kept.length ? `abstain removed ${formatCount(removed.length, "value")}${keptDescription}` : "abstain changed nothing";
}

function describeMethod(name, methodReport, { alpha, retries }, tokenCount) {
  const { active_tokens, retractions, skipped } = methodReport;
  if (skipped) return `${name} was skipped: ${describeSkipReason(skipped)}`;
  if (name === "abstain") return describeAbstain(methodReport);
  if (retries === 0) return `${name} changed nothing with 0 retries`;
  if (retractions !== undefined) return `${name} made ${formatCount(retractions, "retraction")}`;
  const tokens = `${active_tokens} of ${tokenCount} tokens`;
  return alpha === 0 ? `${name} changed nothing at strength 0 (its gate was active on ${tokens})` : `${name} was active on ${tokens}`;
}

// `methodSettings` has only the enabled methods. The report also lists the no-op method of `buildSteering`.
function describeMethods(report, methodSettings) {
  const descriptions = Object.entries(report?.methods ?? {})
    .filter(([name]) => name in methodSettings)
    .map(([name, methodReport]) => describeMethod(name, methodReport, methodSettings[name], report.tokens));
  return descriptions.join("; ") || "No method is enabled";
}

function getUncheckedWarning(report, requestBody) {
  if (report?.fields_skipped) return `Not checked for unsupported values: ${describeSkipReason(report.fields_skipped)}.`;
  if (requestBody.steering.fields) return report?.fields ? "" : "Not checked for unsupported values.";
  // The server wrote this answer, and it has no claims.
  if (report?.methods?.abstain?.premise) return "";
  if (report?.claims_skipped) return `Not checked for absent objects: ${describeSkipReason(report.claims_skipped)}.`;
  return typeof report?.p_any_absent === "number" ? "" : "Not checked for absent objects.";
}

export function clearPanel(panelId) {
  getElement(panelId).replaceChildren();
  getElement(`${panelId}-scores`).replaceChildren();
  getElement(panelId).classList.remove("truncated");
  setMessage(`${panelId}-note`, "");
  setMessage(`${panelId}-unchecked`, "");
}

export async function streamCompletion(panelId, requestBody, methodSettings, signal) {
  const panel = getElement(panelId);
  const noteId = `${panelId}-note`;
  // The text after the last claim, and its offset. The server counts code points, not UTF-16 units.
  const trailingText = new Text();
  let trailingTextStart = 0, finishReason, stallTimer;
  // The request stays open, because a busy server may still respond.
  const restartStallTimer = () => {
    clearTimeout(stallTimer);
    const cause = requestBody.steering.abstain ? "abstain buffers the answer until it is scored" : "the server is busy or hung";
    const message = `No response for ${TIMEOUT_SECONDS} seconds: ${cause}. Wait, or press Stop.`;
    stallTimer = setTimeout(() => finishReason || signal.aborted || setMessage(noteId, message, true), 1000 * TIMEOUT_SECONDS);
  };
  clearPanel(panelId);
  panel.append(trailingText);
  setMessage(noteId, "Processing the image…");
  restartStallTimer();
  try {
    const options = { method: "POST", body: JSON.stringify({ ...requestBody, stream: true }), signal };
    for await (const chunk of readEvents(await fetchApi("chat/completions", options))) {
      if (signal.aborted) return;
      restartStallTimer();
      if (chunk.error) throw new Error(chunk.error.message);
      const { delta = {}, steering: report, finish_reason } = chunk.choices[0] ?? {};
      trailingText.appendData(delta.content ?? "");
      for (const claim of report?.claims ?? []) {
        const codePoints = [...trailingText.data];
        trailingText.before(codePoints.slice(0, claim.start - trailingTextStart).join(""), createClaimElement(claim));
        trailingText.data = codePoints.slice(claim.end - trailingTextStart).join("");
        trailingTextStart = claim.end;
      }
      if (finish_reason) {
        finishReason = finish_reason;
        const summary = panelId === "steered" ? describeMethods(report, methodSettings) : "Unsteered output";
        setMessage(noteId, `${summary}.${finishReason === "length" ? " Truncated at the token limit." : ""}`);
        getElement(`${panelId}-scores`).replaceChildren(...createScoreElements(report ?? {}));
        setMessage(`${panelId}-unchecked`, getUncheckedWarning(report, requestBody));
      } else if (!finishReason) {
        setMessage(noteId, "Generating…");
      }
    }
    if (!finishReason) throw new Error("The connection was lost, so this answer is incomplete.");
  } catch (error) {
    if (signal.aborted) return;
    setMessage(noteId, error.message, true);
  } finally {
    clearTimeout(stallTimer);
  }
  panel.classList.toggle("truncated", finishReason !== "stop" && Boolean(panel.textContent));
}
