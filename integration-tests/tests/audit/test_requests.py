"""Each request format gets a right verdict, and a damaged request is reported as exactly that."""

import pytest

from audit_runner import SENDER_FIXTURES, audit_fixture_sender, run_audit
from bug_findings import assert_finding_explains_bug
from sender import REQUEST_BUGS

POLICY = "[policy]\nschedule = ['100ms', '100ms']\nretry_on = [503]\n[timing]\nlate = '2s'\n"
SIGNING = """
[signing]
scheme = "custom"
secrets = ["secret"]
[signing.custom]
signature_header = "x-mac"
signature_format = "{hex}"
signed_content = "{body}"
"""
BATCH = "event_id = { json_pointer = '/events/*/id' }"
# For each bug: the selected checks, the only one that fails, and a part of its message.
EXPECTED_FAILURES = {
    "length-in-characters": ("payload-stable,signature", "payload-stable", "arrived cut short"),
    "encoded-twice": ("payload-stable", "payload-stable", "arrived mis-encoded"),
    "query-dropped": ("payload-stable", "payload-stable", "was dropped"),
    "query-decoded": ("payload-stable", "payload-stable", "was re-encoded"),
    "retry-without-headers": (
        "exhaustion,payload-stable,signature,isolation",
        "signature",
        "a retry lost its event id and its signature",
    ),
    "retry-without-signature": ("payload-stable,signature", "signature", "lost its signature"),
    "retries-error-body": ("stops-on-success", "stops-on-success", "200"),
    "drops-on-html": ("retryable-statuses", "retryable-statuses", "503"),
}


def audit_format(directory, request_format, settings, checks="payload-stable", **variables):
    contract = directory / "contract.toml"
    trigger = f"python3 -S {SENDER_FIXTURES / 'formats.py'} {request_format}"
    contract.write_text(f"{POLICY}[sender]\ntrigger = '{trigger}'\n{settings}")
    return run_audit(contract, "--only", checks, **variables)


@pytest.mark.parametrize("bug", REQUEST_BUGS)
def test_request_bug_fails_one_check_with_its_cause(bug):
    checks, expected_check, expected_text = EXPECTED_FAILURES[bug]
    audit = audit_fixture_sender("--only", checks, SENDER_BUG=bug)
    assert (audit.exit_code, audit.get_checks("failed")) == (1, {expected_check}), str(audit)
    assert expected_text in audit.checks[expected_check]["message"], str(audit)
    assert_finding_explains_bug(audit.checks[expected_check], bug)


@pytest.mark.parametrize("check", ["signature", "payload-stable", "exhaustion"])
def test_retry_without_headers_is_one_finding_of_any_check_alone(check):
    audit = audit_fixture_sender("--only", check, SENDER_BUG="retry-without-headers")
    assert audit.exit_code == 1, str(audit)
    assert audit.checks[check]["message"].splitlines()[0] == (
        "a retry lost its event id and its signature: it lacks webhook-id, webhook-timestamp, "
        "webhook-signature, which the first attempt had"
    )


@pytest.mark.parametrize(
    ("request_format", "settings"),
    [
        ("form", "event_id = { form_field = 'id' }\nvolatile = ['/attempt']"),
        ("form-json", "event_id = { form_field = 'payload/ref' }\nmatch = { '/payload/a' = 1 }"),
        ("multipart", "event_id = { form_field = 'payload/id' }"),
        ("query", "event_id = { query = 'id' }"),
        ("appended-path", ""),
        ("counter", "event_id = { url = true }"),
        ("counter", "event_id = { body_hash = true }\nvolatile = ['/attempt']"),
        ("gzip", ""),
        ("gzip", "event_id = { json_pointer = '/id' }"),
        ("batch", f"{BATCH}\nmatch = {{ '/events/*/type' = 'paid' }}"),
        ("batch", f"{BATCH}\nlisten = '127.0.0.1:0'"),
    ],
)
def test_correct_sender_passes_in_each_format(request_format, settings, tmp_path):
    audit = audit_format(tmp_path, request_format, settings)
    assert (audit.exit_code, audit.get_passing_checks()) == (0, {"payload-stable"}), str(audit)
    assert "(2 observed)" in audit.checks["payload-stable"]["message"], str(audit)


@pytest.mark.parametrize("location", ["json_pointer = '/id'", "url = true"])
def test_change_outside_the_volatile_values_fails(location, tmp_path):
    audit = audit_format(tmp_path, "counter", f"event_id = {{ {location} }}\nvolatile = ['/time']")
    assert audit.exit_code == 1, str(audit)
    assert "is not that of attempt 1" in audit.checks["payload-stable"]["message"], str(audit)


@pytest.mark.parametrize("hash_name", ["sha1", "sha512"])
def test_custom_scheme_verifies_only_its_hash(hash_name, tmp_path):
    signing = f"{SIGNING}hash = '{hash_name}'"
    audit = audit_format(tmp_path, "json", signing, "signature", HASH=hash_name)
    assert (audit.exit_code, audit.get_passing_checks()) == (0, {"signature"}), str(audit)
    audit = audit_format(tmp_path, "json", SIGNING, "signature", HASH=hash_name)
    assert audit.exit_code == 1, str(audit)
    assert f"with the hash {hash_name}" in audit.checks["signature"]["message"], str(audit)

    builtin_contract = tmp_path / "builtin.toml"
    builtin_contract.write_text(POLICY + signing)
    audit = run_audit(builtin_contract, "--only", "signature")
    assert (audit.exit_code, audit.get_passing_checks()) == (0, {"signature"}), str(audit)
