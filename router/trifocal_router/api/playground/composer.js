// The message being written, which is a draft: { text, attachments }.

import { pageField, preview, readAttachment } from "./attachment.js";
import { announce, button, byId, element } from "./dom.js";

const form = byId("composer");
const prompt = byId("prompt");
let attachments = [];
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
  const draft = { text: prompt.value, attachments };
  prompt.value = "";
  showAttachments([]);
  return draft;
}

/** Gives back a message that got no answer, unless another has been begun. */
export function restoreDraft(draft) {
  if (!isEmpty()) return;
  prompt.value = draft.text;
  showAttachments(draft.attachments);
}

/** Swaps Send and Stop, without losing the focus along with the button. */
export function showBusy(busy) {
  const shown = byId(busy ? "stop" : "send");
  const hidden = byId(busy ? "send" : "stop");
  if (document.activeElement === hidden) prompt.focus();
  shown.hidden = false;
  hidden.hidden = true;
}

const isEmpty = () => !prompt.value.trim() && !attachments.length;

function receive(event, files) {
  if (!files.length) return;
  event.preventDefault();
  attach(files);
}

function attach(files) {
  announce("");
  for (const file of files) {
    reading = reading
      .then(() => readAttachment(file))
      .then((attachment) => {
        if (attachment) showAttachments([...attachments, attachment]);
        else announce(`${file.name} is neither an image nor a PDF.`);
      })
      .catch(() => announce(`${file.name} cannot be read.`));
  }
}

function showAttachments(shown) {
  attachments = shown;
  byId("attachments").replaceChildren(...attachments.map(thumbnail));
}

function thumbnail(attachment) {
  const remove = () => {
    showAttachments(attachments.filter((other) => other !== attachment));
    prompt.focus();
  };
  const shown = attachment.format ? preview(attachment, pageField(attachment)) : preview(attachment);
  return element("li", {}, shown, button("×", remove, { "aria-label": `Remove ${attachment.name}` }));
}
