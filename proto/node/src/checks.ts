/** `hookproof audit` and `hookproof drill` as assertions. */

import assert from "node:assert";
import { resolveFilePath, runCommand } from "./command.js";
import { HookproofError } from "./errors.js";
import { parseMilliseconds } from "./messages.js";
import type { AuditOptions, DrillOptions, FilePath } from "./options.js";

/** The command's JSON report. */
export interface Report {
  passed: boolean;
  checks: Check[];
  seconds: number;
  /** Why there is no verdict. */
  error?: string;
}

export interface Check {
  name: string;
  status: "passed" | "failed" | "warned" | "skipped";
  message: string;
  details: string;
  seconds: number;
}

/** Audits the sender of a contract file. Fails with the failed checks unless the audit passes. */
export async function audit(file: FilePath, options: AuditOptions = {}): Promise<Report> {
  return await runChecks("audit", file, options);
}

/** Drills the receiver of a drill file. Fails with the failed checks unless the drill passes. */
export async function drill(file: FilePath, options: DrillOptions = {}): Promise<Report> {
  return await runChecks("drill", file, options);
}

async function runChecks(
  command: string,
  file: FilePath,
  { env, timeout, signal, ...flags }: AuditOptions & DrillOptions,
): Promise<Report> {
  const path = resolveFilePath(file);
  const title = `hookproof ${command} ${path}`;
  const timeoutMs = timeout == null ? undefined : Math.max(Math.ceil(parseMilliseconds(timeout)), 1);
  const commandArguments = [command, "--format=json", ...formatFlags(flags), "--", path];
  const { status, stdout, stderr } = await runCommand(commandArguments, { env, timeoutMs, signal });
  // A shell reports a signal as 128 plus its number, and so does the command.
  if (status === null || status > 128) {
    const limit = timeoutMs ? ` (timeout ${timeoutMs}ms); raise timeout, or the test's timeout` : "";
    assert.fail(`${title} was stopped before its verdict${limit}\n\n${stderr.trimEnd()}`);
  }
  const report: Report | undefined = stdout ? JSON.parse(stdout) : undefined;
  if (report?.passed && status === 0) return report;
  const failedChecks = (report?.checks ?? []).filter((check) => check.status === "failed");
  const sections = failedChecks.map(({ name, message, details }) =>
    `FAILED ${name}: ${message}\n${details}`.trimEnd(),
  );
  if (status !== 1) sections.push(report?.error ?? stderr.trimEnd());
  if (failedChecks.length > 0) assert.fail([`${title} failed`, ...sections].join("\n\n"));
  throw new HookproofError([`${title} has no verdict`, ...sections].join("\n\n"));
}

/** Converts `{ timeLimit: "1m", only: ["a", "b"] }` to `--time-limit=1m --only=a --only=b`. */
function formatFlags(options: Record<string, unknown>): string[] {
  return Object.entries(options).flatMap(([key, value]) => {
    if (value == null) return [];
    if (key === "timeLimit") value = `${Math.ceil(parseMilliseconds(value as string, key))}ms`;
    // An empty list would otherwise select every check.
    if (key === "only" && Array.isArray(value) && value.length === 0) {
      throw new TypeError("only is empty; name a check, or remove the option");
    }
    const flag = key.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
    return [value].flat().map((item) => `--${flag}=${item}`);
  });
}
