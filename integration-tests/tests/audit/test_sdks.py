"""The providers' SDKs accept the sender's signatures, and only with the right secret."""

import base64
import json
import subprocess
import types
from pathlib import Path

import pytest
import standardwebhooks
import stripe
import svix.webhooks
from paddle_billing.Notifications import Secret, Verifier
from slack_sdk.signature import SignatureVerifier

from audit_runner import start_process
from harness import HOOKPROOF, TIMEOUT_SECONDS

BODY = '{"id": "evt_1",  "object": "event", "note": "naïve ☃"}\n'
NEW_SECRET, OLD_SECRET, WRONG_SECRET = (
    "whsec_" + base64.b64encode(bytes([n] * 24)).decode() for n in (1, 2, 3)
)


def is_accepted(verify, error_type):
    try:
        verify()
    except error_type:
        return False
    return True


def create_node_verifier(scheme):
    def verify_signature(secret, headers, body):
        request = json.dumps({"scheme": scheme, "secret": secret, "headers": headers, "body": body})
        script = Path(__file__).with_name("verify-signature.js")
        output = subprocess.check_output(
            ["node", script], input=request, text=True, timeout=TIMEOUT_SECONDS
        )
        return json.loads(output)

    return verify_signature


def verify_with_paddle(secret, headers, body):
    paddle_headers = {"Paddle-Signature": headers["paddle-signature"]}
    request = types.SimpleNamespace(headers=paddle_headers, body=body.encode())
    # The SDK's default timestamp tolerance of 5 s could expire on a busy machine.
    return Verifier(TIMEOUT_SECONDS).verify(request, Secret(secret))


SDK_VERIFIERS = {
    "standard-webhooks": lambda secret, headers, body: is_accepted(
        lambda: standardwebhooks.Webhook(secret).verify(body, headers),
        standardwebhooks.WebhookVerificationError,
    ),
    "svix": lambda secret, headers, body: is_accepted(
        lambda: svix.webhooks.Webhook(secret).verify(body, headers),
        svix.webhooks.WebhookVerificationError,
    ),
    "stripe": lambda secret, headers, body: is_accepted(
        lambda: stripe.Webhook.construct_event(body, headers["stripe-signature"], secret),
        stripe.SignatureVerificationError,
    ),
    "slack": lambda secret, headers, body: SignatureVerifier(secret).is_valid_request(
        body, headers
    ),
    "paddle": verify_with_paddle,
    "github": create_node_verifier("github"),
    "shopify": create_node_verifier("shopify"),
}


@pytest.fixture(scope="module")
def run_hookproof():
    """Yields a function that runs the command against real daemons and returns its stdout."""
    with start_process(HOOKPROOF, "up", ready_text="sender") as line:
        ready = json.loads(line)
        daemons = ["--sender", ready["sender"], "--verifier", ready["verifier"]]
        yield lambda *arguments: subprocess.check_output(
            [HOOKPROOF, *arguments, *daemons], text=True, timeout=TIMEOUT_SECONDS
        ).strip()


def get_recorded_request(run_hookproof, url):
    [entry] = json.loads(run_hookproof("inbox", "export", url))["log"]["entries"]
    headers = {header["name"]: header["value"] for header in entry["request"]["headers"]}
    return headers, entry["request"]["postData"]["text"]


@pytest.fixture
def deliver_event(run_hookproof):
    """Returns a function that sends an event, and returns the headers and body received."""

    def deliver_event(scheme, *secrets):
        url = run_hookproof("inbox", "create")
        signing = ["--scheme", scheme, *(f"--secret={secret}" for secret in secrets)]
        run_hookproof("send", url, "--data", BODY, "--wait", *signing)
        return get_recorded_request(run_hookproof, url)

    return deliver_event


@pytest.mark.parametrize("scheme", SDK_VERIFIERS)
def test_sdk_accepts_signature_only_with_its_secret(scheme, deliver_event):
    headers, body = deliver_event(scheme, NEW_SECRET)
    assert body == BODY
    assert SDK_VERIFIERS[scheme](NEW_SECRET, headers, body)
    assert not SDK_VERIFIERS[scheme](WRONG_SECRET, headers, body)


@pytest.mark.parametrize("scheme", ["standard-webhooks", "svix", "stripe", "paddle"])
def test_sdk_accepts_either_secret_during_rotation(scheme, deliver_event):
    headers, body = deliver_event(scheme, NEW_SECRET, OLD_SECRET)
    assert [
        SDK_VERIFIERS[scheme](key, headers, body) for key in (NEW_SECRET, OLD_SECRET, WRONG_SECRET)
    ] == [True, True, False]


def test_ed25519_signature_verifies_with_public_key(deliver_event):
    # The first test vector of RFC 8032.
    seed = "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60"
    point = "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a"
    private, public = (base64.b64encode(bytes.fromhex(key)).decode() for key in (seed, point))
    headers, body = deliver_event("standard-webhooks", f"whsk_{private}")
    assert create_node_verifier("ed25519")(f"whpk_{public}", headers, body)
    assert not create_node_verifier("ed25519")(f"whpk_{public}", headers, body + " ")


def test_sdk_accepts_either_generated_secret_after_endpoint_rotation(run_hookproof):
    url, tenant = run_hookproof("inbox", "create"), "--tenant=acme"
    old = run_hookproof("endpoint", "put", url, "--id=a", tenant).splitlines()[-1]
    new = run_hookproof("endpoint", "rotate", "a", tenant)
    run_hookproof("publish", "paid", "--data", BODY, tenant)
    run_hookproof("inbox", "verify", url, "--max-attempts=1")
    headers, body = get_recorded_request(run_hookproof, url)
    results = [
        SDK_VERIFIERS["standard-webhooks"](key, headers, body) for key in (new, old, WRONG_SECRET)
    ]
    assert results == [True, True, False]
