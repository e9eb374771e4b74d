const { Hookproof } = require("hookproof");
const { assertRetryAndTimeout } = require("./scenarios.cjs");

jest.setTimeout(100_000);
let hookproof;
beforeAll(async () => void (hookproof = await Hookproof.open()));
afterAll(() => hookproof.close());

test("one kit serves a whole file", async () => {
  await assertRetryAndTimeout(hookproof);
  process.stderr.write(`sender at ${hookproof.daemons.sender.address}\n`);
});
