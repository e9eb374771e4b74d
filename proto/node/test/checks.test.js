import assert from "node:assert/strict";
import { mkdtempDisposableSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { audit, drill, Hookproof } from "hookproof";

const CONTRACT = new URL("../../../integration-tests/examples/contract.toml", import.meta.url);
const DRILL = `
url = "http://127.0.0.1:0/"
[signing]
scheme = "stripe"
secrets_env = ["DRILL_SECRET"]
[[events]]
body = '{"id": "{{event_id}}", "invoice": "{{object_id}}"}'
`;

function writeTempFile(t, text) {
  const directory = mkdtempDisposableSync(join(tmpdir(), "kit-"));
  t.after(() => directory.remove());
  writeFileSync(join(directory.path, "file.toml"), text);
  return join(directory.path, "file.toml");
}

test("a passed audit returns its checks", async () => {
  const { checks } = await audit(CONTRACT, { only: ["stops-on-success"], timeLimit: 60_000 });
  assert.deepEqual(checks.map(({ name, status }) => [name, status]), [["stops-on-success", "passed"]]);
});

test("a drill passes a receiver that verifies signatures, and fails one that does not", async (t) => {
  const hookproof = await Hookproof.open(t);
  const file = writeTempFile(t, DRILL);
  const options = { only: ["wrong-secret"], env: { DRILL_SECRET: "whsec_example" } };
  const { url } = await hookproof.inbox([], { signing: { scheme: "stripe", secrets: ["whsec_example"] } });
  assert.ok((await hookproof.drill(file, { ...options, url })).passed);
  const unverified = await hookproof.inbox([], { eventId: { bodyHash: true } });
  const expected = { name: "AssertionError", message: /FAILED wrong-secret: / };
  await assert.rejects(drill(file, { ...options, url: unverified.url }), expected);
});

test("a command that cannot run is a HookproofError with its cause", async () => {
  await assert.rejects(audit("missing.toml"), { name: "HookproofError", message: /missing\.toml.*No such/s });
  await assert.rejects(audit(CONTRACT, { timeLimt: "1s" }), /--time-limt/);
  await assert.rejects(audit(CONTRACT, { only: [] }), /only is empty/);
});

test("the runner's timeout stops the command, and fails the assertion", async (t) => {
  const { daemons } = await Hookproof.open(t);
  const hookproof = new Hookproof(daemons, { getTiming: () => ({ startTime: Date.now(), timeoutMs: 300 }) });
  const file = writeTempFile(t, '[policy]\nschedule = ["1m"]\n');
  await assert.rejects(hookproof.audit(file), { name: "AssertionError", message: /stopped before its verdict/ });
});
