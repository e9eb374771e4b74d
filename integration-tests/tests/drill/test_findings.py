"""A finding names the check that observed the defect, and shows no secret."""

import base64
import json
import os
import sys

import pytest

from drill_runner import RECEIVER_FIXTURES, run_drill, run_hookproof, start_reference_receiver
from test_managed_receiver import BILLING, build_command, parse_result
from test_profiles import PROBE, build_file, run_check, start_receiver

TIMED_EVENTS = """
[[events]]
body = '{"id":"{{event_id}}","type":"created","object":{{object_number}},"at":{{now}}}'
expect = { "/status" = "created", "/at" = "{{now}}" }
[[events]]
body = '{"id":"{{event_id}}","type":"updated","object":{{object_number}},"at":{{now}}}'
expect = { "/status" = "updated", "/at" = "{{now}}" }
"""
CONCURRENT_CHECKS = "--only=malformed-signature,malformed-json,duplicate,special-characters"


def build_timed_store(drops_ties):
    rows = {}

    def respond(request):
        if request.method == "GET":
            return 200, {}, json.dumps(rows.get(int(request.target.rpartition("/")[2])))
        event = json.loads(request.body)
        stored_time = rows.get(event["object"], {"at": 0})["at"]
        if event["at"] > stored_time or (event["at"] == stored_time and not drops_ties):
            rows[event["object"]] = {"status": event["type"], "at": event["at"]}
        return 200, {}, ""

    return respond


@pytest.mark.parametrize(
    ("scheme", "drops_ties", "expected"),
    [("stripe", False, "passed"), ("stripe", True, "failed"), ("paddle", True, "warned")],
)
def test_event_with_the_time_of_the_previous_one_must_apply(tmp_path, scheme, drops_ties, expected):
    text = build_file(scheme, TIMED_EVENTS, PROBE)
    check, requests = run_check(tmp_path, build_timed_store(drops_ties), text, "same-second")
    assert check["status"] == expected, check
    first, second = [json.loads(request.body) for request in requests if request.body][-2:]
    assert (first["type"], first["at"]) == ("created", second["at"])


def test_tie_that_the_probe_cannot_show_is_no_evidence(tmp_path):
    events = TIMED_EVENTS.replace('"/status" = "updated", ', "")
    with start_receiver(build_timed_store(drops_ties=True)) as (address, _):
        text = build_file("stripe", events, PROBE)
        drill = run_drill(tmp_path, text, address, "--only=accepts-valid,same-second")
    drill.assert_passed(["same-second"])


def test_receiver_that_ignores_the_timestamp_fails_one_check(tmp_path):
    names = ["stale-timestamp", "future-timestamp", "bad-timestamp"]
    with start_receiver() as (address, _):
        text = build_file("timestamped-hmac", TIMED_EVENTS)
        drill = run_drill(tmp_path, text, address, "--only", ",".join(names))
    assert (drill.get_checks("failed"), drill.get_checks("skipped")) == (names[:1], names[1:])


def run_managed_variant(directory, methods, *flags):
    (directory / "variant.py").write_text(
        "import os\nfrom billing import BillingReceiver\n"
        f"class Variant(BillingReceiver):{methods}\nVariant.main()\n"
    )
    start = f"PYTHONPATH='{RECEIVER_FIXTURES}' '{sys.executable}' variant.py"
    return run_managed_file(directory, f"{start} --port $PORT --database db", flags, BILLING)


def run_managed_file(directory, start, flags, text, env=None):
    text = text.replace(":3000", ":{{port}}")
    (directory / "drill.toml").write_text(f"{text}[receiver]\nstart = {json.dumps(start)}\n")
    return run_hookproof("drill", directory / "drill.toml", "--format=json", *flags, env=env)


def test_exit_fails_the_check_that_causes_it_alone_and_the_others_finish(tmp_path):
    methods = """
    def parse_event(self, body):
        if b"u0000" in body:
            print("cannot store NUL", flush=True)
            os._exit(3)
        return super().parse_event(body)"""
    process = run_managed_variant(tmp_path, methods, CONCURRENT_CHECKS)
    drill = parse_result(process)
    assert drill.get_checks("failed") == ["special-characters"], str(drill)
    assert drill.get_checks("passed") == ["malformed-signature", "malformed-json", "duplicate"]
    assert "only this check ran: event 1 (subscription.created) with an escaped NUL" in str(drill)
    assert "cannot store NUL" in process.stdout


def test_exit_that_does_not_recur_is_attributed_to_no_check(tmp_path):
    methods = """
    def parse_event(self, body):
        if b"u0000" in body and not os.path.exists("exited"):
            os.mkdir("exited")
            os._exit(3)
        return super().parse_event(body)"""
    process = run_managed_variant(tmp_path, methods, CONCURRENT_CHECKS)
    assert (process.returncode, parse_result(process).get_checks("failed")) == (2, [])
    assert "no check caused that when it ran alone" in process.stderr


def test_outage_of_an_unmanaged_receiver_fails_one_check_and_claims_no_cause(tmp_path):
    with start_reference_receiver(tmp_path, "bugs.py", "short-signature-kills") as address:
        drill = run_drill(tmp_path, BILLING, address, "--only=malformed-signature,lost-response")
    assert len(drill.get_checks("failed")) == 1, str(drill)
    assert "follows from" not in str(drill)


def test_variable_and_header_are_masked_in_the_receivers_output(tmp_path):
    start = "echo $TOKEN marker-header; exit 3"
    headers = "headers = { x-note = '{{env:TOKEN}}', x-api-key = 'marker-header' }\n"
    text = BILLING.replace("[probe]\n", f"[probe]\n{headers}")
    process = run_managed_file(tmp_path, start, [], text, {**os.environ, "TOKEN": "marker-value"})
    assert "{{env:TOKEN}} ***" in process.stderr and "marker-" not in process.stdout


def test_encoded_secret_is_masked_in_a_response(tmp_path):
    secret = b"marker-secret/+"
    forms = [secret.hex(), base64.urlsafe_b64encode(secret).decode(), "marker-secret%2F%2B"]
    text = build_file("stripe", TIMED_EVENTS).replace("example", secret.decode())
    check, _ = run_check(tmp_path, lambda _: (400, {}, " ".join(forms)), text, "accepts-valid")
    assert "last response: 400 *** *** ***\n" in check["message"]


def test_token_in_a_path_with_a_placeholder_is_masked_in_a_response(tmp_path):
    text = build_file("stripe", TIMED_EVENTS).replace("/hook'", "/hook/MARKER333/{{object_id}}'")
    response = (404, {}, "Cannot POST /hook/MARKER333/1")
    check, _ = run_check(tmp_path, lambda _: response, text, "accepts-valid")
    assert "Cannot POST /hook/***/1" in check["message"] and "MARKER" not in json.dumps(check)


def test_short_secret_that_is_a_word_of_the_events_does_not_fail_redaction(tmp_path):
    text = BILLING.replace('"example-retired"', '"example"')
    text = text.replace('"version":9', '"version":9,"shop":"example.test"')
    start = f"echo serving example.test; {build_command('billing.py')}"
    process = run_managed_file(tmp_path, start, ["--only=accepts-valid,redaction"], text)
    parse_result(process).assert_passed(["redaction"])
