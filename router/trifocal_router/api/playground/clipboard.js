// Copying text. `navigator.clipboard` exists only on HTTPS and localhost, and a server is often on neither.

/** Returns whether the browser allowed it. */
export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyByCommand(text);
  }
}

/** Hands the text to the copy event, since a text area that held it would take seconds to lay out a photo. */
function copyByCommand(text) {
  let copied = false;
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
    copied = true;
  };
  getSelection().selectAllChildren(document.querySelector("h1")); // some browsers copy only if there is a selection
  document.addEventListener("copy", supply);
  document.execCommand("copy");
  document.removeEventListener("copy", supply);
  getSelection().removeAllRanges();
  return copied;
}
