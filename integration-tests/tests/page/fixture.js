// Starts the real binaries and a browser, and creates gRPC clients.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import http from "node:http";
import path from "node:path";
import { createInterface } from "node:readline";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";
import { chromium } from "@playwright/test";

export const root = path.resolve(import.meta.dirname, "../../..");
const api = grpc.loadPackageDefinition(
  loader.loadSync(["hookproof/v1/sender.proto", "hookproof/v1/verifier.proto", "hookproof/v1/trace.proto"], {
    includeDirs: [path.join(root, "proto")],
    keepCase: true,
  }),
).hookproof.v1;

export const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^(HOOKPROOF|OTEL)_/.test(name)));
export const getBinaryPath = (name) => path.resolve(process.env.HOOKPROOF_BIN_DIR ?? path.join(root, "target/debug"), name);
export const toDuration = (milliseconds) => ({ seconds: Math.floor(milliseconds / 1000), nanos: (milliseconds % 1000) * 1e6 });

export async function startDaemon(name, ...flags) {
  const child = spawn(getBinaryPath(name), flags, { env, stdio: ["ignore", "pipe", "ignore"] });
  const exited = once(child, "exit");
  const [line] = await Promise.race([once(createInterface(child.stdout), "line"), exited]);
  return {
    ...JSON.parse(line),
    sendSignal: (signal) => child.kill(signal),
    stop() {
      child.kill("SIGCONT");
      child.kill();
      return exited;
    },
  };
}

function createClient(Service, address) {
  const stub = new Service(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
  return (method, request) => promisify(stub[method]).call(stub, request);
}

/** Starts both daemons with `hookproof up`. */
export async function startDaemonPair() {
  const pair = await startDaemon("hookproof", "up");
  return {
    ...pair,
    verifierAddress: pair.verifier,
    sender: createClient(api.SenderService, pair.sender),
    verifier: createClient(api.VerifierService, pair.verifier),
    traces: createClient(api.TraceService, pair.verifier),
  };
}

/** Starts a verifier on free ports, unless `flags` name others. `call` needs a port with no token and no TLS. */
export async function startVerifier(...flags) {
  const portFlags = ["--listen", "--http-listen", "--page-listen"].filter((flag) => !flags.includes(flag));
  const verifier = await startDaemon("hookproof-verifier", ...portFlags.flatMap((flag) => [flag, "127.0.0.1:0"]), ...flags);
  return { ...verifier, call: createClient(api.VerifierService, verifier.grpc) };
}

export function launchBrowser() {
  const findBrowser = () => execFileSync("sh", ["-c", "command -v chromium || command -v chromium-browser || command -v google-chrome"]);
  return chromium.launch({ executablePath: process.env.CHROMIUM ?? findBrowser().toString().trim() });
}

/** Unlike fetch, this sends any Host header and any bytes. */
export async function sendRequest(url, { body, ...options } = {}) {
  const outgoing = http.request(url, { method: body === undefined ? "GET" : "POST", ...options });
  const [response] = await once(outgoing.end(body), "response");
  return { status: response.statusCode, text: Buffer.concat(await response.toArray()).toString() };
}
