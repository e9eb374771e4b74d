// Narrow screens, the keyboard, and WCAG 2.2 AA in both colour schemes.
import assert from "node:assert/strict";
import { test } from "node:test";

import axe from "axe-core";

import { toDuration } from "./fixture.js";
import { buildEventUrl, buildInboxUrl, copyText, daemons, expect, postEvent, visitPage } from "./session.js";

const LONG_ID = `evt_${"0123456789".repeat(8)}`;
const WCAG_TAGS = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"];

const script = [{ status: 429, retry_after: toDuration(0) }, { fault: "FAULT_RESET" }, { status: 400 }];
const inbox = await daemons.verifier("CreateInbox", { name: `inbox-${"x".repeat(60)}`, script });
const emptyInbox = await daemons.verifier("CreateInbox", {});
const payload = Buffer.from(`{"text":"${"word".repeat(50)}\u200b"}\r\n`);
await daemons.sender("Enqueue", { url: `${inbox.url}?token=1`, event_id: LONG_ID, payload, policy: { base_delay: toDuration(20) } });
await daemons.verifier("Verify", { inbox: inbox.name, event_id: LONG_ID, expect_state: "STATE_DELIVERED", await_run_end: true });
await daemons.traces("GetTrace", { id: LONG_ID, await_spans: ["outcome"] });

for (const [colorScheme, width] of [["light", 375], ["dark", 900]]) {
  test(`each page fits ${width} px and meets WCAG AA in the ${colorScheme} scheme`, async () => {
    const urls = [`${daemons.page}?outcome=dead-lettered&before=2200-01-01`, buildEventUrl(inbox, LONG_ID), buildInboxUrl(emptyInbox)];
    const inspectPages = async (page) => {
      for (const url of urls) {
        await page.goto(url);
        await page.getByRole("button", { name: "Pause" }).click();
        const listOverflows = () =>
          [...document.querySelectorAll("main :is(.card, td, .badge, .chip, button, a, dd)")]
            .filter((element) => element.checkVisibility() && element.getBoundingClientRect().right > innerWidth)
            .map((element) => element.outerHTML.slice(0, 100));
        assert.deepEqual(await page.evaluate(listOverflows), [], url);
        assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), url);
        await page.evaluate(axe.source);
        const { violations } = await page.evaluate((runOnly) => window.axe.run({ runOnly, resultTypes: ["violations"] }), WCAG_TAGS);
        assert.deepEqual(violations.flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html}`)), [], url);
      }
    };
    await visitPage(daemons.page, inspectPages, { colorScheme, viewport: { width, height: 800 } });
  });
}

test("an event can be opened, inspected and copied with the keyboard alone", async () => {
  await postEvent(emptyInbox, "evt_keys", { body: '{"a":1}' });
  await visitPage(buildInboxUrl(emptyInbox), async (page) => {
    const tabTo = async (locator) => {
      await locator.waitFor();
      for (let count = 0; count < 40 && !(await locator.evaluate((element) => element.matches(":focus-visible"))); count++) {
        await page.keyboard.press("Tab");
      }
      await expect(locator).toBeFocused();
    };
    await tabTo(page.getByRole("link", { name: "Skip to content" }));
    await page.keyboard.press("Enter");
    await tabTo(page.getByRole("link", { name: "evt_keys" }));
    await page.keyboard.press("Enter");
    await tabTo(page.getByRole("button", { name: "Copy body" }));
    assert.equal(await copyText(page, page.getByRole("button", { name: "Copy body" }), "Space"), '{"a":1}');
    await tabTo(page.getByRole("radio", { name: "JSON" }));
    await page.keyboard.press("ArrowRight");
    await expect(page.locator(".body-panel:visible")).toHaveText('{"a":1}');
  });
});
