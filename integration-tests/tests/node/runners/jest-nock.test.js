const { default: nock } = require("nock");
const { test } = require("hookproof/jest");
const { assertRetryAndTimeout } = require("./scenarios.cjs");

nock.disableNetConnect();

test("the kit works under nock", async ({ hookproof }) => {
  await assertRetryAndTimeout(hookproof);
  process.stderr.write(`sender at ${hookproof.daemons.sender.address}\n`);
}, 100_000);
