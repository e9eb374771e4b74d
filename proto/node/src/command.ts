/** Runs the `hookproof` command. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { HookproofError } from "./errors.js";
import type { FilePath } from "./options.js";
import packagePaths from "./package-paths.cjs";

export interface CommandResult {
  /** The exit status, or null if a signal ended the command. */
  status: number | null;
  stdout: string;
  stderr: string;
}

export interface ProcessOptions {
  /** Variables that are added to this process's environment. */
  env?: Record<string, string>;
  /** After this long the command receives SIGTERM, on which it stops the programs it started. */
  timeoutMs?: number;
  signal?: AbortSignal;
}

export function findBinary(): string {
  return process.env.HOOKPROOF_BINARY || packagePaths.bundledBinary;
}

export function resolveFilePath(file: FilePath): string {
  return typeof file === "string" ? file : fileURLToPath(file.href);
}

export function createSpawnError(error: Error): HookproofError {
  return new HookproofError(
    `cannot run the hookproof command: ${error.message}; set HOOKPROOF_BINARY to its path`,
  );
}

export async function runCommand(
  commandArguments: string[],
  { env, timeoutMs, signal }: ProcessOptions = {},
): Promise<CommandResult> {
  const child = spawn(findBinary(), commandArguments, {
    env: { ...process.env, ...env },
    stdio: ["ignore", "pipe", "pipe"],
    timeout: timeoutMs,
  });
  const stopChild = () => child.kill();
  signal?.addEventListener("abort", stopChild);
  try {
    const outputs = [text(child.stdout), text(child.stderr)] as const;
    const [stdout, stderr, [status]] = await Promise.all([...outputs, once(child, "exit")]);
    return { status, stdout, stderr };
  } catch (error) {
    throw createSpawnError(error as Error);
  } finally {
    signal?.removeEventListener("abort", stopChild);
  }
}
