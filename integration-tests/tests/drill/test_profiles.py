"""Provider profiles, `init drill --scheme`, and the placeholders and cases of drill files."""

import json
import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from drill_runner import run_drill, run_hookproof

EVENTS = """
[[events]]
body = '{"id":"{{event_id}}","type":"created","object":{{object_number}},"at":{{now}}}'
expect = { "/id" = "{{object_number}}", "/at" = "{{now}}", "/emails" = 1 }
[[events]]
body = '{"id":"{{event_id}}","type":"updated","object":{{object_number}},"at":{{now}}}'
expect = { "/id" = "{{object_number}}", "/at" = "{{now}}", "/emails" = 1 }
"""
DELETION = """
[[events]]
body = '{"id":"{{event_id}}","type":"deleted","object":{{object_number}},"at":{{now}}}'
expect = "absent"
"""
PROBE = """
[probe]
url = "http://127.0.0.1:0/state/{{object_number}}"
timeout = "1s"
settle = "10ms"
"""


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    received_at: float


class Store:
    """Applies events by their time. Signatures are not under test here."""

    def __init__(self, early_status=None, has_tombstones=True):
        self.early_status, self.has_tombstones = early_status, has_tombstones
        self.rows, self.deleted_ids = {}, set()

    def __call__(self, request):
        if request.method == "GET":
            row = self.rows.get(int(request.target.rpartition("/")[2]))
            return (200 if row else 404), {}, json.dumps(row)
        event = json.loads(request.body)
        object_id = event["object"]
        if event["type"] == "deleted":
            self.rows.pop(object_id, None)
            self.deleted_ids.add(object_id)
        elif self.early_status and event["type"] == "updated" and object_id not in self.rows:
            return self.early_status, {}, ""
        elif not (self.has_tombstones and object_id in self.deleted_ids):
            row = self.rows.setdefault(object_id, {"id": object_id, "at": 0, "emails": 1})
            row["at"] = max(row["at"], event["at"])
        return 200, {}, ""


