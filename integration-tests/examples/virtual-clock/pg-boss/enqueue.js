// The trigger: enqueues one webhook, and exits. With --check, it only tests that the queue exists.
import { PgBoss } from "pg-boss";

const { HOOKPROOF_URL: url, HOOKPROOF_EVENT_ID: id, HOOKPROOF_PAYLOAD: body } = process.env;
const boss = new PgBoss({ user: "postgres", migrate: false, schedule: false, supervise: false });
await boss.start();
if (process.argv.includes("--check")) {
  process.exitCode = (await boss.getQueue("webhooks")) ? 0 : 1;
} else {
  await boss.send("webhooks", { url, id, body });
}
await boss.stop();
