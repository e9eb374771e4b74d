// Filters, counts, search and paging.
import assert from "node:assert/strict";
import { test } from "node:test";

import { sendRequest, startVerifier } from "./fixture.js";
import { buildEventUrl, buildInboxUrl, daemons, expect, locateEventIds, postEvent, postEvents, visitPage } from "./session.js";

const listDescendingIds = (prefix, first, count) => Array.from({ length: count }, (_, index) => prefix + (first - index));

test("filters combine, count their matches, and stay in the URL", async (t) => {
  const verifier = await startVerifier();
  t.after(verifier.stop);
  const healthy = await verifier.call("CreateInbox", { name: "healthy" });
  const failing = await verifier.call("CreateInbox", { name: "failing", script: [{ status: 503 }, { fault: "FAULT_CLOSE" }] });
  await postEvents(failing, "dead_", 3);
  await assert.rejects(postEvent(failing, "dead_2"));
  for (const event_id of ["dead_0", "dead_1"]) {
    const outcome = { state: "STATE_DEAD_LETTERED", reason: "DEAD_LETTER_REASON_EXHAUSTED" };
    await verifier.call("ReportOutcome", { inbox: "failing", event_id, outcome });
  }
  await postEvents(healthy, "ok_", 60);
  await visitPage(verifier.page, async (page) => {
    const getFacet = (name) => page.getByRole("link", { name, exact: true });
    await expect(page.locator(".count")).toHaveText("1–50 of 63 events");
    await verifier.call("Verify", { inbox: "failing", event_id: "dead_0", policy: { max_attempts: 2 } });
    await getFacet("dead-lettered 2").click();
    await expect(locateEventIds(page)).toHaveText(["dead_1", "dead_0"]);
    await expect(page.locator("td.outcome").first()).toHaveText("dead-lettered (exhausted)");
    await getFacet("failed 1").click();
    await getFacet("503 1").click();
    await getFacet("last 5m 1").click();
    await page.locator("nav").getByRole("link", { name: "failing 1" }).click();
    await page.waitForURL(`${verifier.page}inbox?outcome=dead-lettered&verdict=failed&status=503&since=5m&inbox=failing`);
    await expect(locateEventIds(page)).toHaveText(["dead_0"]);

    for (const [query, expected] of [
      ["status=5xx", "3 events"],
      ["status=none", "1 event"],
      ["outcome=none&inbox=failing", "1 event"],
      ["before=2020-01-01", "0 events"],
    ]) {
      await page.goto(`${verifier.page}?${query}`);
      assert.equal(await page.locator(".count").innerText(), expected, query);
    }
    await page.getByLabel("Before").fill("2200-01-01 00:00:00");
    await page.getByRole("button", { name: "Apply" }).click();
    await expect(page.locator(".count")).toHaveText("1–50 of 63 events");
  });
  const { status, text } = await sendRequest(`${verifier.page}?outcome=dead`);
  assert.equal(status, 400);
  assert.match(text, /give delivered, dead-lettered, cancelled or none/);
});

test("search takes part of an id in any letter case, and new events do not shift a later page", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  await postEvents(inbox, "Évt_Bulk_", 120);
  await postEvent(inbox, "unrelated");
  await visitPage(daemons.page, async (page) => {
    await expect(page.locator("#pulse")).toHaveText("live");
    await page.keyboard.press("/");
    await page.keyboard.type("T_bULK");
    await page.keyboard.press("Enter");
    await expect(page.locator(".count")).toHaveText("1–50 of 120 events");
    await page.getByRole("link", { name: "Older events" }).click();
    await expect(page.locator(".count")).toHaveText("51–100 of 120 events");
    await postEvent(inbox, "evt_bulk_new");
    await expect(page.locator(".count")).toHaveText("52–101 of 121 events");
    await expect(locateEventIds(page)).toContainText(listDescendingIds("vt_Bulk_", 69, 50));
    await page.getByRole("link", { name: "Older events" }).click();
    await expect(locateEventIds(page)).toContainText(listDescendingIds("vt_Bulk_", 19, 20));
    await page.getByRole("link", { name: "Newer events" }).click();
    await expect(page.locator(".count")).toHaveText("52–101 of 121 events");
  });
});

