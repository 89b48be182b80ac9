// A file in a message: { name, url, size, format, pages }. Only a document has a format, which is "PDF" or "TIFF".

import { element } from "./dom.js";

const HEAD_BYTES = 1029; // in which a PDF has its signature
const TIFF_SIGNATURE = /^(II[*+]\0|MM\0[*+])/;

/** Returns the attachment, or null for a file that is neither an image nor a document. */
export async function readAttachment(file) {
  const format = await documentFormat(file);
  if (!format && file.type && !file.type.startsWith("image/")) return null;
  return { name: file.name, url: await dataUri(file), size: file.size, format, pages: "" };
}

/** Returns its part in a request. */
export function asPart({ name, url, format, pages }) {
  if (!format) return { type: "image_url", image_url: { url } };
  const file = { filename: name, file_data: url };
  if (pages.trim()) file.pages = pages.trim();
  return { type: "file", file };
}

/** Returns an image's picture, or a card for a document, which a browser cannot show as one. */
export function preview(attachment, ...details) {
  const { name, url, size, format } = attachment;
  if (!format) return element("img", { src: url, alt: name });
  const title = element("strong", { title: name, dir: "auto" }, name);
  return element("div", { class: "document" }, title, element("span", {}, `${format} · ${inUnits(size)}`), ...details);
}

/** Returns the field in which a document's pages are chosen. Whether the choice is sound is for the server to say. */
export function pageField(attachment) {
  const attributes = { placeholder: "all", title: "Such as 1-3,7,10-", "aria-label": `Pages of ${attachment.name}` };
  const input = element("input", { value: attachment.pages, autocomplete: "off", ...attributes });
  input.addEventListener("input", () => (attachment.pages = input.value));
  return element("label", {}, "Pages", input);
}

async function documentFormat(file) {
  const head = String.fromCharCode(...new Uint8Array(await file.slice(0, HEAD_BYTES).arrayBuffer()));
  if (TIFF_SIGNATURE.test(head)) return "TIFF";
  const isPdf = file.type.startsWith("image/") ? head.startsWith("%PDF-") : head.includes("%PDF-");
  return isPdf || file.type === "application/pdf" ? "PDF" : null;
}

function dataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

const inUnits = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
