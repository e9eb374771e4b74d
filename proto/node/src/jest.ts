/** Jest's `test`, whose test functions receive `{ hookproof }` as their last argument. */

import { Hookproof } from "./kit.js";
import { getSharedDaemons } from "./shared-daemons.js";
import { findJestState, getCurrentTime, runAfterJestFile } from "./test-runner.js";

export interface Fixtures {
  hookproof: Hookproof;
}

type Declare<Row extends readonly unknown[] = []> = (
  name: string,
  body: (...parameters: [...Row, Fixtures]) => unknown,
  timeoutMs?: number,
) => void;

export interface Test extends Declare {
  only: Test;
  skip: Test;
  concurrent: Test;
  failing: Test;
  todo(name: string): void;
  each<Row extends readonly [unknown, ...unknown[]]>(table: readonly Row[]): Declare<Row>;
  each<Row>(table: readonly Row[]): Declare<[Row]>;
}

type JestFunction = (...parameters: unknown[]) => unknown;

const jestTest: JestFunction | undefined = Reflect.get(globalThis, "test");
if (!jestTest) throw new Error("hookproof/jest needs Jest's globals; elsewhere use Hookproof.open()");

/** The fixtures of running tests, and of those that Jest abandoned at their timeout. */
const openFixtures = new Set<Hookproof>();

runAfterJestFile(async () => {
  await Promise.allSettled([...openFixtures].map((hookproof) => hookproof.close()));
});

async function runWithFixtures(body: JestFunction, row: unknown[], timeoutMs: number): Promise<void> {
  const startTime = getCurrentTime();
  const getTiming = () => ({ startTime, timeoutMs });
  const hookproof = new Hookproof(await getSharedDaemons(), { getTiming });
  openFixtures.add(hookproof);
  try {
    await body(...row, { hookproof });
  } catch (error) {
    // Jest discards the error of a test that has already timed out.
    if (timeoutMs && getCurrentTime() >= startTime + timeoutMs) console.error(error);
    throw error;
  } finally {
    openFixtures.delete(hookproof);
    await hookproof.close();
  }
}

function addFixtures(declare: JestFunction): JestFunction {
  return new Proxy(declare, {
    apply(_target, _this, [name, body, timeoutMs]) {
      if (typeof body !== "function") return declare(name, body, timeoutMs);
      const runBody = (...row: unknown[]) =>
        runWithFixtures(body, row, timeoutMs || (findJestState()?.testTimeout ?? 0));
      return declare(name, runBody, timeoutMs);
    },
    get(target, key) {
      const member = Reflect.get(target, key);
      if (key === "each") return (...table: unknown[]) => addFixtures(member(...table));
      const isModifier = ["only", "skip", "concurrent", "failing"].includes(key as string);
      return isModifier && member ? addFixtures(member) : member;
    },
  });
}

export const test = addFixtures(jestTest) as unknown as Test;
