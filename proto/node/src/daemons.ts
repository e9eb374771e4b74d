/** Starts or joins the two daemons. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { type Client, createClient } from "@connectrpc/connect";
import { createSpawnError, findBinary } from "./command.js";
import { Connection, type Credentials } from "./connection.js";
import { HookproofError } from "./errors.js";
import { EndpointService } from "./hookproof/v1/endpoint_pb.js";
import { SenderService } from "./hookproof/v1/sender_pb.js";
import { TraceService } from "./hookproof/v1/trace_pb.js";
import { VerifierService } from "./hookproof/v1/verifier_pb.js";
import { Producer } from "./producer.js";
import { getWorker } from "./transport/call.js";

/** A sender and a verifier that follows it, with the generated clients of their services. */
export class Daemons {
  readonly sender: Connection;
  readonly verifier: Connection;
  readonly senderClient: Client<typeof SenderService>;
  readonly endpointClient: Client<typeof EndpointService>;
  readonly verifierClient: Client<typeof VerifierService>;
  readonly traceClient: Client<typeof TraceService>;
  /** Executes `send` and `publish` for all tests, whose runner limits their time. */
  readonly producer: Producer;
  #stopProcess?: () => Promise<void>;

  /** Joins running daemons. An address is HOST:PORT or a URL. */
  constructor(sender: string, verifier: string, credentials: Credentials = {}) {
    this.sender = new Connection("sender", sender, credentials);
    this.verifier = new Connection("verifier", verifier, credentials);
    this.senderClient = createClient(SenderService, this.sender.transport);
    this.endpointClient = createClient(EndpointService, this.sender.transport);
    this.verifierClient = createClient(VerifierService, this.verifier.transport);
    this.traceClient = createClient(TraceService, this.verifier.transport);
    this.producer = new Producer(this.sender, { timeoutMs: Infinity, maxQueuedBytes: Infinity });
  }

  /** Runs `hookproof up` with `upArguments`. It exits with this process and never blocks it. */
  static async start(...upArguments: string[]): Promise<Daemons> {
    const binary = findBinary();
    // A detached child can remove its store even if this whole process group is killed.
    const child = spawn(binary, ["up", "--until-stdin-closes", ...upArguments], {
      stdio: ["pipe", "pipe", "inherit"],
      detached: true,
      // Under Jest, `process.env` is a copy of the default that `spawn` uses.
      env: process.env,
    });
    // The worker starts while the daemons do.
    getWorker();
    const exit = once(child, "exit").catch((error) => Promise.reject(createSpawnError(error)));
    const earlyExit = exit.then(([status, signal]) => {
      const cause = signal ?? `status ${status}`;
      throw new HookproofError(`\`${binary} up\` exited with ${cause}; see its standard error`);
    });
    const [line] = await Promise.race([once(createInterface(child.stdout), "line"), earlyExit]);
    child.stdout.destroy();
    child.unref();

    const addresses = JSON.parse(line);
    const daemons = new Daemons(addresses.sender, addresses.verifier);
    daemons.#stopProcess = async () => {
      child.ref();
      child.stdin.destroy();
      await exit;
    };
    return daemons;
  }

  /** Joins HOOKPROOF_SENDER and HOOKPROOF_VERIFIER if both are set, or else starts both. */
  static async joinOrStart(): Promise<Daemons> {
    return this.joinFromEnvironment() ?? (await this.start());
  }

  /** Joins HOOKPROOF_SENDER and HOOKPROOF_VERIFIER. Returns undefined unless both are set. */
  static joinFromEnvironment(): Daemons | undefined {
    const { HOOKPROOF_SENDER: sender, HOOKPROOF_VERIFIER: verifier } = process.env;
    const { HOOKPROOF_TOKEN_FILE: tokenFile, HOOKPROOF_CA_FILE: caFile } = process.env;
    return sender && verifier ? new Daemons(sender, verifier, { tokenFile, caFile }) : undefined;
  }

  /** Disconnects, and stops the daemons if they were started here. */
  async close(): Promise<void> {
    this.sender.close();
    this.verifier.close();
    await this.#stopProcess?.();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }
}
