// Who can reach the page.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { env, getBinaryPath, sendRequest, startDaemon } from "./fixture.js";
import { daemons, directory, visitPage } from "./session.js";

test("the page is read-only, rejects unknown Host headers, and is not on the webhook port", async () => {
  for (const [options, status] of [
    [{ headers: { host: "rebound.example" } }, 403],
    [{ headers: { host: "localhost.rebound.example:80" } }, 403],
    [{ headers: { host: "localhost:1234" } }, 200],
    [{ body: "" }, 405],
  ]) {
    assert.equal((await sendRequest(daemons.page, options)).status, status, JSON.stringify(options));
  }
  assert.equal((await sendRequest(`http://${daemons.http}/`)).status, 404);
});

test("a non-loopback page requires a token, and a page with a token requires authentication", async (t) => {
  const ports = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0", "--page-listen"];
  const rejected = spawnSync(getBinaryPath("hookproof-verifier"), [...ports, "0.0.0.0:0"], { env, timeout: 60_000 });
  assert.match(rejected.stderr.toString(), /--token-file/);

  const token = path.join(directory, "token");
  writeFileSync(token, "open-sesame\n");
  const verifier = await startDaemon("hookproof-verifier", ...ports, "127.0.0.1:0", "--token-file", token, "--page-host", "ci.test");
  t.after(verifier.stop);
  assert.equal((await sendRequest(verifier.page)).status, 401);
  assert.equal((await sendRequest(verifier.page, { auth: "me:guess" })).status, 401);
  const headers = { authorization: "Bearer open-sesame", host: "ci.test" };
  assert.equal((await sendRequest(verifier.page, { headers })).status, 200);
  for (const route of ["request", "sample", "live.js"]) assert.equal((await sendRequest(verifier.page + route)).status, 401, route);
  // Only a navigation gets the challenge that opens the browser's sign-in dialog.
  const readChallenge = async (headers) => (await fetch(verifier.page, { headers })).headers.get("www-authenticate");
  assert.match(await readChallenge({}), /^Basic/);
  assert.equal(await readChallenge({ "x-hookproof-page": "1" }), "Bearer");
  await visitPage(verifier.page.replace("//", "//me:open-sesame@"), async (page) => {
    assert.equal((await page.waitForResponse((response) => response.request().resourceType() === "fetch")).status(), 200);
  });
});
