// The settings form, and the request that it describes.

import { byId } from "./dom.js";

const form = byId("settings");
const panel = byId("settings-panel");

export function setUpSettings() {
  panel.open = matchMedia("(min-width: 1100px)").matches; // where the style sheet gives it a column
  form.addEventListener("change", showMode);
  form.elements.schema.addEventListener("input", checkSchema);
  showMode();
}

/** The choice shows only if there are adapters. One that is chosen stays so, if the server still has it. */
export function offerModels(names) {
  const { model } = form.elements;
  const offered = names.length > 1 ? names : [];
  const chosen = model.value;
  model.replaceChildren(...offered.map((name) => new Option(name, name, false, name === chosen)));
  model.closest("label").hidden = !offered.length;
}

function showMode() {
  for (const fieldset of form.querySelectorAll("[data-mode]")) {
    fieldset.disabled = fieldset.dataset.mode !== form.elements.mode.value;
  }
}

/** Whether it is a schema that can be enforced is for the server to say. */
function checkSchema() {
  const { schema } = form.elements;
  try {
    if (schema.value.trim()) JSON.parse(schema.value);
    schema.setCustomValidity("");
  } catch (error) {
    schema.setCustomValidity(`This is not JSON: ${error.message}`);
  }
}

/** Points out the first invalid field, if there is one. */
export function checkSettings() {
  checkSchema(); // the browser may have restored the field, with no event
  if (!form.checkValidity()) panel.open = true;
  return form.reportValidity();
}

export function apiKey() {
  return form.elements.key.value.trim();
}

/** An empty field is left out, so that the server's default holds. */
export function buildRequest(messages) {
  const { mode, model, schema, system, thinking } = form.elements;
  const request = { messages: [...messages] };
  if (model.value) request.model = model.value;
  if (system.value.trim()) request.messages.unshift({ role: "system", content: system.value });
  for (const input of form.querySelectorAll("input[type=number]:enabled")) {
    if (input.value) request[input.name] = input.valueAsNumber;
  }
  if (thinking.value) request.reasoning_effort = thinking.value === "on" ? "high" : "none";
  if (schema.value.trim()) {
    request.response_format = { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(schema.value) } };
  }
  // A beam's score is computed from its tokens' log-probabilities.
  if (mode.value === "beams") Object.assign(request, { use_beam_search: true, logprobs: true });
  return request;
}
