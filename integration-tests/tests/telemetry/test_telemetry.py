import json
import socket
import subprocess
import urllib.request
from contextlib import closing
from datetime import timedelta

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from prometheus_client.parser import text_string_to_metric_families

from collector import Collector
from harness import HOOKPROOF, wait_until

SENDER, VERIFIER = "hookproof-sender", "hookproof-verifier"
FAST_POLICY = {
    "max_attempts": 3,
    "schedule": [timedelta(milliseconds=20)],
    "max_retry_after": timedelta(milliseconds=30),
}


def deliver_event(sender, verifier, script, event_id="evt", **fields):
    inbox = verifier("CreateInbox", script=script)
    fields = {"url": inbox.url, "event_id": event_id, "policy": FAST_POLICY} | fields
    return sender("AwaitDelivery", delivery_id=sender("Enqueue", **fields).delivery_id).delivery


def assert_one_trace_without_orphans(spans):
    assert len({span.raw.trace_id for span in spans}) == 1
    ids = {span.raw.span_id for span in spans}
    assert [span.name for span in spans if span.raw.parent_span_id not in ids] == ["checkout"]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_delivery_is_one_trace_from_caller_to_outcome(launcher, collector, create_tracer, protocol):
    env = collector.get_environment(protocol) | {"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    sender, verifier = launcher.start_sender(env), launcher.start_verifier(env)
    inbox = verifier.call(
        "CreateInbox",
        script=[{"status": 429, "retry_after": timedelta(seconds=1)}, {"status": 400}],
    )
    with create_tracer(
        collector.get_environment()["OTEL_EXPORTER_OTLP_ENDPOINT"]
    ).start_as_current_span("checkout"):
        delivery_id = sender.call(
            "Enqueue",
            url=inbox.url + "/MARKER?key=MARKER",
            event_id="evt",
            payload=b"MARKER",
            headers={"authorization": "MARKER"},
            signing={"scheme": "stripe", "secrets": ["MARKER"]},
            policy=FAST_POLICY,
        ).delivery_id
    [outcome] = collector.wait_for_spans("outcome")
    received = collector.wait_for_spans("POST", VERIFIER, 2)
    collector.wait_for_spans("hookproof.v1.SenderService/Enqueue")

    assert_one_trace_without_orphans(collector.list_spans())
    sent, [accept], [wait] = (
        collector.list_spans(name, SENDER) for name in ["POST", "accept", "wait"]
    )
    for number, (status, client, server) in enumerate(
        zip([429, 400], sent, received, strict=True), 1
    ):
        assert (client.raw.kind, server.raw.kind) == (Span.SPAN_KIND_CLIENT, Span.SPAN_KIND_SERVER)
        assert server.raw.parent_span_id == client.raw.span_id
        common_attributes = {
            "http.request.method": "POST",
            "http.response.status_code": status,
            "hookproof.event.id": "evt",
            "hookproof.attempt.number": number,
        }
        assert common_attributes.items() <= client.attributes.items() & server.attributes.items()
    assert {"hookproof.retry.planned_delay", "hookproof.retry.retry_after"} <= sent[
        0
    ].attributes.keys()
    assert "hookproof.attempt.lateness" in wait.attributes
    assert accept.attributes["hookproof.delivery.id"] == delivery_id
    assert outcome.attributes["hookproof.outcome.reason"] == "not_retryable"
    assert (
        b"MARKER" not in collector.received_bytes
        and inbox.name.encode() not in collector.received_bytes
    )


def test_delivery_stays_one_trace_across_sigkill_of_sender(launcher, collector, create_tracer):
    sender, verifier = (
        launcher.start_sender(collector.get_environment()),
        launcher.start_verifier(collector.get_environment()),
    )
    inbox = verifier.call("CreateInbox", script=[{"status": 500}, {"barrier": "never"}, {}])
    with create_tracer(
        collector.get_environment()["OTEL_EXPORTER_OTLP_ENDPOINT"]
    ).start_as_current_span("checkout"):
        sender.call("Enqueue", url=inbox.url, event_id="evt", policy=FAST_POLICY)
    next(event for event in verifier.call("Watch", inbox=inbox.name) if event.attempt.number == 2)
    sender.kill()
    launcher.start_sender(collector.get_environment())

    collector.wait_for_spans("outcome")
    collector.wait_for_spans("POST", VERIFIER, 3)
    assert_one_trace_without_orphans(collector.list_spans())
    errors = [span.attributes.get("error.type") for span in collector.list_spans("POST", SENDER)]
    assert errors == ["500", "interrupted", None]


def test_replay_starts_trace_that_links_to_original(launcher, collector):
    sender, verifier = (
        launcher.start_sender(collector.get_environment()),
        launcher.start_verifier({}),
    )
    deliver_event(sender.call, verifier.call, [{"status": 400}, {}])
    sender.call("Replay", filter={"event_id": "evt"}, operator="ops", reason="fixed")
    first, second = collector.wait_for_spans("outcome", count=2)
    [accept], [replay] = collector.list_spans("accept"), collector.list_spans("replay")
    assert first.raw.trace_id == accept.raw.trace_id != replay.raw.trace_id == second.raw.trace_id
    assert [(link.trace_id, link.span_id) for link in replay.raw.links] == [
        (accept.raw.trace_id, accept.raw.span_id)
    ]


def test_sampling_follows_standard_variables_and_caller(launcher, collector):
    env = collector.get_environment() | {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0",
    }
    sender, verifier = launcher.start_sender(env), launcher.start_verifier(env)
    deliver_event(sender.call, verifier.call, [], "no-caller")
    for event_id, flags in [("unsampled", 0), ("sampled", 1)]:
        caller = trace.SpanContext(
            7 + flags, 7, is_remote=True, trace_flags=trace.TraceFlags(flags)
        )
        with trace.use_span(trace.NonRecordingSpan(caller)):
            deliver_event(sender.call, verifier.call, [], event_id)
    sender.stop()
    verifier.stop()
    assert {span.service for span in collector.list_spans("POST")} == {SENDER, VERIFIER}
    assert {int.from_bytes(span.raw.trace_id, "big") for span in collector.list_spans()} == {8}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_spans_and_metrics_are_flushed_at_shutdown(launcher, collector, protocol):
    env = collector.get_environment(protocol) | {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
    sender, verifier = launcher.start_sender(env), launcher.start_verifier(env)
    deliver_event(sender.call, verifier.call, [])
    sender.stop()
    verifier.stop()
    assert collector.list_spans("outcome") and collector.list_spans("POST", VERIFIER)
    assert {"hookproof.sender.attempts", "hookproof.verifier.requests"} <= collector.metric_names


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.parametrize("is_listening", [False, True], ids=["absent", "unresponsive"])
def test_unresponsive_collector_blocks_neither_delivery_nor_shutdown(
    launcher, protocol, is_listening
):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if is_listening:
            port.listen()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            # Anything that blocked on an export would exceed the test's timeout.
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000",
        }
        sender, verifier = launcher.start_sender(env), launcher.start_verifier(env)
        for number in range(10):
            delivery = deliver_event(
                sender.call, verifier.call, [{"status": 500}, {}], f"evt-{number}"
            )
            assert delivery.outcome.attempts == 2
        sender.child.terminate()
        verifier.stop()
        sender.stop()
    for daemon in (sender, verifier):
        log = daemon.log.read_text()
        assert "may be lost" in log and "panicked" not in log, log


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_protocol_is_detected_on_any_port(launcher, collector, protocol):
    env = collector.get_environment(protocol) | {"OTEL_METRIC_EXPORT_INTERVAL": "200"}
    del env["OTEL_EXPORTER_OTLP_PROTOCOL"]
    deliver_event(launcher.start_sender(env).call, launcher.start_verifier({}).call, [])
    collector.wait_for_spans("outcome")
    wait_until(lambda: "hookproof.sender.attempts" in collector.metric_names)


def test_up_logs_each_lost_signal_once_and_still_stores_spans(launcher):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed_port.getsockname()[1]}/MARKER"
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_METRIC_EXPORT_INTERVAL": "200"}
        daemons = launcher.start_both(env)
        deliver_event(daemons.sender, daemons.verifier, [])
        daemons.traces("GetTrace", id="evt", await_spans=["outcome"])
        read_log = daemons.process.log.read_text
        wait_until(lambda: "so spans may" in read_log() and "so metrics may" in read_log())
        daemons.process.stop()
    assert read_log().count("so spans may") == 1 and "MARKER" not in read_log()


