// The HTML reports of `audit` and `drill`, opened from file:// in a browser.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import path from "node:path";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { pathToFileURL } from "node:url";

import axe from "axe-core";

import { env, getBinaryPath, root } from "./fixture.js";
import { HTML_INJECTION, directory, visitPage } from "./session.js";

/** Runs `command` on a file with HTML in its name. Returns its output, and the URL of its report. */
async function generateReport(command, fileText, expectedStatus, ...flags) {
  const runDirectory = mkdtempSync(path.join(directory, command));
  const [file, html] = ["<img src=x>.toml", "report.html"].map((name) => path.join(runDirectory, name));
  writeFileSync(file, fileText);
  const child = spawn(getBinaryPath("hookproof"), [command, file, "--html", html, ...flags], { env, timeout: 240_000 });
  const [stdout, stderr, [status]] = await Promise.all([text(child.stdout), text(child.stderr), once(child, "exit")]);
  assert.equal(status, expectedStatus, stdout + stderr);
  assert.doesNotMatch(readFileSync(html, "utf8"), /<script|<img src=x|MARKER/);
  assert.doesNotMatch(stdout, /MARKER/);
  return { stdout, url: pathToFileURL(html).href };
}

/** Calls `inspectPage`, then tests contrast and overflow in both colour schemes and at both widths. */
function visitReport(url, inspectPage) {
  return visitPage(url, async (page) => {
    await inspectPage(page);
    await page.evaluate(axe.source);
    for (const [colorScheme, width] of [["light", 375], ["dark", 1280]]) {
      await page.emulateMedia({ colorScheme });
      await page.setViewportSize({ width, height: 800 });
      assert.equal(await page.locator("html").evaluate((html) => html.scrollWidth), width);
      const options = { runOnly: ["wcag2a", "wcag2aa", "wcag21aa", "wcag22aa"], resultTypes: ["violations"] };
      const { violations } = await page.evaluate((options) => globalThis.axe.run(options), options);
      assert.deepEqual(violations.map(({ id, nodes }) => `${colorScheme} ${id}: ${nodes[0].html}`), []);
    }
  });
}

/** Asserts that the text report has the expected and observed values and the fix of the page. */
async function assertTextAgrees(page, stdout) {
  const comparison = page.locator(".comparison").first();
  const [terms, values] = await Promise.all(["dt", "dd"].map((tag) => comparison.locator(tag).allTextContents()));
  assert.deepEqual([terms[0], terms[1], terms.at(-1)], ["Expected", "Observed", "Usual fix"]);
  for (const [index, term] of terms.entries()) {
    assert.ok(stdout.replaceAll("`", "").includes(`${term.toLowerCase()}: ${values[index]}`), stdout);
  }
  const statuses = stdout.match(/^(FAILED|passed|warned|skipped)\b/gm).map((status) => status.toLowerCase());
  assert.deepEqual(await page.locator(".check > summary > .badge").allTextContents(), statuses);
}

