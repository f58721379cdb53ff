// DOM helpers.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// `checkbox` is in the legend of a fieldset, where it stays enabled. A disabled fieldset's other inputs are not validated.
export function setFieldsetEnabled(checkbox, isEnabled) {
  checkbox.checked = isEnabled;
  checkbox.closest("fieldset").disabled = !isEnabled;
}

export function setMessage(id, text, isError = false) {
  getElement(id).textContent = text;
  getElement(id).classList.toggle("error", isError);
}

// Also scrolls the message into view, because it may be far from the control that caused it.
export function showMessage(id, text, isError = false) {
  setMessage(id, text, isError);
  getElement(id).scrollIntoView({ block: "nearest" });
}
