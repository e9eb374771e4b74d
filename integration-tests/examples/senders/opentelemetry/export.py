"""Exports a span with the OTLP/HTTP exporter for each line "URL EVENT_ID" of standard input.

One process serves all events, because importing the SDK takes over 500 ms of CPU time.
"""

import sys
from threading import Thread

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor


def export_span(url: str, event_id: str) -> None:
    exporter = OTLPSpanExporter(endpoint=url, headers={"x-event-id": event_id}, timeout=5)
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.get_tracer("shop").start_span("pay-invoice").end()


for line in sys.stdin:
    Thread(target=export_span, args=line.split()).start()