test("new empty inboxes hide no event, and each inbox can be found", async (t) => {
  const verifier = await startVerifier();
  t.after(verifier.stop);
  await postEvent(await verifier.call("CreateInbox", { name: "Oldest" }), "evt_old");
  await Promise.all(Array.from({ length: 70 }, (_, index) => verifier.call("CreateInbox", { name: `empty-${index + 10}` })));
  await visitPage(verifier.page, async (page) => {
    await expect(locateEventIds(page)).toHaveText(["evt_old"]);
    await page.locator("nav").getByRole("link", { name: "Oldest 1" }).waitFor();
    await page.getByRole("link", { name: "and 60 more" }).click();
    await page.getByRole("link", { name: "Next" }).click();
    await expect(page.locator(".count")).toHaveText("51–71 of 71 inboxes");
    await page.goto(`${verifier.page}search?q=oldE`);
    await page.locator("main").getByRole("link", { name: "Oldest" }).waitFor();

    await page.goto(verifier.page);
    await verifier.call("DeleteInbox", { inbox: "Oldest" });
    await page.getByText("Waiting for the first webhook").waitFor();
  });
});

test("each of 130 requests with no id can be opened, the newest first", async () => {
  const inbox = await daemons.verifier("CreateInbox", { event_id: { header: "x-missing" } });
  for (let number = 1; number <= 130; number++) await sendRequest(inbox.url, { body: `body ${number}`.padEnd(4000, ".") });
  await visitPage(buildInboxUrl(inbox), async (page) => {
    await page.getByRole("link", { name: "Requests without an id" }).click();
    await page.waitForURL(buildEventUrl(inbox, "").replace("&id=", ""));
    await expect(page.locator(".count")).toHaveText("106–130 of 130 requests");
    await expect(page.locator(".request[open] pre:visible")).toContainText("body 130");
    await page.getByRole("link", { name: "Older requests" }).click();
    await expect(page.locator(".count")).toHaveText("81–105 of 130 requests");
    const oldest = page.locator(".request").first();
    await expect(oldest).toContainText("Not loaded yet");
    await oldest.locator("summary").click();
    await expect(oldest.locator("pre:visible")).toContainText("body 81");
  });
});

test("search finds each delivery of an event", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  const deliveryIds = [];
  await visitPage(buildEventUrl(inbox, "evt_twice"), async (page) => {
    for (const suffix of [1, 2]) {
      const { delivery_id: id } = await daemons.sender("Enqueue", { url: `${inbox.url}/${suffix}`, event_id: "evt_twice" });
      deliveryIds.push(id);
      await page.goto(`${daemons.page}search?q=${id}&outcome=delivered`);
      await expect(locateEventIds(page)).toHaveText(["evt_twice"]);
    }
    await page.goto(`${daemons.page}search?q=${deliveryIds[0]}`);
    await expect(locateEventIds(page)).toHaveText(["evt_twice"]);
  });
});

test("correcting a time and searching keep the other filters", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  await postEvents(inbox, "evt_", 2);
  await visitPage(`${buildInboxUrl(inbox)}&status=200&since=invalid`, async (page) => {
    await page.getByLabel("Since").fill("2020-01-08 11:00");
    await page.getByRole("button", { name: "Apply" }).click();
    await expect(locateEventIds(page)).toHaveCount(2);
    await page.getByRole("searchbox").fill("evt_1");
    await page.keyboard.press("Enter");
    await page.waitForURL(`${daemons.page}search?q=evt_1&inbox=${inbox.name}&status=200&since=2020-01-08+11%3A00`);
    await expect(locateEventIds(page)).toHaveText(["evt_1"]);
  });
});
