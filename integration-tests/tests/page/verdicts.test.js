// The list, the event's page and Verify agree, also after eviction.
import assert from "node:assert/strict";
import { test } from "node:test";

import { startVerifier, toDuration } from "./fixture.js";
import { buildEventUrl, buildInboxUrl, copyText, daemons, expect, locateEventIds, postEvent, postEvents, runShell, visitPage } from "./session.js";

/** Asserts the outcome and the verdict of the inbox's only event, in its row and on its page. */
async function assertLabels(page, inbox, outcome, verdict) {
  await page.goto(buildInboxUrl(inbox));
  await expect(page.locator("td.outcome")).toHaveText(outcome);
  await expect(page.locator("td.verdict")).toHaveText(verdict);
  await locateEventIds(page).click();
  await expect(page.locator("dd.outcome")).toContainText(outcome);
  await expect(page.locator("dd.verdict > :first-child")).toHaveText(verdict);
}

test("a dead letter has an outcome, and a verdict once the page's command has verified it", async () => {
  const inbox = await daemons.verifier("CreateInbox", { script: [{ status: 400 }] });
  await daemons.sender("Enqueue", { url: inbox.url, event_id: "-it's dead" });
  await visitPage(daemons.page, async (page) => {
    await assertLabels(page, inbox, "dead-lettered (not retryable)", "not verified");
    await page.getByText("Verify this event").click();
    assert.match(await runShell(await copyText(page, page.getByRole("button", { name: "Copy the command" }))), /^PASSED/);
    await assertLabels(page, inbox, "dead-lettered (not retryable)", "passed");
  });
});

test("a delivery that is cancelled before its first attempt has not failed", async () => {
  const inbox = await daemons.verifier("CreateInbox", { script: [{ barrier: "never" }] });
  await daemons.sender("Enqueue", { url: inbox.url, event_id: "evt_blocking", ordering_key: "key" });
  await daemons.sender("Enqueue", { url: inbox.url, event_id: "evt_cancelled", ordering_key: "key" });
  await daemons.sender("Cancel", { filter: { event_id: "evt_cancelled" } });
  await visitPage(`${buildInboxUrl(inbox)}&outcome=cancelled`, async (page) => {
    await page.getByRole("link", { name: "evt_cancelled" }).click();
    await expect(page.locator(".facts dd").first()).toContainText("cancelled");
    await expect(page.locator("dd.verdict")).toHaveText("not verified");
    assert.equal(await page.locator("main .bad").count(), 0);
  });
  await daemons.verifier("Release", { inbox: inbox.name, barrier: "never" });
});

test("a verified event that arrives again has one verdict, with or without an outcome before it", async () => {
  for (const outcome of [undefined, "delivered"]) {
    const inbox = await daemons.verifier("CreateInbox", {});
    const request = { inbox: inbox.name, event_id: "evt", policy: { max_attempts: 1 }, quiet_period: toDuration(1) };
    await postEvent(inbox, "evt");
    if (outcome) await daemons.verifier("ReportOutcome", { ...request, outcome: { state: "STATE_DELIVERED" } });
    assert.ok((await daemons.verifier("Verify", request)).passed);
    await visitPage(daemons.page, async (page) => {
      await assertLabels(page, inbox, outcome ?? "none reported", "passed");
      await postEvent(inbox, "evt");
      await assertLabels(page, inbox, outcome ?? "none reported", "failed");
      const displayed = await page.locator(".finding.bad").allInnerTexts();
      const { findings } = await daemons.verifier("Verify", request);
      assert.deepEqual(displayed, findings.map(({ rule, message }) => `${rule} ${message}`));
    });
  }
});

test("a request after the followed sender's outcome is marked unless a quiet period evaluates it", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  const request = { inbox: inbox.name, event_id: "evt_late" };
  await daemons.sender("Enqueue", { url: inbox.url, event_id: "evt_late" });
  assert.ok((await daemons.verifier("Verify", request)).passed);
  await visitPage(buildEventUrl(inbox, "evt_late"), async (page) => {
    await expect(page.locator("dd.verdict")).toHaveText("passed");
    await postEvent(inbox, "evt_late");
    await expect(page.locator("dd.verdict")).toHaveText("passed 1 request after the outcome, not evaluated");
    await expect(page.locator(".request summary .chip")).toHaveText(["200", "200", "after the outcome, not evaluated"]);
    await daemons.verifier("Verify", { ...request, quiet_period: toDuration(1) });
    await expect(page.locator("dd.verdict")).toHaveText("failed");
  });
});

test("an inconclusive verdict fails in the list when its retry becomes overdue", async () => {
  const inbox = await daemons.verifier("CreateInbox", { script: [{ status: 503 }] });
  await visitPage(buildInboxUrl(inbox), async (page) => {
    await postEvent(inbox, "evt");
    await daemons.verifier("Verify", { inbox: inbox.name, policy: { schedule: [toDuration(1500)] }, timeout: toDuration(1) });
    await expect(page.locator("td.verdict")).toHaveText("failed");
  });
});

