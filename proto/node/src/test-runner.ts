/** What the kit needs from a test runner, so that the runner's timeout never hides a report. */

// Fake timers replace the global `performance` and `Date`, but not this export.
import { performance } from "node:perf_hooks";

export interface TestTiming {
  /** When the runner's timeout started, as `getCurrentTime` returns it. */
  startTime: number;
  /** 0 or Infinity if the test has no timeout. */
  timeoutMs: number;
}

export interface TestRunner {
  getTiming?(): TestTiming | undefined;
  /** Shows the report of a wait that the end of the test interrupted. Default: `console.error`. */
  printReport?(report: string): void;
}

interface JestState {
  hasStarted: boolean;
  testTimeout: number;
  currentlyRunningTest: { timeout?: number; startedAt: number; concurrent: boolean } | null;
}

/** Returns the real time in milliseconds since 1970. */
export function getCurrentTime(): number {
  return performance.timeOrigin + performance.now();
}

/** Jest has no public API for a test's timeout. Its state is a global with a private symbol. */
export function findJestState(): JestState | undefined {
  const symbols = Object.getOwnPropertySymbols(globalThis);
  const key = symbols.find(({ description }) => description === "JEST_STATE_SYMBOL");
  return key && Reflect.get(globalThis, key);
}

/** Has no effect outside Jest, or once the file's tests have started, when Jest rejects hooks. */
export function runAfterJestFile(hook: () => Promise<void>): void {
  if (findJestState()?.hasStarted === false) Reflect.get(globalThis, "afterAll")?.(hook);
}

export function getJestTiming(): TestTiming | undefined {
  const state = findJestState();
  const test = state?.currentlyRunningTest;
  // Among concurrent tests, `currentlyRunningTest` is only the last one that started.
  if (!test || test.concurrent) return undefined;
  return { startTime: test.startedAt, timeoutMs: test.timeout || state.testTimeout };
}
