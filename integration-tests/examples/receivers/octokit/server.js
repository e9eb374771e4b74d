// A receiver for GitHub's issue events, on Octokit's middleware and Node's own HTTP server.
//
//   npm install @octokit/webhooks && hookproof drill drill.toml
import { createServer } from "node:http";
import { DatabaseSync } from "node:sqlite";
import { createNodeMiddleware, Webhooks } from "@octokit/webhooks";

const database = new DatabaseSync(process.env.DATABASE ?? "issues.db");
database.exec(`
  PRAGMA journal_mode = WAL;
  CREATE TABLE IF NOT EXISTS deliveries (id TEXT PRIMARY KEY);
  CREATE TABLE IF NOT EXISTS issues (id INTEGER PRIMARY KEY, status TEXT, updated_at TEXT, emails INTEGER);
`);
const sql = database.createTagStore();

const webhooks = new Webhooks({ secret: process.env.WEBHOOK_SECRET ?? "" });

// GitHub never redelivers, so an event that is early is stored and not rejected.
webhooks.on(["issues.opened", "issues.closed"], ({ id, payload: { action, issue } }) => {
  database.exec("BEGIN");
  try {
    if (sql.run`INSERT OR IGNORE INTO deliveries VALUES (${id})`.changes) {
      sql.run`INSERT OR IGNORE INTO issues VALUES (${issue.id}, '', '', 0)`;
      sql.run`UPDATE issues SET status = ${issue.state ?? ""}, updated_at = ${issue.updated_at}
              WHERE id = ${issue.id} AND updated_at <= ${issue.updated_at}`;
      if (action === "opened") sql.run`UPDATE issues SET emails = emails + 1 WHERE id = ${issue.id}`;
    }
    database.exec("COMMIT");
  } finally {
    if (database.isTransaction) database.exec("ROLLBACK");
  }
});

const handleWebhook = createNodeMiddleware(webhooks, { path: "/webhooks/github" });

createServer(async (request, response) => {
  try {
    if (await handleWebhook(request, response)) return;
  } catch {
    // The middleware throws for a signed body such as `1`, and an unhandled rejection ends Node.
    return response.writeHead(400).end();
  }
  // The drill's probe. Serve it in tests only.
  const issueId = request.url?.match(/^\/state\/(\d+)$/)?.[1] ?? null;
  const issue = sql.get`SELECT status, emails FROM issues WHERE id = ${issueId}`;
  response.writeHead(issue ? 200 : 404).end(JSON.stringify(issue));
}).listen(Number(process.env.PORT), "127.0.0.1");
