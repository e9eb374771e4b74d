/** The daemons that the tests of one process share. */

import { getEnvironmentData, setEnvironmentData } from "node:worker_threads";
import { Daemons } from "./daemons.js";
import { runAfterJestFile } from "./test-runner.js";
import { stopIdleWorker } from "./transport/call.js";

/**
 * Jest loads this module again for each test file, in a process that outlives the file. Environment
 * data outlives it too, so later files join the daemons that the first one started.
 */
const ADDRESSES_KEY = "hookproof.addresses";

let sharedDaemons: Promise<Daemons> | undefined;

runAfterJestFile(stopIdleWorker);

/** Returns this process's daemons, which are joined or started on the first call. */
export function getSharedDaemons(): Promise<Daemons> {
  sharedDaemons ??= joinOrStartOnce();
  return sharedDaemons;
}

async function joinOrStartOnce(): Promise<Daemons> {
  const joined = Daemons.joinFromEnvironment();
  if (joined) return joined;
  const addresses = getEnvironmentData(ADDRESSES_KEY) as [string, string] | undefined;
  if (addresses) return new Daemons(...addresses);
  const daemons = await Daemons.start();
  setEnvironmentData(ADDRESSES_KEY, [daemons.sender.address, daemons.verifier.address]);
  return daemons;
}