def test_spans_are_exported_as_json(launcher, collector):
    env = collector.get_environment("http/json") | {"OTEL_METRICS_EXPORTER": "none"}
    sender = launcher.start_sender(env)
    delivery = deliver_event(sender.call, launcher.start_verifier({}).call, [])
    sender.stop()
    span = collector.json_exports[0]["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    assert (span["name"], span["traceId"]) == ("accept", delivery.trace_id)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_export_uses_certificates_and_headers_but_no_proxy(launcher, tmp_path, protocol):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"""
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True)
    with closing(Collector((certificate, key))) as collector, socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        env = collector.get_environment(protocol) | {
            "OTEL_EXPORTER_OTLP_CERTIFICATE": str(certificate),
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": str(certificate),
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": str(key),
            "OTEL_EXPORTER_OTLP_HEADERS": "api-key=a%20B",
            "https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "no_proxy": "",
            "NO_PROXY": "",
            "SSL_CERT_FILE": "/dev/null",
            "SSL_CERT_DIR": str(tmp_path / "missing"),
        }
        sender = launcher.start_sender(env)
        deliver_event(sender.call, launcher.start_verifier({}).call, [])
        collector.wait_for_spans("outcome")
        sender.stop()
        assert "hookproof.sender.attempts" in collector.metric_names
        assert collector.api_keys == {"a B"}


