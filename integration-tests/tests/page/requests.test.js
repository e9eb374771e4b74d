// Inspecting, revealing, copying and downloading one request.
import assert from "node:assert/strict";
import { createHash, createHmac } from "node:crypto";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { gzipSync } from "node:zlib";

import { sendRequest } from "./fixture.js";
import { HTML_INJECTION, buildEventUrl, buildInboxUrl, copyText, daemons, expect, locateEventIds, postEvent, runShell, visitPage } from "./session.js";

const locatePanel = (page) => page.locator(".request[open] .body-panel:visible");

async function downloadFile(page, name) {
  const [download] = await Promise.all([page.waitForEvent("download"), page.getByRole("link", { name, exact: true }).click()]);
  return readFileSync(await download.path());
}

test("copy, download and copy as curl give the exact bytes", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  const binary = createHash("shake256", { outputLength: 300_000 }).digest();
  const cases = [
    ["quotes", Buffer.from(`@{"a":"it's $HOME \\" é"}`), "Copy body"],
    ["line endings", Buffer.from("\ufeff\r\na\r\n\tb \n"), "Copy body"],
    ["large text", Buffer.from("é0123456789".repeat(20_000)), "Copy body"],
    ["Latin-1", Buffer.from("café", "latin1"), "Copy as base64"],
    ["binary", binary, "Copy as base64"],
  ];
  const headers = { "X-Odd": "it's caf\xe9 $HOME", "x-empty": "", "x-twice": ["1", "2"] };
  await visitPage(daemons.page, async (page) => {
    for (const [id, body, copyLabel] of cases) {
      await postEvent({ url: `${inbox.url}/a?b[0]=c&d` }, id, { method: "PUT", body, headers });
      await page.goto(buildEventUrl(inbox, id));
      const copied = await copyText(page, page.getByRole("button", { name: copyLabel }));
      assert.ok(Buffer.from(copied, copyLabel === "Copy body" ? "utf8" : "base64").equals(body), id);
      assert.ok((await downloadFile(page, "Download")).equals(body), id);

      await runShell(await copyText(page, page.getByRole("button", { name: "Copy as curl" })));
      const { attempts } = await daemons.verifier("ListAttempts", { inbox: inbox.name, event_id: id, whole_bodies: true });
      const [original, repeated] = attempts.map(({ method, path, headers, body }) => ({
        target: `${method} ${path}`,
        headers: headers.filter(({ name }) => !["connection", "host", "content-length"].includes(name)),
        hash: createHash("sha256").update(body).digest("hex"),
      }));
      assert.deepEqual(repeated, original, id);
    }
    await expect(locatePanel(page).first()).toContainText("The first 16384 of 300000 bytes.");
  });
});

test("a body is shown as JSON, a form, marked text and hex, also if it is compressed", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  const json = '{"n":12345678901234567890}';
  await postEvent(inbox, "gzip", { body: gzipSync(json), headers: { "content-encoding": "gzip" } });
  await postEvent(inbox, "form", { body: "a=1+%C3%A9&a=2", headers: { "content-type": "application/x-www-form-urlencoded" } });
  await postEvent(inbox, "text", { body: Buffer.from("caf\xe9\r\n", "latin1") });
  await visitPage(buildEventUrl(inbox, "gzip"), async (page) => {
    assert.equal(await locatePanel(page).textContent(), '{\n  "n": 12345678901234567890\n}');
    assert.equal((await downloadFile(page, "Download decompressed")).toString(), json);
    await page.getByRole("radio", { name: "Hex" }).check();
    await expect(locatePanel(page)).toContainText("0000 1f 8b 08");

    await page.goto(buildEventUrl(inbox, "form"));
    await expect(locatePanel(page).locator("dt, dd")).toHaveText(["a", "1 é", "a", "2"]);

    await page.goto(buildEventUrl(inbox, "text"));
    await expect(locatePanel(page).locator("mark")).toHaveText("\\xe9\\r");
    await expect(locatePanel(page).locator(".newline")).toHaveCount(1);
  });
});

test("a bad signature shows its cause beside the request", async () => {
  const inbox = await daemons.verifier("CreateInbox", { signing: { scheme: "github", secrets: ["secret"] } });
  const signature = `sha256=${createHmac("sha256", "secret").update("{}").digest("hex")}`;
  await postEvent(inbox, "evt", { body: "{}\n", headers: { "x-hub-signature-256": signature } });
  await visitPage(buildEventUrl(inbox, "evt"), async (page) => {
    await expect(page.locator(".request .finding")).toContainText("a trailing newline was added to the body after signing");
  });
});

test("credentials are not sent to the browser until each is revealed", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  const headers = {
    authorization: "MARKER",
    cookie: "a=MARKER",
    "x-author": "MARKER of the author",
    "x-request-id": "sk_live_MARKER",
    "x-correlation-id": "eyJhbGciOiJIUzI1NiJ9.e30.MARKER",
    "user-agent": "agent (+https://user:MARKER@example.com/?token=MARKER)",
  };
  await postEvent({ url: `${inbox.url}?page=2&key=MARKER&MARKER` }, "evt", { headers });
  await visitPage(buildEventUrl(inbox, "evt"), async (page) => {
    assert.doesNotMatch(await page.content(), /MARKER|page=2/);
    await page.getByRole("button", { name: "Reveal x-author" }).click();
    await page.getByRole("button", { name: "Reveal page" }).click();
    await page.getByText("page=2").waitFor();
    assert.deepEqual((await page.content()).match(/MARKER[\w ]*/g), ["MARKER of the author"]);
    assert.equal(page.url(), buildEventUrl(inbox, "evt"));
    await page.getByRole("button", { name: "Hide x-author" }).click();
    await expect(page.locator("main")).not.toContainText("MARKER");
  });
});

