"""The schemes that are not an HMAC of the body, against the providers' SDKs, and the verdicts of
the checks that depend on a scheme."""

import base64
import hashlib
import hmac
import json
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest
from discord_interactions import verify_key
from sendgrid.helpers.eventwebhook import EventWebhook
from twilio.request_validator import RequestValidator

from drill_runner import run_drill, run_hookproof, start_process
from harness import HOOKPROOF, TIMEOUT_SECONDS

SCHEMES = ["twilio", "discord", "sendgrid", "mailgun", "gitlab", "basic", "bearer", "none"]
FORGERY_CHECKS = ["tampered-body", "wrong-secret", "missing-signature", "malformed-signature"]
TIMESTAMP_CHECKS = ["stale-timestamp", "future-timestamp", "bad-timestamp"]
FORM_TYPE = "application/x-www-form-urlencoded"


def capture_stdout(*arguments):
    process = run_hookproof(*arguments)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


def generate_keys(scheme):
    """Returns the sender's secret and the receiver's."""
    if scheme == "none":
        return None, None
    secret = capture_stdout("generate-secret", "--scheme", scheme)
    if scheme in ("discord", "sendgrid"):
        return secret, capture_stdout("public-key", "--scheme", scheme, "--secret", secret)
    return secret, secret


def build_flags(scheme, secret):
    return ["--scheme", scheme, *(["--secret", secret] if secret else [])]


def parse_body(headers, body):
    is_form = headers["content-type"].startswith(FORM_TYPE)
    return dict(parse_qsl(body, keep_blank_values=True)) if is_form else json.loads(body)


def is_authentic(scheme, key, url, headers, body):
    match scheme:
        case "twilio":
            content = body if "bodySHA256" in url else parse_body(headers, body)
            return RequestValidator(key).validate(url, content, headers["x-twilio-signature"])
        case "discord":
            signature, timestamp = headers["x-signature-ed25519"], headers["x-signature-timestamp"]
            return verify_key(body.encode(), signature, timestamp, key)
        case "sendgrid":
            prefix = "x-twilio-email-event-webhook"
            signature, timestamp = headers[f"{prefix}-signature"], headers[f"{prefix}-timestamp"]
            return EventWebhook(key).verify_signature(body, signature, timestamp)
        case "mailgun":
            fields = parse_body(headers, body)
            fields = fields if "token" in fields else fields["signature"]
            content = (fields["timestamp"] + fields["token"]).encode()
            return fields["signature"] == hmac.new(key.encode(), content, "sha256").hexdigest()
        case "gitlab":
            return headers["x-gitlab-token"] == key
        case "basic":
            return headers["authorization"] == f"Basic {base64.b64encode(key.encode()).decode()}"
        case "bearer":
            return headers["authorization"] == f"Bearer {key}"
    return True


@contextmanager
def start_receiver(authenticate, rejection_status=401):
    """Yields the address of a receiver that records each object, and echoes request headers."""
    object_ids = set()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send_reply(self, status, text):
            self.send_response(status)
            self.send_header("content-length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.send_reply(200, json.dumps({"seen": self.path[1:] in object_ids}))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"])).decode()
            try:
                url = f"http://{self.headers['host']}{self.path}"
                is_valid = authenticate(url, self.headers, body)
            except Exception:
                is_valid = False
            if is_valid:
                object_ids.add(parse_body(self.headers, body)["object"])
            self.send_reply(200 if is_valid else rejection_status, str(self.headers))

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def build_drill_file(scheme, secret, is_form=False):
    json_body = '{"id":"{{event_id}}","object":"{{object_id}}"}'
    body = "id={{event_id}}&object={{object_id}}&text=a+%C3%A9" if is_form else json_body
    return f"""
        url = "http://127.0.0.1:1/hook?a=b"
        [signing]
        scheme = "{scheme}"
        {f'secrets = ["{secret}"]' if secret else ""}
        [[events]]
        body = '{body}'
        headers = {{ content-type = "{FORM_TYPE if is_form else "application/json"}" }}
        expect = {{ "/seen" = true }}
        [probe]
        url = "http://127.0.0.1:1/{{{{object_id}}}}"
        settle = "10ms"
        """


