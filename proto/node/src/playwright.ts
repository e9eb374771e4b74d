/** Playwright's `test`, with a `hookproof` fixture. It needs no browser. */

import { test as base } from "@playwright/test";
import { Hookproof } from "./kit.js";
import { getSharedDaemons } from "./shared-daemons.js";
import { getCurrentTime } from "./test-runner.js";

export { expect } from "@playwright/test";

export const test = base.extend<{ hookproof: Hookproof; hookproofStartTime: number }>({
  // The test's timeout includes its other fixtures and its hooks. An automatic fixture precedes them.
  hookproofStartTime: [({}, use) => use(getCurrentTime()), { auto: true, box: true }],
  hookproof: async ({ hookproofStartTime: startTime }, use, testInfo) => {
    await using hookproof = new Hookproof(await getSharedDaemons(), {
      getTiming: () => ({ startTime, timeoutMs: testInfo.timeout }),
    });
    await use(hookproof);
  },
});