test("HTML in ids, headers, paths and payloads stays text", async () => {
  const script = [{ status: 429, headers: { "retry-after": HTML_INJECTION } }];
  const inbox = await daemons.verifier("CreateInbox", { script });
  const headers = { "x-event-id": HTML_INJECTION, "x-note": HTML_INJECTION, "content-type": "text/html" };
  const body = Buffer.concat([Buffer.from(`${HTML_INJECTION}\u202e\x1b[2J\0`), Buffer.alloc(3e6, 0xff)]);
  await sendRequest(`${inbox.url}/%3Cscript%3E'`, { headers, body });
  const outcome = { state: "STATE_DEAD_LETTERED", detail: HTML_INJECTION };
  await daemons.verifier("ReportOutcome", { inbox: inbox.name, event_id: HTML_INJECTION, outcome });
  await daemons.verifier("Verify", { inbox: inbox.name, policy: {} });

  await visitPage(daemons.page, async (page) => {
    await page.getByRole("searchbox").fill(HTML_INJECTION);
    await page.keyboard.press("Enter");
    await page.waitForURL(/search/);
    await page.getByRole("link", { name: HTML_INJECTION }).click();
    await expect(page.locator("#pulse")).toHaveText("live");
    await page.getByRole("button", { name: "Reveal x-note" }).click();
    await page.getByRole("button", { name: "Hide x-note" }).waitFor();
    await page.getByRole("radio", { name: "Raw" }).check();
    assert.ok((await page.title()).startsWith(HTML_INJECTION));
    assert.ok((await locatePanel(page).textContent()).startsWith(`${HTML_INJECTION}\\u{202e}\\u{1b}[2J\\u{0}\\xff`));
    assert.ok((await page.content()).length < 500_000);
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));

    const download = await fetch(new URL(await page.getByRole("link", { name: "Download" }).getAttribute("href"), daemons.page), { method: "HEAD" });
    assert.equal(download.headers.get("content-type"), "application/octet-stream");
    assert.match(download.headers.get("content-disposition"), /^attachment/);
  });
});

test("the Form tab shows exact bytes, file names, types and the fields after a large file", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  await postEvent(inbox, "encoded", { body: "name=Ren%E9+%2B", headers: { "content-type": "application/x-www-form-urlencoded" } });
  const form = new FormData();
  form.append("a", new Blob([Buffer.from([0xff, 0xfe])], { type: "image/png" }), "a;b.png");
  form.append("file", new Blob(["x".repeat(100_000)], { type: "text/plain" }), "large.txt");
  form.append("z", "2");
  await fetch(inbox.url, { method: "POST", body: form, headers: { "x-event-id": "multipart" } });
  await visitPage(buildEventUrl(inbox, "encoded"), async (page) => {
    await expect(locatePanel(page).locator("dd")).toHaveText("Ren\\xe9 +");
    await page.goto(buildEventUrl(inbox, "multipart"));
    await expect(locatePanel(page).locator("dt")).toHaveText(["a", "file", "z"]);
    const expected = ["file name: a;b.pngtype: image/png\\xff\\xfe", /large\.txt.*The first 16384 of 100000 bytes\.x+$/, "2"];
    await expect(locatePanel(page).locator("dd")).toHaveText(expected);

    await expect(page.locator("#pulse")).toHaveText("live");
    await page.getByRole("radio", { name: "Raw" }).press("/");
    await expect(page.getByRole("searchbox")).toBeFocused();
  });
});

test("copy as curl keeps a target that is not ASCII", async () => {
  const inbox = await daemons.verifier("CreateInbox", {});
  const target = `/inbox/${inbox.name}/café?q=é`;
  // Node writes the request line as Latin-1 if the body is a Buffer.
  await postEvent(inbox, "evt", { path: Buffer.from(target).toString("latin1"), body: Buffer.from("{}") });
  await visitPage(buildEventUrl(inbox, "evt"), async (page) => {
    await runShell(await copyText(page, page.getByRole("button", { name: "Copy as curl" })));
  });
  const { attempts } = await daemons.verifier("ListAttempts", { inbox: inbox.name });
  assert.deepEqual(attempts.map(({ path }) => path), [target, target]);
});

test("an event id from the URL distinguishes queries and does not contain them", async () => {
  const inbox = await daemons.verifier("CreateInbox", { event_id: { url: true } });
  for (const token of ["MARKER1", "MARKER1", "MARKER2"]) await sendRequest(`${inbox.url}?token=${token}`, { body: "{}" });
  await visitPage(buildInboxUrl(inbox), async (page) => {
    await expect(locateEventIds(page)).toHaveCount(2);
    assert.doesNotMatch(await page.content(), /MARKER/);
    await locateEventIds(page).last().click();
    await expect(page.locator(".request")).toHaveCount(2);
    assert.doesNotMatch(page.url() + (await page.content()), /MARKER/);
  });
  const har = await runShell(`hookproof inbox export ${inbox.name} --verifier ${daemons.verifierAddress}`);
  assert.match(har, /_eventId/);
  assert.doesNotMatch(har, /MARKER/);
});
