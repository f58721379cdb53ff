// The profile selector and the method settings, built from GET /v1/steering/profiles.
// abstain needs no profile, so its fieldset is in index.html.

import { createElement, getElement } from "./dom.js";
import { isJsonMode } from "./schema.js";

let profiles = [];

export const getSelectedProfile = () => profiles[getElement("profile").selectedIndex];

export function renderProfiles(newProfiles) {
  const previousProfile = getSelectedProfile();
  profiles = newProfiles;
  getElement("profile").replaceChildren(...profiles.map(({ id }) => new Option(id, id, false, id === previousProfile?.id)));
  if (getSelectedProfile()?.sha256 !== previousProfile?.sha256) renderRecommendedSettings();
}

function createSettingField(name, { description, minimum, maximum, whole: isInteger }, value) {
  const input = createElement("input", { type: "number", name, min: minimum, max: maximum ?? "", step: isInteger ? 1 : "any", value });
  return createElement("label", { className: "setting" }, name, input, createElement("span", { className: "note" }, description));
}

export function renderRecommendedSettings() {
  const { methods = {}, recommendation } = getSelectedProfile() ?? {};
  getElement("methods").replaceChildren(...Object.entries(methods).map(([name, { summary, defaults, settings }]) => {
    const values = { ...defaults, ...recommendation[name] };
    const isRecommended = name in recommendation;
    // The server rejects a request that sets both `quantile` and `threshold`.
    if ("quantile" in values) delete values.threshold;
    const visibleSettings = Object.entries(settings).filter(([setting]) => setting in values);
    const checkbox = createElement("input", { type: "checkbox", id: `use-${name}`, checked: isRecommended });
    return createElement(
      "fieldset",
      { name, className: "method", disabled: !isRecommended },
      createElement("legend", {}, createElement("label", {}, checkbox, ` ${name}${isRecommended ? " (recommended)" : ""}`)),
      createElement("p", { className: "note" }, summary),
      ...visibleSettings.map(([setting, schema]) => createSettingField(setting, schema, values[setting])),
    );
  }));
}

function readSettingValues(fieldset) {
  const filledInputs = [...fieldset.querySelectorAll("[type=number]")].filter((input) => input.value);
  return Object.fromEntries(filledInputs.map((input) => [input.name, +input.value]));
}

// The settings in the form, keyed by the name of each enabled method.
function readEnabledMethods() {
  const enabledFieldsets = [...document.querySelectorAll("fieldset.method:enabled")];
  return Object.fromEntries(enabledFieldsets.map((fieldset) => [fieldset.name, readSettingValues(fieldset)]));
}

// The enabled methods' effective settings: an empty field takes the profile's default.
export function getMethodSettings() {
  return Object.fromEntries(
    Object.entries(readEnabledMethods()).map(([name, values]) => [name, { ...getSelectedProfile()?.methods[name]?.defaults, ...values }]),
  );
}

// A method with settings that cannot change the output. A request that names no method runs the recommendation.
function getNoOpMethod() {
  const { claims, methods = {} } = getSelectedProfile() ?? {};
  if (claims) return { retract: { retries: 0 } };
  const name = Object.keys(methods).find((name) => "alpha" in methods[name].settings);
  return name ? { [name]: { alpha: 0 } } : {};
}

// The `steering` field that requests the scores. It runs the enabled methods only if `isSteered`.
export function buildSteering(isSteered) {
  const methods = isSteered ? readEnabledMethods() : {};
  return {
    ...(getSelectedProfile() && { profile: getSelectedProfile().id }),
    ...(Object.keys(methods).length ? methods : getNoOpMethod()),
    [isJsonMode() ? "fields" : "claims"]: true,
    ...(getElement("verify").checked && { verify: true }),
  };
}
