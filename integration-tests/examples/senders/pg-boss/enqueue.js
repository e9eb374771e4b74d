// The trigger: enqueues one webhook, and exits. With --check, it only tests that the queue exists.
import { PgBoss } from "pg-boss";

const { DATABASE_URL, HOOKPROOF_URL, HOOKPROOF_EVENT_ID, HOOKPROOF_PAYLOAD } = process.env;

const boss = new PgBoss({
  connectionString: DATABASE_URL,
  migrate: false,
  schedule: false,
  supervise: false,
});
await boss.start();
if (process.argv.includes("--check")) {
  process.exitCode = (await boss.getQueue("webhooks")) ? 0 : 1;
} else {
  await boss.send("webhooks", {
    url: HOOKPROOF_URL,
    id: HOOKPROOF_EVENT_ID,
    body: HOOKPROOF_PAYLOAD,
  });
}
await boss.stop();
