// The browser, the daemons and the helper functions that the tests of one file share.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { Agent } from "node:http";
import { tmpdir } from "node:os";
import path from "node:path";
import { after } from "node:test";
import { promisify } from "node:util";

import { expect as defaultExpect } from "@playwright/test";

import { env, getBinaryPath, launchBrowser, sendRequest, startDaemonPair } from "./fixture.js";

const TIMEOUT_MS = 60_000;
export const HTML_INJECTION = `"'><img src=x onerror=alert(1)></pre></title><script>alert(2)</script>`;
export const expect = defaultExpect.configure({ timeout: TIMEOUT_MS });
export const directory = mkdtempSync(path.join(tmpdir(), "hookproof-page-"));
export const [browser, daemons] = await Promise.all([launchBrowser(), startDaemonPair()]);

after(async () => {
  await Promise.all([browser.close(), daemons.stop()]);
  rmSync(directory, { recursive: true });
});

/** Runs `inspectPage` on a page, which must open no dialog, violate no CSP rule and load from no other host. */
export async function visitPage(url, inspectPage, options = {}) {
  await using page = await browser.newPage({ permissions: ["clipboard-read", "clipboard-write"], ...options });
  const violations = [];
  page.setDefaultTimeout(TIMEOUT_MS);
  page.on("dialog", (dialog) => {
    violations.push(dialog.message());
    return dialog.dismiss();
  });
  page.on("pageerror", (error) => violations.push(error.message));
  page.on("console", (message) => {
    if (/Content.Security/.test(message.text())) violations.push(message.text());
  });
  page.on("request", (request) => {
    if (new URL(request.url()).host !== new URL(url).host) violations.push(request.url());
  });
  await page.goto(url);
  await inspectPage(page);
  assert.equal(await page.locator("main :is(img, script), nav :is(img, script)").count(), 0);
  assert.deepEqual(violations, []);
}

export function postEvent(inbox, id, { headers, ...options } = {}) {
  return sendRequest(inbox.url, { body: "{}", headers: { "x-event-id": id, ...headers }, ...options });
}

/** Posts the events `${prefix}0` to `${prefix}${count - 1}`, in that order. */
export async function postEvents(inbox, prefix, count, options) {
  const agent = new Agent({ keepAlive: true });
  for (let index = 0; index < count; index++) await postEvent(inbox, prefix + index, { agent, ...options });
  agent.destroy();
}

export const buildInboxUrl = (inbox, pageUrl = daemons.page) => `${pageUrl}inbox?inbox=${inbox.name}`;
export const buildEventUrl = (inbox, id, pageUrl = daemons.page) => `${pageUrl}event?${new URLSearchParams({ inbox: inbox.name, id })}`;
export const locateEventIds = (page) => page.locator(".events tbody td:first-child a");

/** Clicks a copy button, or presses `key` on it, and returns the clipboard's text. */
export async function copyText(page, button, key) {
  await button.waitFor();
  await expect(page.locator("#pulse")).toHaveText("live");
  // The feedback disappears after a few seconds, so polling for it could miss it.
  const observation = await page.locator("#feedback").evaluateHandle((feedback) => ({
    text: new Promise((resolve) => {
      new MutationObserver(() => feedback.textContent && resolve(feedback.textContent)).observe(feedback, { childList: true });
    }),
  }));
  await (key ? button.press(key) : button.click());
  assert.equal(await observation.evaluate(({ text }) => text), "Copied.");
  return page.evaluate(() => navigator.clipboard.readText());
}

/** Runs `script` as if it were pasted into a new shell, and returns its standard output. */
export async function runShell(script) {
  const workingDirectory = mkdtempSync(path.join(directory, "shell-"));
  writeFileSync(path.join(workingDirectory, "script.sh"), script);
  const shellEnv = { PATH: `${path.dirname(getBinaryPath("hookproof"))}:${env.PATH}` };
  const { stdout } = await promisify(execFile)("sh", ["script.sh"], { cwd: workingDirectory, env: shellEnv, timeout: TIMEOUT_MS });
  return stdout;
}
