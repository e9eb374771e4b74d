// Copies text from the page, or a recorded request's exact bytes, to the clipboard.

/**
 * Copies the content at the button's `data-copy` URL or, if that is empty, the text beside it.
 * @param {HTMLElement} button
 * @param {(url: URL) => Promise<Response>} fetchResource
 */
export async function copyContent(button, fetchResource) {
  if (!button.dataset.copy) return writeClipboard(button.previousElementSibling?.textContent ?? "");
  const response = await fetchResource(new URL(button.dataset.copy, location.origin));
  if (!response.ok) throw new Error(await response.text());
  // `Response.text` would remove a byte order mark.
  return writeClipboard(new TextDecoder("utf-8", { ignoreBOM: true }).decode(await response.arrayBuffer()));
}

/** @param {string} text */
async function writeClipboard(text) {
  if (isSecureContext) return navigator.clipboard.writeText(text);
  // A page that is served to another machine without TLS has no Clipboard API.
  const listener = new AbortController();
  const setContent = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", setContent, { signal: listener.signal });
  const isCopied = document.execCommand("copy");
  listener.abort();
  if (!isCopied) throw new Error("The browser refused access to the clipboard.");
}
