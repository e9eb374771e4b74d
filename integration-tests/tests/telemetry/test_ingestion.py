"""The verifier as a collector, and the environment that `hookproof up` gives to a stock SDK."""

import gzip
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness import HOOKPROOF, TIMEOUT_SECONDS

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


def post_request(address, path, body, headers=()):
    headers = {"content-type": "application/json"} | dict(headers)
    request = urllib.request.Request(f"http://{address}{path}", body, headers)
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


def fetch_spans(address, trace_id, span_name):
    request = json.dumps({"id": trace_id, "await_spans": [span_name], "timeout": "120s"})
    status, body = post_request(address, "/hookproof.v1.TraceService/GetTrace", request.encode())
    assert status == 200, body
    return json.loads(body)["spans"]


@pytest.mark.parametrize(
    ("language", "exporter", "collector_protocol"),
    [
        ("py", "grpc", None),
        ("py", "http", "grpc"),
        ("js", "grpc", "http/protobuf"),
        ("js", "proto", None),
        ("js", "http", None),
    ],
)
def test_stock_sdk_under_up_reaches_verifier_and_collector(
    collector, language, exporter, collector_protocol
):
    env = os.environ | {"OTEL_SERVICE_NAME": "shop"}
    if collector_protocol:
        env |= collector.get_environment(collector_protocol)
        env |= {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
    interpreter = sys.executable if language == "py" else "node"
    app = Path(__file__).with_name(f"traced_app.{language}")
    command = [HOOKPROOF, "up", "--", interpreter, app, exporter]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        trace_id, address = process.stdout.readline().split()
        [span] = fetch_spans(address, trace_id, "shop:checkout")
        waterfall = subprocess.check_output(
            [HOOKPROOF, "trace", trace_id, "--verifier", address], text=True
        )
    assert process.returncode == 0
    assert {"count": "2", "tags": '["a"]'}.items() <= span["attributes"].items()
    assert "Error: out of stock" in waterfall
    assert len(collector.list_spans("checkout", "shop")) == (1 if collector_protocol else 0)


def test_up_shortens_batch_delay_and_serves_metrics():
    script = """
        curl --silent --fail "$HOOKPROOF_SENDER_METRICS/metrics" | grep -c ^hookproof_sender_queue_d
        curl --silent --fail "$HOOKPROOF_VERIFIER_METRICS/metrics" | grep -c ^hookproof_verifier_inb
        echo "$OTEL_BSP_SCHEDULE_DELAY"
    """
    for env, expected_delay in [({}, "50"), ({"OTEL_BSP_SCHEDULE_DELAY": "7"}, "7")]:
        command = [HOOKPROOF, "up", "--", "sh", "-c", script]
        output = subprocess.check_output(command, env=os.environ | env, text=True)
        assert output.split() == ["1", "1", expected_delay]


def test_http_export_takes_both_formats_with_gzip_and_needs_token(launcher, tmp_path):
    address = launcher.start_verifier({}).ready["grpc"]
    span = {"traceId": TRACE_ID, "spanId": "b7ad6b7169203331", "name": "json"}
    export = {"resourceSpans": [{"scopeSpans": [{"spans": [span, {"name": "no-ids"}]}]}]}
    body = gzip.compress(json.dumps(export).encode())
    status, response = post_request(address, "/v1/traces", body, {"content-encoding": "gzip"})
    assert (status, json.loads(response)["partialSuccess"]["rejectedSpans"]) == (200, "1")

    span = {"trace_id": bytes.fromhex(TRACE_ID), "span_id": b"12345678", "name": "binary"}
    export = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": [span]}]}])
    headers = {"content-type": "application/x-protobuf", "content-encoding": "gzip"}
    body = gzip.compress(export.SerializeToString())
    assert post_request(address, "/v1/traces", body, headers) == (200, b"")
    assert {span["name"] for span in fetch_spans(address, TRACE_ID, "binary")} == {"json", "binary"}

    for path in ["/v1/metrics", "/v1/logs"]:
        assert post_request(address, path, b"{}") == (200, b"{}")
    assert post_request(address, "/v1/traces", b"[")[0] == 400
    assert post_request(address, "/v1/traces", gzip.compress(b"\xff"), headers)[0] == 400
    assert post_request(address, "/v1/traces", gzip.compress(bytes(17 << 20)), headers)[0] == 413
    # urllib reads no response until it has written this whole body, which is over --max-request.
    assert post_request(address, "/v1/traces", bytes(65 << 20))[0] == 413
    (tmp_path / "token").write_text("secret")
    address = launcher.start_verifier({}, "--token-file", tmp_path / "token").ready["grpc"]
    assert post_request(address, "/v1/traces", b"{}")[0] == 401
    assert post_request(address, "/v1/traces", b"{}", {"authorization": "Bearer secret"})[0] == 200


def test_connect_call_has_span_with_rpc_conventions(launcher):
    address = launcher.start_both({}).address
    method = "hookproof.v1.VerifierService/ListAttempts"
    headers = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}
    assert post_request(address, f"/{method}", b'{"inbox": "missing"}', headers)[0] == 404
    [span] = fetch_spans(address, TRACE_ID, method)
    expected = {
        "rpc.system.name": "connectrpc",
        "rpc.method": method,
        "rpc.status_code": "NOT_FOUND",
    }
    assert expected.items() <= span["attributes"].items() and "failed" not in span
