// The production client with the real OpenTelemetry SDK, which the kit's own tests do not install.

import assert from "node:assert/strict";
import { test } from "node:test";
import { trace } from "@opentelemetry/api";
import { NodeSDK } from "@opentelemetry/sdk-node";
import { Client, Hookproof } from "hookproof";

test("calls that share a request each join their own caller's trace", async (t) => {
  const spanProcessors = [{ onStart() {}, onEnd() {}, async forceFlush() {}, async shutdown() {} }];
  const sdk = new NodeSDK({ spanProcessors, metricReaders: [], logRecordProcessors: [], autoDetectResources: false });
  sdk.start();
  t.after(() => sdk.shutdown());
  const hookproof = await Hookproof.open(t);
  const { url } = await hookproof.inbox();
  await using client = new Client(hookproof.daemons.sender.address);
  const sendAndGetTraceId = async (options = {}) => {
    const { deliveryId } = await client.send(url, "{}", options);
    return (await client.senderClient.getDelivery({ deliveryId })).delivery?.traceId;
  };
  const explicitId = "0af7651916cd43dd8448eb211c80319c";
  const checkTraces = () =>
    trace.getTracer("test").startActiveSpan("caller", async (span) => {
      const traceparent = `00-${explicitId}-b7ad6b7169203331-01`;
      const traceIds = await Promise.all([sendAndGetTraceId(), sendAndGetTraceId({ traceparent })]);
      assert.deepEqual(traceIds, [span.spanContext().traceId, explicitId]);
    });
  await Promise.all([checkTraces(), checkTraces(), checkTraces()]);
});
