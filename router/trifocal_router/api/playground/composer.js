// The message being written, which is a draft: { text, images: [{ name, url }] }.

import { announce, button, byId, element } from "./dom.js";

const form = byId("composer");
const prompt = byId("prompt");
let images = [];
let reading = Promise.resolve(); // files are read one after another, so that they keep their order

export function setUpComposer(onSend) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await reading;
    if (!isEmpty()) onSend();
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });

  const picker = byId("files");
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    attach(picker.files);
    picker.value = ""; // or the same file could not be picked again
  });
  document.addEventListener("paste", (event) => receive(event, event.clipboardData.files));
  document.addEventListener("drop", (event) => receive(event, event.dataTransfer.files));
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.add("dropping");
  });
  for (const type of ["dragleave", "drop"]) document.addEventListener(type, () => form.classList.remove("dropping"));
}

export function takeDraft() {
  const draft = { text: prompt.value, images };
  prompt.value = "";
  showImages([]);
  return draft;
}

/** Gives back a message that got no answer, unless another has been begun. */
export function restoreDraft(draft) {
  if (!isEmpty()) return;
  prompt.value = draft.text;
  showImages(draft.images);
}

/** Swaps Send and Stop, without losing the focus along with the button. */
export function showBusy(busy) {
  const shown = byId(busy ? "stop" : "send");
  const hidden = byId(busy ? "send" : "stop");
  if (document.activeElement === hidden) prompt.focus();
  shown.hidden = false;
  hidden.hidden = true;
}

const isEmpty = () => !prompt.value.trim() && !images.length;

function receive(event, files) {
  if (!files.length) return;
  event.preventDefault();
  attach(files);
}

function attach(files) {
  announce("");
  for (const file of files) {
    if (file.type && !file.type.startsWith("image/")) {
      announce(`${file.name} is not an image.`);
      continue;
    }
    reading = reading
      .then(() => dataUri(file))
      .then((url) => showImages([...images, { name: file.name, url }]))
      .catch(() => announce(`${file.name} cannot be read.`));
  }
}

function dataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

function showImages(shown) {
  images = shown;
  byId("attachments").replaceChildren(...images.map(thumbnail));
}

function thumbnail(image) {
  const remove = () => {
    showImages(images.filter((other) => other !== image));
    prompt.focus();
  };
  const picture = element("img", { src: image.url, alt: image.name });
  return element("li", {}, picture, button("×", remove, { "aria-label": `Remove ${image.name}` }));
}