def select_checks(*names):
    return [f"--only={name}" for name in names]


@pytest.mark.parametrize(
    ("scheme", "is_form"),
    [*((scheme, False) for scheme in SCHEMES), ("twilio", True), ("mailgun", True)],
)
def test_drill_sends_only_the_forgeries_that_the_scheme_prevents(tmp_path, scheme, is_form):
    secret, key = generate_keys(scheme)
    text = build_drill_file(scheme, secret, is_form)
    flags = select_checks("accepts-valid", *FORGERY_CHECKS, *TIMESTAMP_CHECKS, "clock-skew")
    with start_receiver(lambda *request: is_authentic(scheme, key, *request)) as address:
        result = run_drill(tmp_path, text, address, *flags)
    has_timestamp = scheme in ("discord", "sendgrid", "mailgun")
    skipped = [] if scheme in ("twilio", "discord", "sendgrid") else ["tampered-body"]
    skipped = FORGERY_CHECKS if scheme == "none" else skipped
    if has_timestamp:
        result.assert_passed(skipped, warned=TIMESTAMP_CHECKS)
    else:
        result.assert_passed([*skipped, *TIMESTAMP_CHECKS, "clock-skew"])

    with start_receiver(lambda *_: True) as address:
        result = run_drill(
            tmp_path, text, address, *select_checks("accepts-valid", *FORGERY_CHECKS)
        )
    applicable_checks = [name for name in FORGERY_CHECKS if name not in skipped]
    assert result.get_checks("failed") == applicable_checks[:1]
    for name in applicable_checks:
        message = result.checks[name]["message"]
        assert "a forgery was applied" in message
        assert name == applicable_checks[0] or f"follows from {applicable_checks[0]}" in message


@pytest.mark.parametrize("scheme", ["gitlab", "basic", "bearer"])
def test_reports_omit_a_credential_that_the_receiver_echoes(tmp_path, scheme):
    secret, _ = generate_keys(scheme)
    file, page = tmp_path / "drill.toml", tmp_path / "report.html"
    with start_receiver(lambda *_: True) as address:
        file.write_text(build_drill_file(scheme, secret).replace("127.0.0.1:1", address))
        flags = [*select_checks(*FORGERY_CHECKS), "--format=json", "--html", page]
        process = run_hookproof("drill", file, *flags)
    assert process.returncode == 1, process.stderr
    reports = process.stdout + process.stderr + page.read_text()
    assert secret[10:30] not in reports
    assert base64.b64encode(secret.encode()).decode()[16:40] not in reports


def test_sender_is_accepted_by_each_sdk_and_by_an_inbox_with_the_receivers_key(tmp_path):
    with start_process(tmp_path, "daemons", HOOKPROOF, "up"):
        lines = (tmp_path / "daemons.log").read_text().splitlines()
        ready = json.loads(next(line for line in lines if line.startswith('{"')))
        daemons = ["--sender", ready["sender"], "--verifier", ready["verifier"]]
        for scheme in SCHEMES:
            secret, key = generate_keys(scheme)
            flags = ["--data", '{"object": "é"}', "--wait", "--max-attempts=1", *daemons]
            inbox_url = capture_stdout("inbox", "create", *build_flags(scheme, key), *daemons)
            with start_receiver(
                lambda *request, scheme=scheme, key=key: is_authentic(scheme, key, *request)
            ) as address:
                for url in (f"http://{address}/hook?a=b", inbox_url):
                    capture_stdout("send", url, *flags, *build_flags(scheme, secret))
                    if secret:
                        wrong_flags = build_flags(scheme, generate_keys(scheme)[0])
                        assert run_hookproof("send", url, *flags, *wrong_flags).returncode == 1
            put_flags = [inbox_url, "--id", scheme, "--tenant=a", "--scheme", scheme, *daemons]
            capture_stdout("endpoint", "put", *put_flags)


