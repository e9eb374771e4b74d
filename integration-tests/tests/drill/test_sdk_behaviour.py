"""Quick models of what the receivers in test_real_receivers.py and their SDKs do."""

import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from drill_runner import run_drill, run_hookproof

FILE = """
url = "http://127.0.0.1:0/hook"
[signing]
scheme = "stripe"
secrets = ["example"]
[[events]]
body = '{"id":"{{event_id}}","object":"{{object_id}}","updated_at":"{{now_iso}}"}'
expect = { "/emails" = 1 }
[probe]
url = "http://127.0.0.1:0/{{object_id}}"
settle = "10ms"
"""


@contextmanager
def start_receiver(apply_event):
    """Calls `apply_event(event, email_counts)` concurrently. An exception causes a 500."""
    email_counts = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_body(200, json.dumps({"emails": email_counts[self.path[1:]]}))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            try:
                apply_event(json.loads(body), email_counts)
            except (ValueError, TypeError):
                return self.send_body(500, "")
            self.send_body(200, "")

        def send_body(self, status, text):
            with suppress(OSError):
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(text.encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def deduplicate_by(*fields):
    keys = set()

    def apply_event(event, email_counts):
        key = tuple(event[field] for field in fields)
        if key not in keys:
            keys.add(key)
            email_counts[event["object"]] += 1

    return apply_event


def test_race_late_in_the_handler_is_found_after_a_cold_start(tmp_path):
    """As in dj-stripe, only a copy that arrives just before the first one commits is applied."""
    first_copies, committing_ids = {}, set()

    def apply_event(event, email_counts):
        if event["id"] in committing_ids:
            email_counts[event["object"]] += 1
        elif first_copies.setdefault(event["id"], event) is event:
            time.sleep(0.8 if len(first_copies) == 1 else 0.045)
            committing_ids.add(event["id"])
            time.sleep(0.015)
            committing_ids.remove(event["id"])
            email_counts[event["object"]] += 1

    text = FILE + 'timeout = "300ms"'
    with start_receiver(apply_event) as address:
        drill = run_drill(tmp_path, text, address, "--only", "concurrent-duplicate")
    assert drill.get_checks("failed") == ["concurrent-duplicate"], str(drill)
    assert "overlapping copies" in str(drill)


def test_later_rfc_3339_time_shows_that_a_second_effect_is_visible(tmp_path):
    with start_receiver(deduplicate_by("object", "updated_at")) as address:
        drill = run_drill(tmp_path, FILE, address, "--only", "duplicate,same-change")
    assert drill.get_checks("passed") == ["duplicate", "same-change"], str(drill)


def test_text_report_has_a_shared_finding_once(tmp_path):
    file = tmp_path / "drill.toml"
    with start_receiver(deduplicate_by("object")) as address:
        file.write_text(FILE.replace("127.0.0.1:0", address))
        report = run_hookproof("drill", file, "--only", "duplicate,same-change").stdout
    assert report.count("usual fix") == 1, report
    assert re.search(r"(?m)^warned +same-change .* \(see duplicate\)$", report), report


@pytest.mark.parametrize(
    ("scheme", "expected_status", "expected_text"),
    [("slack", "warned", "an SDK of slack"), ("discord", "failed", "with the body")],
)
def test_uncaught_parse_error_warns_only_where_the_sdk_has_it(
    tmp_path, scheme, expected_status, expected_text
):
    """Bolt catches no such error. Discord's middleware raises one only for invalid JSON."""
    text = FILE.replace('"stripe"', f'"{scheme}"')
    if scheme == "discord":
        text = text.replace("example", "whsk_ZXhhbXBsZS1wcml2YXRlLWtleS1mb3ItYS1kcmlsbCE=")
    with start_receiver(deduplicate_by("id")) as address:
        drill = run_drill(tmp_path, text, address, "--only", "malformed-json")
    assert drill.get_checks(expected_status) == ["malformed-json"], str(drill)
    assert expected_text in str(drill)


def test_template_has_a_command_that_prints_the_public_key():
    text = run_hookproof("init", "drill", "-", "--scheme", "discord").stdout
    key = re.search(r"whsk_[\w=]+", text)[0]
    arguments = re.search(r"hookproof (public-key .*)", text)[1].replace("THIS-KEY", key).split()
    assert re.fullmatch(r"[0-9a-f]{64}\n", run_hookproof(*arguments).stdout)


def test_receiver_output_is_shown_without_colour_codes(tmp_path):
    file = tmp_path / "drill.toml"
    start = r"printf '\033[1;35mPOST\033[0m exa\033[0mmple \033[2J'; exit 3"
    file.write_text(FILE.replace(":0", ":{{port}}") + f"[receiver]\nstart = '''{start}'''")
    assert r"POST *** \u{1b}[2J" in run_hookproof("drill", file).stderr