@pytest.mark.parametrize(
    ("variables", "expected_name"),
    [
        ({"OTEL_SERVICE_NAME": "a", "OTEL_RESOURCE_ATTRIBUTES": "service.name=b"}, "a"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=b"}, "b"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "k8s.service.name=c"}, SENDER),
    ],
)
def test_variables_name_a_standalone_daemon(launcher, collector, variables, expected_name):
    env = collector.get_environment() | variables | {"SSL_CERT_FILE": "/dev/null"}
    deliver_event(launcher.start_sender(env).call, launcher.start_verifier({}).call, [])
    collector.wait_for_spans("outcome", expected_name)
    assert b"service.instance.id" in collector.received_bytes


def test_both_daemons_serve_prometheus_metrics(launcher):
    sender, verifier = (
        daemon({}, "--metrics-listen", "127.0.0.1:0")
        for daemon in (launcher.start_sender, launcher.start_verifier)
    )
    deliver_event(sender.call, verifier.call, [{"status": 500}, {}], "good")
    signed = verifier.call("CreateInbox", signing={"scheme": "github", "secrets": ["right"]})
    deliver_event(
        sender.call,
        verifier.call,
        [],
        "forged",
        url=signed.url,
        signing={"scheme": "github", "secrets": ["wrong"]},
    )

    samples = []
    for daemon in (sender, verifier):
        text = urllib.request.urlopen(f"http://{daemon.ready['metrics']}/metrics").read().decode()
        samples += [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def sum_samples(name, **labels):
        values = [
            sample.value
            for sample in samples
            if sample.name == f"hookproof_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no {name} among {sorted({sample.name for sample in samples})}"
        return sum(values)

    assert sum_samples("sender_attempts_total") == 3
    assert sum_samples("sender_outcomes_total", state="dead_lettered", reason="not_retryable") == 1
    assert (sum_samples("sender_queue_depth"), sum_samples("sender_dead_letter_depth")) == (0, 1)
    assert sum_samples("sender_queue_oldest_due_age_seconds") == 0
    assert sum_samples("sender_retry_lateness_seconds_count") == 1
    assert sum_samples("sender_commit_duration_seconds_count") > 0
    assert sum_samples("verifier_requests_total", result="scripted") == 2
    assert sum_samples("verifier_signature_failures_total", reason="mismatch") == 1


def test_json_logs_include_trace_id(launcher, collector):
    flags = ["--log", "debug", "--log-format", "json"]
    sender, verifier = (
        launcher.start_sender(collector.get_environment(), *flags),
        launcher.start_verifier(collector.get_environment(), *flags),
    )
    delivery = deliver_event(sender.call, verifier.call, [{"status": 400}])
    for daemon in (sender, verifier):
        daemon.stop()
        lines = [json.loads(line) for line in daemon.log.read_text().splitlines()]
        assert delivery.trace_id in [line.get("span", line).get("trace_id") for line in lines]


def test_up_stores_spans_of_caller_and_daemons_without_collector(launcher, create_tracer):
    daemons = launcher.start_both({})
    with create_tracer(daemons.address).start_as_current_span("checkout") as caller:
        delivery = deliver_event(daemons.sender, daemons.verifier, [{"status": 503}, {}])
    expected_spans = ["checkout", "outcome", f"{VERIFIER}:POST", f"{VERIFIER}:POST"]
    for name in (delivery.id, "evt", delivery.trace_id):
        stored_trace = daemons.traces("GetTrace", id=name, await_spans=expected_spans)
        assert int(stored_trace.trace_id, 16) == caller.get_span_context().trace_id
    assert (stored_trace.spans[0].service, stored_trace.spans[0].name) == ("shop", "checkout")

    output = subprocess.check_output(
        [HOOKPROOF, "trace", "evt", "--verifier", daemons.address], text=True
    )
    assert "POST #1 503" in output and "outcome delivered" in output, output


def test_up_stores_spans_and_relays_them_under_daemon_names(launcher, collector):
    daemons = launcher.start_both(collector.get_environment() | {"OTEL_SERVICE_NAME": "shop"})
    deliver_event(daemons.sender, daemons.verifier, [])
    daemons.traces("GetTrace", id="evt", await_spans=[f"{SENDER}:outcome", f"{VERIFIER}:POST"])
    collector.wait_for_spans("outcome", SENDER)


def test_up_relays_buffered_spans_at_shutdown(launcher, collector):
    env = collector.get_environment() | {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
    daemons = launcher.start_both(env)
    deliver_event(daemons.sender, daemons.verifier, [])
    daemons.process.stop()
    assert collector.list_spans("outcome") and collector.list_spans("POST", VERIFIER)


def test_verifier_accepts_metrics_and_logs_from_sdk(launcher):
    channel = grpc.insecure_channel(
        launcher.start_verifier({}).ready["grpc"], compression=grpc.Compression.Gzip
    )
    batch = [{"schema_url": "x" * 1000}]
    metrics = metrics_service_pb2.ExportMetricsServiceRequest(resource_metrics=batch)
    logs = logs_service_pb2.ExportLogsServiceRequest(resource_logs=batch)
    assert (
        not metrics_service_pb2_grpc.MetricsServiceStub(channel)
        .Export(metrics)
        .HasField("partial_success")
    )
    assert (
        not logs_service_pb2_grpc.LogsServiceStub(channel).Export(logs).HasField("partial_success")
    )