@pytest.mark.parametrize("scheme", ["twilio", "sendgrid", "mailgun"])
def test_audit_verifies_the_signature_of_each_attempt(tmp_path, scheme):
    file = tmp_path / "audit.toml"
    file.write_text(f"""
        [policy]
        max_attempts = 3
        base_delay = "50ms"
        [signing]
        scheme = "{scheme}"
        secrets = ["{generate_keys(scheme)[0]}"]
        """)
    flags = [*select_checks("signature", "payload-stable"), "--format=json"]
    checks = json.loads(capture_stdout("audit", file, *flags))["checks"]
    assert [check["status"] for check in checks] == ["passed", "passed"], checks


@pytest.mark.parametrize("scheme", SCHEMES)
def test_output_of_sign_verifies_with_the_receivers_key(scheme):
    secret, key = generate_keys(scheme)
    url, body = "https://example.com/hook", '{"a":1}'
    flags = ["--url", url, "--data", body, "--format=json"]
    signed = json.loads(capture_stdout("sign", *flags, *build_flags(scheme, secret)))
    headers = [f"--header={name}: {value}" for name, value in signed["headers"].items()]
    flags = ["--url", signed.get("url", url), "--data", signed.get("body", body), *headers]
    assert capture_stdout("verify-signature", *flags, *build_flags(scheme, key)) == "valid"
    if scheme in ("twilio", "discord", "sendgrid"):
        flags[3] = '{"a":2}'
        assert run_hookproof("verify-signature", *flags, *build_flags(scheme, key)).returncode == 1
    if key != secret:
        assert (
            "is a public key" in run_hookproof("sign", "-d", body, *build_flags(scheme, key)).stderr
        )


@pytest.mark.parametrize("scheme", ["discord", "sendgrid"])
def test_public_key_of_a_pem_private_key_matches_that_of_node(scheme):
    arguments = '"ed25519"' if scheme == "discord" else '"ec", { namedCurve: "P-256" }'
    script = f"""const pair = crypto.generateKeyPairSync({arguments});
        console.log(pair.publicKey.export({{ type: "spki", format: "der" }}).toString("hex"));
        console.log(pair.privateKey.export({{ type: "pkcs8", format: "pem" }}))"""
    output = subprocess.check_output(["node", "-e", script], text=True, timeout=TIMEOUT_SECONDS)
    der, pem = output.split("\n", 1)
    expected = der[-64:] if scheme == "discord" else base64.b64encode(bytes.fromhex(der)).decode()
    assert capture_stdout("public-key", *build_flags(scheme, pem)) == expected


def verify_stripe(headers, body, select_signatures=list, min_age=-300, max_age=300):
    timestamp, *signatures = [part.split("=")[1] for part in headers["stripe-signature"].split(",")]
    expected = hmac.new(b"example", f"{timestamp}.{body}".encode(), hashlib.sha256).hexdigest()
    is_fresh = min_age <= time.time() - int(timestamp) <= max_age
    return is_fresh and expected in select_signatures(signatures)


@pytest.mark.parametrize(
    ("options", "expected_failures"),
    [
        ({}, []),
        ({"min_age": 0}, ["clock-skew"]),
        ({"max_age": 15}, ["clock-skew"]),
        ({"select_signatures": lambda signatures: signatures[:1]}, ["rotation"]),
        ({"select_signatures": lambda signatures: signatures[-1:]}, ["rotation"]),
    ],
)
def test_skew_and_several_signatures_must_be_accepted(tmp_path, options, expected_failures):
    text, flags = build_drill_file("stripe", "example"), select_checks("clock-skew", "rotation")
    with start_receiver(lambda _, *request: verify_stripe(*request, **options)) as address:
        result = run_drill(tmp_path, text, address, *flags)
    assert (result.get_checks("failed"), result.get_checks("skipped")) == (expected_failures, [])


@pytest.mark.parametrize(("status", "advice"), [(200, "discard genuine"), (500, "catch the error")])
def test_forgery_with_only_a_wrong_status_gets_its_own_advice(tmp_path, status, advice):
    with start_receiver(lambda _, *request: verify_stripe(*request), status) as address:
        text = build_drill_file("stripe", "example")
        result = run_drill(tmp_path, text, address, "--only=wrong-secret")
    message = result.checks["wrong-secret"]["message"]
    assert result.exit_code == 1 and "wrong status, but no effect" in message and advice in message