/** Starts a receiver that verifies nothing, and keeps the last status that arrives for an object. */
async function startReceiver(context) {
  const states = new Map();
  const server = createServer(async (request, response) => {
    if (request.method === "GET") return response.end(JSON.stringify(states.get(request.url.slice(1)) ?? null));
    const { object, status } = JSON.parse(await text(request));
    states.set(object, { status });
    response.writeHead(200, { "set-cookie": "session=MARKER" }).end(HTML_INJECTION);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  context.after(() => server.close());
  return `http://127.0.0.1:${server.address().port}`;
}

function buildDrillFile(origin, eventCount) {
  const events = Array.from({ length: eventCount }, (_, index) => `[[events]]
    body = '{"id":"{{event_id}}","object":"{{object_id}}","status":"s${index}"}'
    headers = { x-api-key = "MARKER-key" }
    expect = { "/status" = "s${index}" }`);
  return `url = "${origin}/MARKER-path/{{object_id}}?token=MARKER-query"
    signing = { scheme = "stripe", secrets = ["MARKER-secret"] }
    probe = { url = "${origin}/{{object_id}}", timeout = "300ms", settle = "10ms" }
    ${events.join("\n")}`;
}

test("a failed ordering opens on its shortest sequence, and keeps every failing request", async (context) => {
  const drillFile = buildDrillFile(await startReceiver(context), 5);
  const { stdout, url } = await generateReport("drill", drillFile, 1, "--only", "accepts-valid,ordering");
  await visitReport(url, async (page) => {
    await assertTextAgrees(page, stdout);
    const check = page.locator(".check").first();
    assert.match(await check.locator("> summary").innerText(), /failed\s+ordering\s+events in the order 2, 1/);
    assert.deepEqual(await check.locator(".marked:visible .mark").allInnerTexts(), ["step 1", "step 2"]);
    const objectId = await check.locator("h3 code").innerText();
    const request = await check.locator(".marked[open]").last().innerText();
    assert.match(request, /Stripe-Signature\s+t=\d+,v1=[\s\S]*x-api-key\s+\*\*\*|x-api-key\s+\*\*\*[\s\S]*Stripe-Signature\s+t=/);
    assert.ok(request.includes(objectId) && request.includes(HTML_INJECTION), request);
    assert.match(request, /\d{4}-\d\d-\d\d \d\d:/);
    // 96 of the 120 orders of five events end in an older one.
    assert.ok((await check.locator(".marked").count()) >= 96 * 5);
    assert.match(await check.innerText(), /Omitted: \d+ unmarked requests, including all requests of \d+ objects/);
    // They have the markup of the first object, and axe takes a minute to traverse them.
    await check.locator(".more .sequence").evaluateAll((objects) => objects.forEach((object) => object.remove()));
  });
});

test("a forgery marks only the forged request, and the keyboard reaches its details", async (context) => {
  const drillFile = buildDrillFile(await startReceiver(context), 1);
  const { stdout, url } = await generateReport("drill", drillFile, 1, "--only", "accepts-valid,missing-signature");
  await visitReport(url, async (page) => {
    await assertTextAgrees(page, stdout);
    assert.match(await page.locator("h1").innerText(), /<img src=x>.toml/);
    assert.doesNotMatch(await page.locator(".marked .pairs").first().innerText(), /stripe-signature/i);
    const summary = page.locator(".marked > summary");
    const isFocused = () => summary.evaluate((element) => element.matches(":focus-visible"));
    for (let count = 0; count < 10 && !(await isFocused()); count++) await page.keyboard.press("Tab");
    await page.keyboard.press("Enter");
    assert.equal(await page.locator(".marked[open]").count(), 0);
    await page.keyboard.press("Enter");
    await page.keyboard.press("Tab");
    await page.keyboard.press("ArrowRight");
    assert.match(await page.locator(".marked .body-panel:visible").first().innerText(), /^\{"id":/);
  });
});

test("an audit on the virtual clock marks the wrong wait, and draws seconds beside hours", async () => {
  const script = path.join(root, "integration-tests/examples/virtual-clock/send.sh");
  const contract = `[policy]\nschedule = ["5s", "5m", "2h", "10h"]\n[timing]\nlate = "3s"\n[sender]
    trigger = 'SCHEDULE="5 300 7200 18000" ${script}'\nclock = "virtual"`;
  const { stdout, url } = await generateReport("audit", contract, 1, "--only", "backoff");
  await visitReport(url, async (page) => {
    await assertTextAgrees(page, stdout);
    const event = page.locator(".sequence[open]");
    assert.match(await event.locator("> summary").innerText(), /Outcome delivered\s+Verdict failed/);
    assert.match(await event.locator(".marked > summary").innerText(), /attempt 5 early/);
    assert.match(await event.locator(".broken").innerText(), /^5\s+200 early/);
    const positions = await event.locator(".timeline .window").evaluateAll((bars) => bars.map((bar) => bar.offsetLeft));
    const gaps = positions.map((position, index) => position - (positions[index - 1] ?? 0));
    assert.ok(gaps.length === 4 && gaps.every((gap) => gap > 30), String(positions));
  });
});

test("a passed audit has each event's timeline and trace, and no mark", async () => {
  const contract = '[policy]\nmax_attempts = 3\nbase_delay = "100ms"\nmultiplier = 4\n[timing]\nlate = "5s"\n';
  const { url } = await generateReport("audit", contract, 0, "--only", "exhaustion");
  await visitReport(url, async (page) => {
    await page.locator(".check > summary").click();
    assert.equal(await page.locator(".timeline:visible .window").count(), 2);
    assert.match(await page.locator(".sequence[open] > summary").innerText(), /Outcome dead-lettered \(exhausted\)\s+Verdict passed/);
    assert.equal(await page.locator(".marked").count(), 0);
    await page.locator("summary.span:visible", { hasText: "outcome" }).waitFor();
  });
});
