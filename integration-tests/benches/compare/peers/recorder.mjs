// A minimal receiver of the kind that test suites contain: it records each request by event id.

import { createServer } from "node:http";

/** @type {Map<unknown, object[]>} */
const attempts = new Map();

const server = createServer((request, response) => {
  /** @type {Buffer[]} */
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => {
    const id = request.headers["x-event-id"];
    const eventAttempts = attempts.get(id) ?? [];
    eventAttempts.push({ at: performance.now(), method: request.method, headers: request.headers, body: Buffer.concat(chunks) });
    attempts.set(id, eventAttempts);
    response.end();
  });
});
server.listen(0, "127.0.0.1", () => console.log(JSON.stringify(server.address())));
