"""An application with a stock OpenTelemetry SDK. It ends one span, prints its trace id, and waits
for standard input to close. The argument names its exporter: grpc or http."""

import os
import sys
from importlib import import_module

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

exporters = import_module(f"opentelemetry.exporter.otlp.proto.{sys.argv[1]}.trace_exporter")
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
span = provider.get_tracer("app").start_span("checkout", attributes={"count": 2, "tags": ["a"]})
span.record_exception(ValueError("out of stock"))
span.end()
print(f"{span.get_span_context().trace_id:032x}", os.environ["HOOKPROOF_VERIFIER"], flush=True)
sys.stdin.read()
