// Runs each real test runner, with no configuration, on its file in runners/. There the test
// "fails" reaches the runner's timeout and must show a report, and every other test must pass.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { copyFileSync, mkdtempDisposableSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, test } from "node:test";
import { promisify } from "node:util";

const NODE_MODULES = join(import.meta.dirname, "../../node_modules");
/** The verifier's report of a delivery that is waiting for its second attempt. */
const REPORT = /INCONCLUSIVE.*?503/s;

/** Runs `command` in a new project that has `files`, and returns its exit status and output. */
async function runProject(files, [command, ...commandArguments], variables = {}) {
  using directory = mkdtempDisposableSync(join(tmpdir(), "runner-"));
  const cwd = directory.path;
  for (const name of [...files, "scenarios.cjs"]) {
    copyFileSync(join(import.meta.dirname, "runners", name), join(cwd, name));
  }
  symlinkSync(NODE_MODULES, join(cwd, "node_modules"));
  writeFileSync(join(cwd, "package.json"), "{}");
  const env = { ...process.env, ...variables, TMPDIR: cwd, NODE_TEST_CONTEXT: undefined, NO_COLOR: "1" };
  const options = { cwd, env, timeout: 300_000 };
  const run = promisify(execFile)(command, commandArguments, options);
  const { code = 0, stdout, stderr } = await run.catch((error) => error);
  return { code, output: stdout + stderr };
}

async function runFailingProject(file, command) {
  const { code, output } = await runProject([file], command);
  assert.equal(code, 1, output);
  assert.match(output, REPORT);
  return output;
}

describe("with no configuration", { concurrency: true }, () => {
  test("Jest", async () => {
    const output = await runFailingProject("jest.test.js", ["jest"]);
    assert.match(output, /Tests: +1 failed, 6 passed, 7 total/);
    assert.doesNotMatch(output, /did not exit|failed to exit/);
  });

  test("Vitest", async () => {
    const output = await runFailingProject("vitest.test.mjs", ["vitest", "run", "--no-cache"]);
    assert.match(output, /Tests +1 failed \| 2 passed/);
  });

  test("Playwright Test", async () => {
    const output = await runFailingProject("playwright.spec.js", ["playwright", "test"]);
    assert.match(output, /1 failed.*1 passed/s);
  });

  test("node:test", async () => {
    const output = await runFailingProject("node.test.mjs", [process.execPath, "--test"]);
    assert.match(output, /still waiting on inbox .*attempts received: 1.*test timed out/s);
  });
});

// Jest can load nock 15, which is an ES module, only with this flag.
test("Jest's files share one pair of daemons, with ES modules and nock", async () => {
  const files = ["jest-nock.test.js", "jest-hooks.test.js"];
  const variables = { NODE_OPTIONS: "--experimental-vm-modules" };
  const { code, output } = await runProject(files, ["jest", "--runInBand"], variables);
  assert.equal(code, 0, output);
  const [first, second] = output.match(/(?<=sender at )127\S+/g);
  assert.equal(first, second);
});
