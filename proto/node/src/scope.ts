/** The daemons, timeouts and cleanup list that the objects of one test share. */

import { Code } from "@connectrpc/connect";
import type { Daemons } from "./daemons.js";
import { hasCode } from "./errors.js";
import { parseMilliseconds } from "./messages.js";
import type { Duration } from "./options.js";
import { getCurrentTime, type TestRunner } from "./test-runner.js";

const DEFAULT_TIMEOUT_MS = 30_000;
const MIN_TIMEOUT_MS = 100;
/** A wait ends a fifth of the test's timeout before the test does, but at most this long before. */
const MAX_MARGIN_MS = 3000;
const MAX_IDS_PER_FILTER = 1000;

/** Returns the report that a wait would fail with if its timeout expired now. */
type ReportBuilder = () => Promise<string> | string;

export class Scope {
  readonly #runner: TestRunner;
  readonly #cleanups: (() => Promise<unknown>)[] = [];
  readonly #deliveryIds: string[] = [];
  /** The registered deliveries whose outcome the test has not seen. */
  readonly #unfinishedIds = new Set<string>();
  readonly #pendingWaits = new Set<ReportBuilder>();

  constructor(
    readonly daemons: Daemons,
    runner: TestRunner,
  ) {
    this.#runner = runner;
  }

  /** The time until shortly before the runner's timeout expires, or Infinity. */
  get remainingMs(): number {
    const timing = this.#runner.getTiming?.();
    if (!timing?.timeoutMs) return Infinity;
    const marginMs = Math.min(timing.timeoutMs / 5, MAX_MARGIN_MS);
    const remainingMs = timing.startTime + timing.timeoutMs - marginMs - getCurrentTime();
    return Math.max(Math.round(remainingMs), MIN_TIMEOUT_MS);
  }

  /** Returns `timeout` in milliseconds, shortened to expire before the runner's timeout. */
  limitTimeout(timeout?: Duration): number {
    return Math.min(parseMilliseconds(timeout ?? DEFAULT_TIMEOUT_MS), this.remainingMs);
  }

  /** Until the result is disposed, `close` prints the report that `buildReport` returns. */
  registerWait(buildReport: ReportBuilder): Disposable {
    this.#pendingWaits.add(buildReport);
    return { [Symbol.dispose]: () => void this.#pendingWaits.delete(buildReport) };
  }

  /**
   * Calls `wait` with the limited `timeout` in milliseconds. If the test ends first, `close` calls
   * it again with a timeout of 1 ms, and prints the error or `formatResult` of the result.
   */
  async runWait<Result>(
    timeout: Duration | undefined,
    wait: (timeoutMs: number, hasTestEnded?: boolean) => Promise<Result>,
    formatResult: (result: Result) => string,
  ): Promise<Result> {
    using _ = this.registerWait(async () => formatResult(await wait(1, true)));
    return await wait(this.limitTimeout(timeout));
  }

  /** Makes `close` cancel the delivery if it is still pending. */
  registerDelivery(deliveryId: string): void {
    this.#deliveryIds.push(deliveryId);
    this.#unfinishedIds.add(deliveryId);
  }

  /** Records that a run of the delivery has ended. `close` still cancels a later run. */
  registerOutcome(deliveryId: string): void {
    this.#unfinishedIds.delete(deliveryId);
  }

  registerCleanup(cleanup: () => Promise<unknown>): void {
    this.#cleanups.push(cleanup);
  }

  /** Runs the cleanups in reverse order, ignoring resources that the test already deleted. */
  async close(): Promise<void> {
    await this.#printPendingReports();
    const cancellation = this.#cancelDeliveries();
    // A pending delivery would get a 404 from a deleted inbox. With none, the calls can overlap.
    if (this.#unfinishedIds.size > 0) await cancellation;
    await Promise.all([cancellation, this.#runCleanups()]);
  }

  async #cancelDeliveries(): Promise<void> {
    const { sender, senderClient } = this.daemons;
    while (this.#deliveryIds.length > 0) {
      const deliveryIds = this.#deliveryIds.splice(-MAX_IDS_PER_FILTER);
      await sender.call(senderClient.cancel({ filter: { deliveryIds } }));
    }
  }

  async #runCleanups(): Promise<void> {
    for (const cleanup of this.#cleanups.splice(0).reverse()) {
      await cleanup().catch((error) => {
        if (!hasCode(error, Code.NotFound)) throw error;
      });
    }
  }

  /** A runner abandons a test that times out, so its pending assertions can no longer fail it. */
  async #printPendingReports(): Promise<void> {
    const builders = [...this.#pendingWaits];
    this.#pendingWaits.clear();
    for (const result of await Promise.allSettled(builders.map((buildReport) => buildReport()))) {
      const report = result.status === "fulfilled" ? result.value : result.reason.message;
      const text = `The test ended while Hookproof was waiting. The state at that time:\n${report}`;
      if (this.#runner.printReport) this.#runner.printReport(text);
      else console.error(text);
    }
  }
}
