"""Receivers that mishandle legitimate traffic, and the reports of what they respond."""

import hmac
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

import pytest

from drill_runner import RECEIVER_FIXTURES, replace_hook, run_drill, start_reference_receiver

SECRET = "marker-secret"
SIGNING = f"""
url = "http://127.0.0.1:1/marker-path"
[signing]
scheme = "github"
secrets = ["{SECRET}"]
"""
JSON_FILE = f"""{SIGNING}
[[events]]
body = '{{"id":"{{{{event_id}}}}","type":"created","object":"{{{{object_id}}}}","version":1}}'
expect = {{ "/status" = "created", "/emails" = 1 }}
[[events]]
body = '{{"id":"{{{{event_id}}}}","type":"updated","object":"{{{{object_id}}}}","version":2}}'
expect = {{ "/status" = "updated", "/emails" = 1 }}
[probe]
url = "http://127.0.0.1:1/{{{{object_id}}}}"
timeout = "500ms"
"""
FORM_FILE = f"""{SIGNING}
[[events]]
body = "id={{{{event_id}}}}&type=created&object={{{{object_id}}}}&version=1"
headers = {{ content-type = "application/x-www-form-urlencoded" }}
"""
TRAFFIC_CHECKS = (
    "raw-bytes,malformed-json,unsigned-id,large-body,special-characters,header-variants,"
    "unknown-event-type,same-second,same-change"
)


