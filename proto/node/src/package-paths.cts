/** Paths in this package. The file is CommonJS in both builds, so that `__dirname` exists. */

import path = require("node:path");

export = {
  bundledBinary: path.join(__dirname, "../../bin/hookproof"),
  // Both builds start the ES module, since a worker does not use the test runner's loader.
  transportWorker: path.join(__dirname, "../esm/transport/worker.js"),
};
