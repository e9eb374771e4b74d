// Requests the page again and again, applies its changes, and says whether that works.
import { copyContent } from "./copy.js";
import { listPinnedNodes, patchNode } from "./patch.js";

const MIN_POLL_INTERVAL_MS = 500;
/** The delay after an update is at least this multiple of its duration, to limit the verifier's load. */
const POLL_BACKOFF_FACTOR = 4;
const MAX_POLL_INTERVAL_MS = 3000;
/** An update that takes longer is reported as not answered, and is awaited until its timeout. */
const SLOW_RESPONSE_MS = 2000;
const UPDATE_TIMEOUT_MS = 30_000;
const FEEDBACK_DURATION_MS = 3000;

const getElement = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const [panes, indicator, banner, feedback, pauseButton] = [".panes", "#pulse", "#banner", "#feedback", "#pause"].map(getElement);
/** The keys of the masked values to reveal. They are not in the page's URL, so a shared link reveals nothing. */
const revealedKeys = new Set();
let renderedHtml = "";
let updatedAt = new Date();
let isPaused = false;
let currentUpdate = new AbortController();
let [pollTimer, feedbackTimer] = [0, 0];

/** Formats `time` in the browser's time zone, as in "2030-01-31 12:00:00.000". @param {Date} time */
function formatLocalTime(time) {
  return new Date(time.getTime() - time.getTimezoneOffset() * 60_000).toISOString().slice(0, -1).replace("T", " ");
}

/** @param {ParentNode} root */
function localizeTimes(root) {
  for (const time of root.querySelectorAll("time")) time.textContent = formatLocalTime(new Date(time.dateTime));
}

/**
 * @param {string} label
 * @param {string} className
 * @param {string} [reason] Why the page is not current.
 * @param {string} [reloadLabel] The text of a link that reloads the page.
 */
function setStatus(label, className, reason, reloadLabel) {
  const text = reason ? `${reason} This is the state at ${formatLocalTime(updatedAt).slice(0, -4)}. ` : "";
  // A screen reader announces each change of these two elements.
  if (indicator.textContent !== label) Object.assign(indicator, { textContent: label, className });
  if (banner.textContent === text + (reloadLabel ?? "")) return;
  Object.assign(banner, { textContent: text, className });
  if (reloadLabel) banner.append(Object.assign(document.createElement("a"), { href: buildPageUrl().href, textContent: reloadLabel }));
}

/** @param {string} text */
function showFeedback(text) {
  feedback.textContent = text;
  clearTimeout(feedbackTimer);
  feedbackTimer = window.setTimeout(() => feedback.replaceChildren(), FEEDBACK_DURATION_MS);
}

/** `fetch` rejects a URL with credentials, which `location.href` can have. */
function buildPageUrl() {
  return new URL(location.origin + location.pathname + location.search);
}

function buildUpdateUrl() {
  const url = buildPageUrl();
  const requests = /** @type {HTMLDetailsElement[]} */ ([...panes.querySelectorAll("details.request")]);
  const openKeys = requests.filter((request) => request.open).map((request) => request.dataset.key);
  if (requests.length > 0) url.searchParams.set("open", openKeys.join());
  if (revealedKeys.size > 0) url.searchParams.set("reveal", [...revealedKeys].join());
  return url;
}

/** @param {URL} url @param {AbortSignal} [signal] */
function fetchResource(url, signal) {
  return fetch(url, { headers: { "x-hookproof-page": "1" }, signal });
}

/** Whether `next` has the list, but no longer the row, in which the user has the focus or a selection. @param {Element} next */
function removesPinnedRow(next) {
  const isKept = (/** @type {Element | null | undefined} */ element) =>
    next.querySelector(`[data-key="${CSS.escape(element?.getAttribute("data-key") ?? "")}"]`) !== null;
  return listPinnedNodes().some((node) => {
    const row = (node instanceof Element ? node : node.parentElement)?.closest("tr[data-key], .request");
    return row && !isKept(row) && isKept(row.closest("section"));
  });
}

/** @param {Response} response @param {string} html */
function applyResponse(response, html) {
  if (response.status === 401) return setStatus("signed out", "bad", "The verifier has another token.", "Sign in again");
  if (html !== renderedHtml) {
    const page = new DOMParser().parseFromString(html, "text/html");
    const next = page.querySelector(".panes");
    if (!next) return setStatus("update failed", "bad", `The update got status ${response.status}.`);
    if (removesPinnedRow(next)) {
      return setStatus("paused", "doubtful", "An update would remove the row that has your selection or focus. Leave that row to resume.");
    }
    localizeTimes(next);
    patchNode(panes, next, listPinnedNodes());
    document.title = page.title;
    renderedHtml = html;
  }
  updatedAt = new Date();
  reportSuccess();
}

function reportSuccess() {
  if (isPaused) setStatus("paused", "doubtful", "You paused the updates.");
  else setStatus("live", "good");
}

function cancelUpdate() {
  currentUpdate.abort();
  clearTimeout(pollTimer);
}

/** Updates the page now, in place of any update that is scheduled or in progress. */
async function updatePage() {
  cancelUpdate();
  const { signal } = (currentUpdate = new AbortController());
  const reportFailure = () => signal.aborted || setStatus("not answering", "bad", "The verifier is not answering.");
  const slowTimer = setTimeout(reportFailure, SLOW_RESPONSE_MS);
  const startedAt = performance.now();
  try {
    const response = await fetchResource(buildUpdateUrl(), AbortSignal.any([signal, AbortSignal.timeout(UPDATE_TIMEOUT_MS)]));
    applyResponse(response, await response.text());
  } catch {
    reportFailure();
  }
  clearTimeout(slowTimer);
  if (signal.aborted || isPaused || document.hidden) return;
  const backoff = Math.min((performance.now() - startedAt) * POLL_BACKOFF_FACTOR, MAX_POLL_INTERVAL_MS);
  pollTimer = window.setTimeout(updatePage, Math.max(MIN_POLL_INTERVAL_MS, backoff));
}

pauseButton.addEventListener("click", () => {
  isPaused = !isPaused;
  pauseButton.textContent = isPaused ? "Resume" : "Pause";
  if (!isPaused) return updatePage();
  cancelUpdate();
  reportSuccess();
});

panes.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const { copy, reveal } = target.dataset;
  if (reveal !== undefined) {
    if (!revealedKeys.delete(reveal)) revealedKeys.add(reveal);
    updatePage();
  } else if (copy !== undefined) {
    copyContent(target, fetchResource).then(
      () => showFeedback("Copied."),
      (error) => showFeedback(`Not copied: ${error.message}`),
    );
  }
});

// The `toggle` event does not bubble.
panes.addEventListener(
  "toggle",
  ({ target }) => {
    if (target instanceof Element && target.matches(".request[open]:not(:has(.halves))")) updatePage();
  },
  { capture: true },
);

document.addEventListener("visibilitychange", () => {
  if (isPaused) return;
  cancelUpdate();
  setStatus("not updating", "plain");
  if (!document.hidden) updatePage();
});

document.addEventListener("keydown", (event) => {
  const isTextInput = event.target instanceof HTMLInputElement && event.target.type !== "radio";
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTextInput) return;
  event.preventDefault();
  getElement("input[type=search]").focus();
});

localizeTimes(panes);
reportSuccess();
pollTimer = window.setTimeout(updatePage, MIN_POLL_INTERVAL_MS);
