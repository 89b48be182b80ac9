// The settings form, and the request that it describes.

import { byId } from "./dom.js";

const form = byId("settings");
const panel = byId("settings-panel");

export function setUpSettings() {
  panel.open = matchMedia("(min-width: 1100px)").matches; // where the style sheet gives it a column
  form.addEventListener("change", showMode);
  showMode();
}

function showMode() {
  for (const fieldset of form.querySelectorAll("[data-mode]")) {
    fieldset.disabled = fieldset.dataset.mode !== form.elements.mode.value;
  }
}

/** Points out the first invalid field, if there is one. */
export function checkSettings() {
  if (!form.checkValidity()) panel.open = true;
  return form.reportValidity();
}

/** An empty field is left out, so that the server's default holds. */
export function buildRequest(messages) {
  const { mode, system } = form.elements;
  const request = { messages: [...messages] };
  if (system.value.trim()) request.messages.unshift({ role: "system", content: system.value });
  for (const input of form.querySelectorAll("input[type=number]:enabled")) {
    if (input.value) request[input.name] = input.valueAsNumber;
  }
  // A beam's score is computed from its tokens' log-probabilities.
  if (mode.value === "beams") Object.assign(request, { use_beam_search: true, logprobs: true });
  return request;
}
