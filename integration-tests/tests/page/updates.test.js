// How the page updates itself, and what it says when it cannot.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { startVerifier } from "./fixture.js";
import { buildEventUrl, buildInboxUrl, daemons, directory, expect, locateEventIds, postEvent, postEvents, visitPage } from "./session.js";

const readSelection = (page) => page.evaluate(() => getSelection().toString().trim());

test("inboxes and events appear as they arrive", async () => {
  await visitPage(daemons.page, async (page) => {
    const inbox = await daemons.verifier("CreateInbox", { name: "orders" });
    await page.locator("nav").getByText("orders").waitFor();
    await postEvent({ url: `${inbox.url}/paid?token=1` }, "evt_live", { body: '{\n  "type": "paid"\n}' });
    await expect(locateEventIds(page)).toHaveText(["evt_live"]);
    await expect(page.locator(".preview")).toHaveText('POST /paid?token=*** { "type": "paid" }');
    await expect(page.locator("#pulse")).toHaveText("live");
    await expect(page.locator(".events time")).toHaveText(/^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}$/);
  });
});

test("an update keeps the selection, the focus, the scroll position, the tab and the expanded request", async () => {
  const inbox = await daemons.verifier("CreateInbox", { script: [{ status: 503 }, { status: 201 }] });
  const body = JSON.stringify(Array.from({ length: 300 }, (_, index) => index), null, 1);
  await postEvent(inbox, "evt_kept", { body });
  await visitPage(buildEventUrl(inbox, "evt_kept"), async (page) => {
    await page.getByRole("radio", { name: "Raw" }).check();
    const rawText = page.locator(".body-panel pre:visible");
    await rawText.evaluate((element) => (element.scrollTop = 500));
    await page.getByRole("link", { name: "Download" }).focus();
    await page.locator(".headers dd", { hasText: "evt_kept" }).evaluate((element) => getSelection().selectAllChildren(element));

    await postEvent(inbox, "evt_kept", { body });
    await expect(page.locator(".request summary .chip")).toHaveText(["503", "201"]);
    assert.equal(await readSelection(page), "evt_kept");
    assert.equal(await page.evaluate(() => document.activeElement.textContent), "Download");
    assert.equal(await rawText.evaluate((element) => element.scrollTop), 500);
    assert.ok(await page.getByRole("radio", { name: "Raw" }).isChecked());
    assert.deepEqual(await page.locator(".request").evaluateAll((elements) => elements.map((element) => element.open)), [true, false]);
  });
});

test("a selected row can move, and the page says why it pauses before that row would leave", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  await postEvents(inbox, "row_", 3);
  await visitPage(buildInboxUrl(inbox), async (page) => {
    await page.getByRole("link", { name: "row_0" }).evaluate((link) => getSelection().selectAllChildren(link));
    await postEvent(inbox, "row_0");
    await expect(locateEventIds(page)).toHaveText(["row_0", "row_2", "row_1"]);
    assert.equal(await readSelection(page), "row_0");

    await postEvents(inbox, "later_", 50);
    await expect(page.locator("#banner")).toContainText("would remove the row that has your selection");
    await page.evaluate(() => getSelection().empty());
    await expect(locateEventIds(page).last()).toHaveText("later_0");
    await expect(page.locator("#pulse")).toHaveText("live");

    await page.getByRole("button", { name: "Pause" }).click();
    await expect(page.locator("#pulse")).toHaveText("paused");
    await postEvent(inbox, "while_paused");
    await page.getByRole("button", { name: "Resume" }).click();
    await expect(locateEventIds(page).first()).toHaveText("while_paused");
  });
});

test("the page is live only while updates succeed, and asks for a new token", async (t) => {
  const tokenFile = path.join(directory, "token");
  writeFileSync(tokenFile, "first-token\n");
  const verifier = await startVerifier("--token-file", tokenFile);
  t.after(verifier.stop);
  const inspectPage = async (page) => {
    const indicator = page.locator("#pulse");
    await page.getByText("Waiting for the first webhook").waitFor();
    verifier.sendSignal("SIGSTOP");
    await expect(indicator).toHaveText("not answering");
    await expect(page.locator("#banner")).toContainText("This is the state at");
    verifier.sendSignal("SIGCONT");
    await expect(indicator).toHaveText("live");

    // Another process could take the port during a restart, so requests go to a second verifier.
    writeFileSync(tokenFile, "second-token\n");
    const replacement = await startVerifier("--token-file", tokenFile);
    t.after(replacement.stop);
    await page.route(verifier.page, async (route) => route.fulfill({ response: await route.fetch({ url: replacement.page }) }));
    await expect(indicator).toHaveText("signed out");
    await page.getByRole("link", { name: "Sign in again" }).waitFor();

    await page.unrouteAll({ behavior: "wait" });
    await verifier.stop();
    await expect(indicator).toHaveText("not answering");
  };
  await visitPage(verifier.page, inspectPage, { httpCredentials: { username: "", password: "first-token" } });
});
