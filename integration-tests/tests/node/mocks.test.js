// Each mock library is active, and refuses unmocked requests, before the kit is loaded.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { promisify } from "node:util";

const MOCK_SOURCES = {
  nock: `
    import nock from "nock";
    nock.disableNetConnect();
    nock("http://api.test").get("/").reply(200, "mocked");`,
  msw: `
    import { http, HttpResponse } from "msw";
    import { setupServer } from "msw/node";
    const handler = http.get("http://api.test/", () => HttpResponse.text("mocked"));
    setupServer(handler).listen({ onUnhandledFrame: "error" });`,
};
const KIT_SOURCE = `
  const { Hookproof } = await import("hookproof");
  await using hookproof = await Hookproof.open();
  const inbox = await hookproof.inbox([500, 200]);
  await (await hookproof.send(inbox, {}, { baseDelay: "1ms" })).assertDelivered();
  const attempts = await inbox.awaitAttempts(2);
  console.log(attempts.length, await (await fetch("http://api.test/")).text());`;

for (const [name, source] of Object.entries(MOCK_SOURCES)) {
  test(`the kit works while ${name} is active, and so does the mock`, async () => {
    const nodeArguments = ["--input-type=module", "--eval", source + KIT_SOURCE];
    const options = { cwd: import.meta.dirname, timeout: 100_000 };
    const { stdout, stderr } = await promisify(execFile)(process.execPath, nodeArguments, options);
    assert.deepEqual({ stdout, stderr }, { stdout: "2 mocked\n", stderr: "" });
  });
}
