/** Vitest's `test`, with a `hookproof` fixture. */

import { test as base, type TestAPI } from "vitest";
import { Hookproof } from "./kit.js";
import { getSharedDaemons } from "./shared-daemons.js";
import { getCurrentTime } from "./test-runner.js";

export { expect } from "vitest";

interface Fixtures {
  hookproof: Hookproof;
  hookproofStartTime: number;
}

export const test: TestAPI<Fixtures> = base.extend<Fixtures>({
  // The test's timeout includes its other fixtures. An automatic fixture precedes them.
  hookproofStartTime: [({}, use) => use(getCurrentTime()), { auto: true }],
  hookproof: async ({ task, hookproofStartTime: startTime }, use) => {
    await using hookproof = new Hookproof(await getSharedDaemons(), {
      getTiming: () => ({ startTime, timeoutMs: task.timeout }),
    });
    await use(hookproof);
  },
});