@contextmanager
def start_receiver(respond=lambda _: (200, {}, "")):
    """Yields the address of a server that calls `respond`, and the list of its requests."""
    requests, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = Request(self.command, self.path, dict(self.headers), body, time.monotonic())
            with lock:
                requests.append(request)
                status, headers, text = respond(request)
            with suppress(OSError):
                self.send_response_only(status)
                for name, value in {**headers, "content-length": len(text)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        do_GET = do_POST = handle_request

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def build_file(scheme, *sections):
    signing = f"[signing]\nscheme = '{scheme}'\nsecrets = ['example']\n"
    return "url = 'http://127.0.0.1:0/hook'\n" + signing + "".join(sections)


def run_check(directory, respond, text, name):
    """Returns the result of the check `name`, and the requests that the receiver got."""
    with start_receiver(respond) as (address, requests):
        result = run_drill(directory, text, address, "--only", name)
    return result.checks[name], requests


@pytest.mark.parametrize(
    ("scheme", "early_status", "overrides", "expected"),
    [
        ("stripe", 409, "", "passed"),
        ("stripe", 400, "", "passed"),
        ("github", 409, "", "failed"),
        ("github", 409, "redeliver = 'any'", "passed"),
        ("stripe", 409, "no_retry_status = 409", "failed"),
        ("timestamped-hmac", 400, "", "failed"),
    ],
)
def test_refused_early_event_is_lost_unless_the_provider_redelivers(
    tmp_path, scheme, early_status, overrides, expected
):
    text = build_file(scheme, EVENTS, PROBE, "[provider]\n", overrides)
    check, _ = run_check(tmp_path, Store(early_status), text, "ordering")
    assert check["status"] == expected, check
    assert ("does not redeliver" in check["message"]) == (expected == "failed")


@pytest.mark.parametrize(("overrides", "expected"), [("", "failed"), ("success = '2xx'", "passed")])
def test_paddle_counts_only_200_as_success(tmp_path, overrides, expected):
    text = build_file("paddle", EVENTS, "[provider]\n", overrides)
    check, _ = run_check(tmp_path, lambda _: (204, {}, ""), text, "accepts-valid")
    assert check["status"] == expected, check


def test_slack_redelivery_is_numbered_and_honours_retry_after(tmp_path):
    responses = [(503, {"retry-after": "2"}, ""), (503, {}, ""), (200, {}, ""), (200, {}, "")]
    text = build_file("slack", EVENTS)
    check, requests = run_check(tmp_path, lambda _: responses.pop(0), text, "accepts-valid")
    assert check["status"] == "passed", check
    retry_numbers = [request.headers.get("X-Slack-Retry-Num") for request in requests]
    assert retry_numbers == [None, "1", "2", None]
    assert requests[1].received_at - requests[0].received_at >= 2


@pytest.mark.parametrize(
    ("scheme", "headers"), [("github", {}), ("slack", {"X-Slack-No-Retry": "1"})]
)
def test_failure_that_needs_a_manual_redelivery_warns(tmp_path, scheme, headers):
    responses = [(503, headers, ""), (200, {}, ""), (200, {}, "")]
    text = build_file(scheme, EVENTS)
    check, _ = run_check(tmp_path, lambda _: responses.pop(0), text, "accepts-valid")
    assert (check["status"], "manually" in check["message"]) == ("warned", True), check


def test_form_is_sent_as_a_form_and_the_file_overrides_headers(tmp_path):
    text = build_file(
        "github",
        "[[events]]\nbody = 'text={{ order_id }}+{{literal:now}}'\n",
        "[provider]\nheaders = { x-github-event = 'push', x-topic = 'a' }\n",
        "header_names = ['X-TOPIC']",
    )
    _, [request] = run_check(tmp_path, lambda _: (200, {}, ""), text, "accepts-valid")
    assert request.body == b"text={{ order_id }}+{{now}}"
    assert request.headers["content-type"] == "application/x-www-form-urlencoded"
    assert (request.headers["X-GitHub-Event"], request.headers["X-TOPIC"]) == ("push", "a")


def test_init_writes_a_file_that_runs_for_every_scheme(tmp_path):
    expected_headers = {
        "stripe": {"Stripe-Signature"},
        "github": {"X-Hub-Signature-256", "X-GitHub-Event", "X-GitHub-Delivery"},
        "shopify": {"X-Shopify-Hmac-Sha256", "X-Shopify-Topic", "X-Shopify-Event-Id"},
        "slack": {"X-Slack-Signature", "X-Slack-Request-Timestamp"},
        "paddle": {"Paddle-Signature"},
    }
    error = run_hookproof("init", "drill", "-", "--scheme", "unknown").stderr
    schemes = re.search(r"is not one of (.*)", error)[1].split(", ")
    assert set(schemes) > set(expected_headers)
    for scheme in schemes:
        text = run_hookproof("init", "drill", "-", "--scheme", scheme).stdout
        check, requests = run_check(tmp_path, lambda _: (200, {}, ""), text, "accepts-valid")
        assert (check["status"], len(requests)) == ("passed", 2), scheme
        for request in requests:
            assert expected_headers.get(scheme, set()) <= set(request.headers)
            assert (parse_qs if scheme == "twilio" else json.loads)(request.body)


@pytest.mark.parametrize(("has_tombstones", "expected"), [(True, "passed"), (False, "failed")])
def test_late_event_must_not_recreate_a_deleted_object(tmp_path, has_tombstones, expected):
    text = build_file("stripe", EVENTS, DELETION, PROBE)
    check, requests = run_check(tmp_path, Store(has_tombstones=has_tombstones), text, "ordering")
    assert check["status"] == expected, check
    times = [json.loads(request.body)["at"] for request in requests if request.body][:3]
    assert times == [times[0], times[0] + 1, times[0] + 2]
    assert abs(times[0] - time.time()) < 600


@pytest.mark.parametrize(
    ("assertion", "expected"),
    [
        ("response_contains = '{{event_id}}'", "passed"),
        ("response_contains = '{{object_id}}'", "failed"),
        ("response_json = { '/challenge' = '{{event_id}}' }", "passed"),
        ("response_json = { '/challenge' = 'other' }", "failed"),
    ],
)
def test_case_checks_the_response_to_a_handshake(tmp_path, assertion, expected):
    def echo_challenge(request):
        query = parse_qs(urlsplit(request.target).query) if request.method == "GET" else {}
        return 200, {}, json.dumps({name: values[0] for name, values in query.items()})

    case = "[[cases]]\nname = 'handshake'\n[cases.send]\nmethod = 'get'\n"
    text = build_file("stripe", EVENTS, case, "query = 'challenge={{event_id}}'\n", assertion)
    check, _ = run_check(tmp_path, echo_challenge, text, "handshake")
    assert check["status"] == expected, check


def test_url_flag_replaces_the_url_and_moves_the_probe(tmp_path):
    file = tmp_path / "drill.toml"
    with start_receiver() as (old_address, old_requests), start_receiver(Store()) as (address, _):
        file.write_text(build_file("stripe", EVENTS, PROBE).replace("127.0.0.1:0", old_address))
        flags = ["--only", "accepts-valid", "--url", f"http://{address}/other"]
        process = run_hookproof("drill", file, *flags)
    assert (process.returncode, old_requests) == (0, []), process


def test_variables_are_sent_but_never_reported(tmp_path):
    token, file, report = "marker-token-value", tmp_path / "drill.toml", tmp_path / "report.html"
    event = "[[events]]\nbody = '[\"{{env:TOKEN}}\"]'\nheaders = { x-key = '{{ env:TOKEN }}' }"
    text = build_file("github", event).replace("127.0.0.1:0", "{{env:ADDRESS}}")
    file.write_text(text.replace("'example'", "'{{env:TOKEN}}'"))
    with start_receiver(lambda request: (400, {}, request.body.decode())) as (address, requests):
        env = {**os.environ, "ADDRESS": address, "TOKEN": token}
        failure = run_hookproof("drill", file, "--html", report, env=env)
        unset = run_hookproof("drill", file, env={**env, "ADDRESS": ""})
    assert (failure.returncode, requests[0].headers["x-key"]) == (1, token)
    assert token not in failure.stdout + failure.stderr + report.read_text() + unset.stderr
    assert unset.returncode == 2
    assert 'line 1: url: the environment variable "ADDRESS" is not set' in unset.stderr


def test_variable_is_masked_where_the_excerpt_of_a_response_ends(tmp_path):
    token, file = "marker-token-value", tmp_path / "drill.toml"
    text = build_file("github", "[[events]]\nbody = '[\"{{env:TOKEN}}\"]'")
    with start_receiver(lambda _: (400, {}, "x" * 290 + token)) as (address, _):
        file.write_text(text.replace("127.0.0.1:0", address))
        process = run_hookproof("drill", file, env={**os.environ, "TOKEN": token})
    assert "x" * 290 + "{{env:" in process.stdout
    assert token[:6] not in process.stdout
