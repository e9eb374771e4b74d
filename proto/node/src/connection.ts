/** The connection to one daemon, and the errors of its calls. */

import { readFileSync } from "node:fs";
import { Code, ConnectError } from "@connectrpc/connect";
import { HookproofError } from "./errors.js";
import { getErrorReason } from "./transport/framing.js";
import { GrpcTransport } from "./transport/grpc-transport.js";

export interface Credentials {
  tokenFile?: string;
  caFile?: string;
}

/** An HTTP/2 session with one daemon. `role` is "sender" or "verifier". */
export class Connection {
  readonly transport: GrpcTransport;

  constructor(
    readonly role: string,
    readonly address: string,
    { tokenFile, caFile }: Credentials,
  ) {
    const baseUrl = address.includes("://") ? address : `http${caFile ? "s" : ""}://${address}`;
    this.transport = new GrpcTransport(baseUrl, {
      ca: caFile ? readFileSync(caFile, "utf8") : undefined,
      token: tokenFile ? readToken(tokenFile) : undefined,
    });
  }

  /** Awaits a client's call, and throws a HookproofError if it fails. */
  async call<Response>(pending: Promise<Response>): Promise<Response> {
    try {
      return await pending;
    } catch (error) {
      throw this.convertError(error);
    }
  }

  /** Returns any error but a call's status unchanged, such as that for an unencodable value. */
  convertError(error: unknown): unknown {
    if (!(error instanceof ConnectError)) return error;
    const { code, rawMessage, metadata } = error;
    const daemon = `the ${this.role} at ${this.address}`;
    const variable = `HOOKPROOF_${this.role.toUpperCase()}`;
    let message = rawMessage;
    if (code === Code.Unauthenticated) {
      message = `${daemon} requires its token; give its file in HOOKPROOF_TOKEN_FILE`;
    } else if (code === Code.Unimplemented && !message) {
      message = `${this.address} is not a ${this.role} of this version; check ${variable}`;
    } else if (code === Code.Unavailable && !metadata.has("grpc-status")) {
      message =
        `cannot use ${daemon}: ${message}; check that it is running, that ${variable} is its ` +
        "gRPC port, and whether it requires TLS (HOOKPROOF_CA_FILE)";
    }
    return new HookproofError(message, code, getErrorReason(error));
  }

  close(): void {
    this.transport.close();
  }
}

function readToken(file: string): string {
  const token = readFileSync(file, "utf8").trim();
  if (/^[!-~]+$/.test(token)) return token;
  throw new HookproofError(`the token file ${file} must be one line of ASCII with no spaces`);
}