class Handler(BaseHTTPRequestHandler):
    """A correct receiver, except for `server.bug`."""

    def do_GET(self):
        state = self.server.objects.get(self.path[1:])
        self.send_body(200 if state else 404, json.dumps(state))

    def do_POST(self):
        remaining_bytes, chunks = int(self.headers["content-length"]), []
        while remaining_bytes and (chunk := self.rfile.read1(remaining_bytes)):
            chunks.append(chunk)
            remaining_bytes -= len(chunk)
        with self.server.lock:
            self.send_body(*(self.server.response or (self.handle_webhook(chunks), "")))

    def handle_webhook(self, chunks):
        bug, body = self.server.bug, b"".join(chunks)
        content_type = self.headers["content-type"]
        if bug == "body-limit" and len(body) > 102400:
            return 413
        if bug == "exact-content-type" and content_type != "application/json":
            return 415
        if bug == "decodes-each-chunk":
            body = "".join(chunk.decode(errors="replace") for chunk in chunks).encode()
        if bug == "reencodes-form":
            body = urlencode(parse_qsl(body.decode())).encode()
        signature = self.headers["x-hub-signature-256"]
        if bug == "case-sensitive" and "X-HUB-SIGNATURE-256" in list(self.headers):
            signature = None
        if signature != "sha256=" + hmac.digest(SECRET.encode(), body, "sha256").hex():
            return 401
        try:
            event = dict(parse_qsl(body.decode())) if "form" in content_type else json.loads(body)
        except ValueError:
            return 400
        if not isinstance(event, dict):
            is_unchecked = bug == "assumes-object" or (bug == "scalar-throws" and event != [])
            return 500 if is_unchecked else 400
        return self.apply_event(event)

    def apply_event(self, event):
        bug = self.server.bug
        if event["type"] not in ("created", "updated"):
            return 400 if bug == "rejects-unknown-type" else 200
        if bug == "drops-nul" and any("\0" in str(value) for value in event.values()):
            return 200
        key = {
            "keys-by-event-id": event["id"],
            "keys-by-delivery-header": self.headers["x-github-delivery"],
        }.get(bug, (event["object"], event["version"]))
        if key not in self.server.keys:
            self.server.keys.add(key)
            state = self.server.objects.setdefault(event["object"], {"emails": 0, "version": 0})
            state["emails"] += event["type"] == "created"
            version = int(event["version"])
            if version > state["version"]:
                state.update(status=event["type"], version=version)
        return 200

    def send_body(self, status, text):
        with suppress(ConnectionError):
            self.send_response(status)
            if status == 308:
                self.send_header("location", "/login?token=marker-token")
            self.send_header("content-length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def start_receiver(bug=None, response=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.bug, server.response, server.lock = bug, response, threading.Lock()
        server.objects, server.keys = {}, set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_correct_receiver_passes_every_traffic_check(tmp_path):
    with start_receiver() as address:
        drill = run_drill(tmp_path, JSON_FILE, address, "--only", TRAFFIC_CHECKS)
    assert drill.get_checks("passed") == TRAFFIC_CHECKS.split(","), str(drill)


@pytest.mark.parametrize(
    ("bug", "check", "status", "expected"),
    [
        ("body-limit", "large-body", "failed", "padded to 500 kB was answered 413"),
        ("decodes-each-chunk", "raw-bytes", "failed", "a character can span two reads"),
        ("drops-nul", "special-characters", "failed", "an escaped NUL"),
        ("case-sensitive", "header-variants", "failed", "names in upper case"),
        ("exact-content-type", "header-variants", "failed", "charset=utf-8"),
        ("assumes-object", "malformed-json", "failed", "with the body []"),
        ("scalar-throws", "malformed-json", "warned", "an SDK of github"),
        ("rejects-unknown-type", "unknown-event-type", "warned", "was answered 400"),
        ("keys-by-event-id", "same-change", "warned", "observed: /emails = 2"),
        ("keys-by-delivery-header", "unsigned-id", "warned", "github recommends"),
    ],
)
def test_bug_is_reported_by_its_check(tmp_path, bug, check, status, expected):
    with start_receiver(bug) as address:
        drill = run_drill(tmp_path, JSON_FILE, address, "--only", check)
    assert drill.get_checks(status) == [check] and expected in str(drill), str(drill)


@pytest.mark.parametrize(("bug", "failed_checks"), [(None, []), ("reencodes-form", ["raw-bytes"])])
def test_form_must_be_verified_as_it_arrived(tmp_path, bug, failed_checks):
    with start_receiver(bug) as address:
        drill = run_drill(tmp_path, FORM_FILE, address, "--only=raw-bytes,special-characters")
    assert drill.get_checks("failed") == failed_checks, str(drill)


def test_case_replaces_traffic_check_of_same_name(tmp_path):
    case = "[[cases]]\nname = 'large-body'\nsend = [{ body = '[]', status = 400 }]"
    with start_receiver("body-limit") as address:
        run_drill(tmp_path, JSON_FILE + case, address, "--only=large-body").assert_passed([])


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (308, "", "last response: 308 to /login\nusual fix: providers follow no redirect"),
        (404, "Cannot POST /marker-path", "404 Cannot POST ***\nusual fix: compare the path"),
        (405, "", "accept POST"),
        (415, "", "set the content-type"),
        (
            401,
            f"\x1b[2Jbad\nkey {SECRET}",
            "401 \\u{1b}[2Jbad key ***\nusual fix: check the scheme",
        ),
        (403, "CSRF token missing", "exempt the route from CSRF"),
        (400, "no account field", "400 no account field\nusual fix: correct what the response"),
        (200, "ignored", "200 ignored\nusual fix: respond with 2xx only after"),
        (418, "", None),
    ],
)
def test_baseline_failure_shows_response_and_fitting_advice(tmp_path, status, body, expected):
    html_file = tmp_path / "report.html"
    with start_receiver(response=(status, body)) as address:
        drill = run_drill(tmp_path, JSON_FILE, address, "--html", html_file)
    message = drill.checks["accepts-valid"]["message"]
    assert expected in message if expected else "usual fix" not in message, message
    assert "marker-" not in message and SECRET not in html_file.read_text()


@pytest.mark.parametrize(
    ("bug", "cause", "consequence"),
    [
        ("signature-unchecked", "tampered-body", "missing-signature"),
        ("no-deduplication", "duplicate", "lost-response"),
    ],
)
def test_one_defect_fails_one_check(tmp_path, bug, cause, consequence):
    text = replace_hook((RECEIVER_FIXTURES / "billing.toml").read_text(), "restart")
    text = text.replace("[probe]", '[probe]\ntimeout = "500ms"')
    with start_reference_receiver(tmp_path, "bugs.py", bug) as address:
        drill = run_drill(tmp_path, text, address)
        alone = run_drill(tmp_path, text, address, "--only", consequence)
    assert drill.get_checks("failed") == [cause], str(drill)
    assert drill.checks[consequence]["message"].startswith(f"follows from {cause}: ")
    assert alone.get_checks("failed") == [consequence]
