// Times the live page in Chromium, from the start of a navigation to the next painted frame.
// Usage: live_page.mjs PAGE_URL EVENT_COUNT. Prints pairs of a description and milliseconds.
import assert from "node:assert/strict";

import { chromium } from "@playwright/test";

const RUN_COUNT = 5;
const [pageUrl, eventCount] = process.argv.slice(2);
await using browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
const page = await browser.newPage();
await page.addInitScript(() => {
  addEventListener("load", () => requestAnimationFrame(() => setTimeout(() => performance.mark("painted"))));
});

/** @param {string} target @param {string} expectedText */
async function measureNavigation(target, expectedText) {
  await page.goto(new URL(target, pageUrl).href);
  const mark = await page.waitForFunction(() => performance.getEntriesByName("painted")[0]?.startTime);
  assert.ok((await page.locator("main").innerText()).includes(expectedText), `${target} lacks ${expectedText}`);
  return mark.jsonValue();
}

// This starts the browser's processes, and leaves the verifier's index empty.
await page.goto(`${pageUrl}live.js`);
const timings = [["the first page", await measureNavigation("/", `of ${eventCount} events`)]];
const secondPage = await page.getByRole("link", { name: "Older events" }).getAttribute("href");
for (const [description, target, expectedText] of [
  ["all events", "/", `of ${eventCount} events`],
  ["the next page", secondPage ?? "", "51–100 of"],
  ["dead letters", "/?outcome=dead-lettered", "dead-lettered"],
  ["part of an id", "/search?q=VT_9", "evt_9"],
  ["an inbox", "/inbox?inbox=inbox-0", "evt_"],
  ["an event", "/event?inbox=inbox-0&id=evt_0", '"paid"'],
]) {
  const durations = [];
  for (let run = 0; run < RUN_COUNT; run++) durations.push(await measureNavigation(target, expectedText));
  timings.push([description, durations.sort((left, right) => left - right)[RUN_COUNT >> 1]]);
}
console.log(JSON.stringify(timings));
