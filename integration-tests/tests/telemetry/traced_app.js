// An application with a stock OpenTelemetry SDK. It ends one span, prints its trace id, and waits
// for standard input to close. The argument names its exporter: grpc, proto or http (JSON).

import { text } from "node:stream/consumers";

import { trace } from "@opentelemetry/api";
import { NodeSDK } from "@opentelemetry/sdk-node";

const { OTLPTraceExporter } = await import(`@opentelemetry/exporter-trace-otlp-${process.argv[2]}`);
const sdk = new NodeSDK({ traceExporter: new OTLPTraceExporter() });
sdk.start();
const span = trace.getTracer("app").startSpan("checkout", { attributes: { count: 2, tags: ["a"] } });
span.recordException(new RangeError("out of stock"));
span.end();
console.log(span.spanContext().traceId, process.env.HOOKPROOF_VERIFIER);
await text(process.stdin);
await sdk.shutdown();
