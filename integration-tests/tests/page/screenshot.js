// Regenerates the screenshots in docs/images: `node integration-tests/tests/page/screenshot.js [DIRECTORY]`.
import path from "node:path";

import { launchBrowser, root, startDaemonPair, toDuration } from "./fixture.js";

const [browser, daemons] = await Promise.all([launchBrowser(), startDaemonPair()]);
try {
  const signing = { secrets: ["whsec_ZXhhbXBsZS1zZWNyZXQtMDEyMzQ1Njc4OQ=="] };
  const policy = { max_attempts: 6, base_delay: toDuration(200), multiplier: 2, max_delay: toDuration(2000), jitter_ratio: 0.2 };
  const scripts = {
    shipping: [{ status: 410 }],
    accounts: [{}],
    billing: [{ status: 503, delay: toDuration(60) }, { fault: "FAULT_RESET" }, { status: 429, retry_after: toDuration(1000) }, { delay: toDuration(90) }],
  };
  for (const [name, script] of Object.entries(scripts)) {
    const { url } = await daemons.verifier("CreateInbox", { name, script, signing });
    for (let number = 1; number <= name.length - 4; number++) {
      const event_id = `evt_${name}_${1040 + number}`;
      const payload = Buffer.from(JSON.stringify({ id: event_id, type: "invoice.paid", amount: 4200 }));
      await daemons.sender("Enqueue", { url, event_id, payload, policy, signing });
    }
  }
  const id = "evt_billing_1042";
  await daemons.verifier("Verify", { inbox: "billing", event_id: id });
  await daemons.traces("GetTrace", { id, await_spans: ["outcome", ...Array(4).fill("hookproof-verifier:POST")] });
  const page = await browser.newPage({ viewport: { width: 1440, height: 800 }, deviceScaleFactor: 1.25 });
  await daemons.verifier("Verify", { inbox: "shipping", expect_state: "STATE_DELIVERED" });
  for (const [fileName, target] of [["page.png", `event?inbox=billing&id=${id}`], ["page-list.png", ""]]) {
    await page.goto(daemons.page + target);
    await page.screenshot({ path: path.join(process.argv[2] ?? path.join(root, "docs/images"), fileName), fullPage: true });
  }
} finally {
  await Promise.all([browser.close(), daemons.stop()]);
}
