// Runs the kit in a child process, to test how it joins daemons, exits, and handles being killed.

import assert from "node:assert/strict";
import { execFile, execSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempDisposableSync, readdirSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { promisify } from "node:util";
import { Client } from "hookproof";

const buildNodeArguments = (extraSource) => [
  "--input-type=module",
  "--eval",
  `import { Hookproof } from "hookproof";
   const hookproof = await Hookproof.open();
   const inbox = await hookproof.inbox();
   await (await hookproof.send(inbox, "{}")).assertDelivered();
   await inbox.awaitAttempts(1, { timeout: "1h" });
   console.log(hookproof.daemons.sender.address);
   ${extraSource}`,
];
const runProgram = (env) =>
  promisify(execFile)(process.execPath, buildNodeArguments(""), {
    env: { ...process.env, ...env },
    timeout: 50_000,
  });
const readFirstLine = async (child) => (await once(createInterface(child.stdout), "line"))[0];

const createTempDirectory = () => mkdtempDisposableSync(join(tmpdir(), "kit-"));

// The daemons share the program's standard error, so the pipe closes only after they exit too.
test("a program exits without close, and its daemons exit too", { timeout: 60_000 }, async () => {
  using directory = createTempDirectory();
  const TMPDIR = directory.path;
  await runProgram({ TMPDIR });
  assert.deepEqual(readdirSync(TMPDIR), []);
});

test("a killed program leaves no daemon or store", { timeout: 60_000 }, async () => {
  using directory = createTempDirectory();
  const TMPDIR = directory.path;
  const nodeArguments = buildNodeArguments(`await inbox.awaitAttempts(2, { timeout: "50s" })`);
  const child = spawn(process.execPath, nodeArguments, { env: { ...process.env, TMPDIR } });
  await readFirstLine(child);
  assert.equal(readdirSync(TMPDIR).length, 1);
  child.kill("SIGKILL");
  await once(child, "close");
  assert.deepEqual(readdirSync(TMPDIR), []);
});

test("the kit joins daemons with a token and TLS", { timeout: 120_000 }, async () => {
  using directory = createTempDirectory();
  await using cleanups = new AsyncDisposableStack();
  const cwd = directory.path;
  writeFileSync(join(cwd, "token"), "\ufeffan-example-token-for-tests\r\n");
  execSync(
    "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=localhost " +
      "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    { cwd, stdio: "ignore" },
  );
  async function startDaemon(role, flags) {
    flags += " --listen 127.0.0.1:0 --token-file token --tls-cert ca.pem --tls-key key.pem";
    const binary = join(process.env.HOOKPROOF_BIN_DIR, `hookproof-${role}`);
    const daemon = spawn(binary, flags.split(" "), { cwd });
    const exit = once(daemon, "exit");
    cleanups.defer(async () => {
      daemon.kill("SIGKILL");
      await exit;
    });
    return JSON.parse(await readFirstLine(daemon)).grpc;
  }
  const sender = await startDaemon("sender", "--data-dir store --allow-net loopback");
  const senderFlags = `--sender ${sender} --sender-token-file token --sender-ca-file ca.pem`;
  const env = {
    HOOKPROOF_SENDER: sender,
    HOOKPROOF_VERIFIER: await startDaemon("verifier", `--http-listen 127.0.0.1:0 ${senderFlags}`),
    HOOKPROOF_TOKEN_FILE: join(cwd, "token"),
    HOOKPROOF_CA_FILE: join(cwd, "ca.pem"),
  };

  assert.equal((await runProgram(env)).stdout.trim(), sender);
  await using client = new Client(sender, { tokenFile: env.HOOKPROOF_TOKEN_FILE, caFile: env.HOOKPROOF_CA_FILE });
  assert.deepEqual((await client.publish("acme", "paid", "{}")).deliveryIds, []);
  for (const missing of ["HOOKPROOF_TOKEN_FILE", "HOOKPROOF_CA_FILE"]) {
    const expected = new RegExp(`HookproofError: .*${missing}`);
    await assert.rejects(runProgram({ ...env, [missing]: "" }), expected);
  }
});
