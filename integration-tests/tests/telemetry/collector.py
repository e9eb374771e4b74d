"""An OTLP collector for gRPC and HTTP, which shares no code with Hookproof."""

import gzip
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from harness import TIMEOUT_SECONDS


def get_attributes(item):
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value"))
        for attribute in item.attributes
    }


@dataclass
class Span:
    service: str
    name: str
    attributes: dict
    raw: trace_pb2.Span


class Collector:
    def __init__(self, tls_files=None):
        """`tls_files` are a certificate and its key. Clients must present the same ones."""
        self._scheme = "https" if tls_files else "http"
        self.api_keys = set()
        self.json_exports = []
        # Spans are keyed by id, since a restarted sender may export a span again.
        self._spans = {}
        self.metric_names = set()
        self.received_bytes = b""
        self._changed = threading.Condition()
        self._grpc = grpc.server(ThreadPoolExecutor(4))
        for service, record_export in [
            ("trace.v1.TraceService", self._record_traces),
            ("metrics.v1.MetricsService", self._record_metrics),
        ]:

            def handle_export(body, context, record_export=record_export):
                self.api_keys.add(dict(context.invocation_metadata()).get("api-key"))
                return record_export(body)

            export = grpc.unary_unary_rpc_method_handler(handle_export)
            name = f"opentelemetry.proto.collector.{service}"
            self._grpc.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(name, {"Export": export})]
            )
        routes = {"/v1/traces": self._record_traces, "/v1/metrics": self._record_metrics}
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                is_gzipped = self.headers["content-encoding"] == "gzip"
                body = gzip.decompress(body) if is_gzipped else body
                collector.api_keys.add(self.headers["api-key"])
                if self.headers["content-type"] == "application/json":
                    collector.json_exports.append(json.loads(body))
                else:
                    routes[self.path](body)
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls_files:
            certificate, key = (path.read_bytes() for path in tls_files)
            credentials = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
            grpc_port = self._grpc.add_secure_port("127.0.0.1:0", credentials)
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls_files[0])
            context.load_cert_chain(*tls_files)
            context.verify_mode = ssl.CERT_REQUIRED
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        else:
            grpc_port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._ports = {
            "grpc": grpc_port,
            "http/protobuf": self._http.server_port,
            "http/json": self._http.server_port,
        }
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def get_environment(self, protocol="grpc"):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{self._scheme}://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def _record_traces(self, body):
        with self._changed:
            self.received_bytes += body
            for batch in trace_service_pb2.ExportTraceServiceRequest.FromString(
                body
            ).resource_spans:
                service = get_attributes(batch.resource)["service.name"]
                for span in (span for scope in batch.scope_spans for span in scope.spans):
                    self._spans[span.span_id] = Span(service, span.name, get_attributes(span), span)
            self._changed.notify_all()
        return b""

    def _record_metrics(self, body):
        request = metrics_service_pb2.ExportMetricsServiceRequest.FromString(body)
        with self._changed:
            self.received_bytes += body
            for batch in request.resource_metrics:
                self.metric_names |= {
                    metric.name for scope in batch.scope_metrics for metric in scope.metrics
                }
        return b""

    def list_spans(self, name=None, service=None):
        """Returns the matching spans, oldest first."""
        with self._changed:
            spans = sorted(self._spans.values(), key=lambda span: span.raw.start_time_unix_nano)
        return [
            span for span in spans if name in (None, span.name) and service in (None, span.service)
        ]

    def wait_for_spans(self, name, service=None, count=1):
        with self._changed:
            has_arrived = self._changed.wait_for(
                lambda: len(self.list_spans(name, service)) >= count, TIMEOUT_SECONDS
            )
        assert has_arrived, [(span.service, span.name) for span in self.list_spans()]
        return self.list_spans(name, service)