test("a delivery shows its attempts within their windows, its trace and its replay", async () => {
  const inbox = await daemons.verifier("CreateInbox", { script: [{ status: 500, times: 2 }, { status: 400 }, {}] });
  const policy = { base_delay: toDuration(100), multiplier: 2, max_attempts: 5 };
  await daemons.sender("Enqueue", { url: inbox.url, event_id: "evt_sent", policy });
  const request = { inbox: inbox.name, event_id: "evt_sent", late_tolerance: toDuration(20_000), expect_state: "STATE_DEAD_LETTERED" };
  await daemons.verifier("Verify", request);
  await visitPage(buildEventUrl(inbox, "evt_sent"), async (page) => {
    assert.match(await page.locator(".facts").innerText(), /dead-lettered \(not retryable\).*passed.*5 attempts; waits 100ms x2/s);
    assert.deepEqual(await page.locator(".timeline td.number.faint").allInnerTexts(), ["", "100ms", "200ms"]);
    assert.equal(await page.locator(".timeline .window").count(), 2);
    await page.locator("summary.span", { hasText: "outcome" }).waitFor();

    await daemons.sender("Replay", { filter: { event_id: "evt_sent" }, operator: "ops", reason: "fixed" });
    await assertLabels(page, inbox, "delivered", "not verified");
    await daemons.verifier("Verify", { inbox: inbox.name, event_id: "evt_sent", latest_run: true, expect_attempts: 2 });
    await assertLabels(page, inbox, "delivered", "failed");
    await expect(page.locator(".request summary .chip")).toHaveText(["200"]);
    await page.getByRole("link", { name: "Run 1" }).click();
    await expect(page.locator(".request summary .chip")).toHaveText(["500", "500", "400"]);
    await expect(page.locator(".facts")).toContainText(/dead-lettered.*passed/);
  });
});

test("an early retry is drawn before its window, with its finding", async () => {
  const inbox = await daemons.verifier("CreateInbox", { script: [{ status: 500 }, {}] });
  await postEvent(inbox, "evt_early");
  await postEvent(inbox, "evt_early");
  await daemons.verifier("Verify", { inbox: inbox.name, policy: { schedule: [toDuration(600_000)] } });
  await visitPage(buildEventUrl(inbox, "evt_early"), async (page) => {
    assert.match(await page.locator(".finding").innerText(), /^retry-early/);
    const getLeftOffset = (selector) => page.locator(`.broken ${selector}`).evaluate((element) => parseFloat(element.style.left));
    assert.ok((await getLeftOffset(".attempt")) < 20 && (await getLeftOffset(".window")) > 80);
  });
});

test("eviction is stated with its count, and causes no verdict", async (t) => {
  const verifier = await startVerifier("--max-memory", "1MiB");
  t.after(verifier.stop);
  const inbox = await verifier.call("CreateInbox", { script: [{ status: 503, times: 2 }, {}] });
  const busyInbox = await verifier.call("CreateInbox", {});
  await postEvents(inbox, "evt_", 5);
  await postEvent(inbox, "evt_0");
  await visitPage(buildInboxUrl(inbox, verifier.page), async (page) => {
    await expect(locateEventIds(page)).toHaveCount(5);
    await postEvents(busyInbox, "other_", 100, { headers: { "x-padding": "x".repeat(15_000) } });
    await expect(page.locator(".notice")).toContainText("5 events were evicted");
    assert.doesNotMatch(await page.locator("main").innerText(), /Nothing has arrived|evt_/);
    await expect(page.getByText("Send a test request")).toBeVisible();

    await page.goto(`${verifier.page}search?q=evt_0`);
    await page.getByRole("link", { name: `evt_0 was evicted from ${inbox.name}` }).click();
    await page.getByText("was evicted with its 2 attempts").waitFor();

    assert.equal((await postEvent(inbox, "evt_0")).status, 200);
    await verifier.call("ReportOutcome", { inbox: inbox.name, event_id: "evt_0", outcome: { state: "STATE_DELIVERED", attempts: 3 } });
    await expect(page.locator(".notice")).toContainText("Attempts 1 and 2 were evicted");
    await expect(page.locator(".facts dd")).toHaveText([/^delivered/, "not verified"]);

    await page.goto(buildInboxUrl(inbox, verifier.page));
    await expect(page.locator(".notice")).toContainText("4 events were evicted");
    await expect(page.locator("td.responses .chip")).toHaveText(["2 evicted", "200"]);

    await page.goto(buildInboxUrl(busyInbox, verifier.page));
    const [evictedCount] = (await page.locator(".notice").innerText()).match(/\d+/);
    const [, retainedCount] = (await page.locator(".count").innerText()).match(/(\d+) events/);
    assert.equal(Number(evictedCount) + Number(retainedCount), 100);
  });
});

test("a body that was evicted or never recorded is not shown as empty", async (t) => {
  const verifier = await startVerifier("--max-memory", "1MiB", "--max-payload", "200000");
  t.after(verifier.stop);
  const inbox = await verifier.call("CreateInbox", {});
  await postEvents(inbox, "evt_", 8, { body: "x".repeat(200_000) });
  await postEvent(inbox, "evt_large", { headers: { "content-length": 200_001 }, body: "" });
  await visitPage(buildEventUrl(inbox, "evt_0", verifier.page), async (page) => {
    await page.getByText("Its body of 200000 bytes was evicted").waitFor();
    await page.goto(buildEventUrl(inbox, "evt_large", verifier.page));
    await expect(page.locator(".request")).toContainText(/--max-payload.*None was recorded/);
  });
});
