"""Senders that poll a queue or require https are audited correctly."""

import pytest

from audit_runner import (
    FIXTURE_CONTRACT,
    SENDER_FIXTURES,
    audit_fixture_sender,
    copy_contract,
    run_audit,
    start_process,
)
from harness import reserve_port

RETRY_CHECKS = {"stops-on-success", "backoff", "exhaustion", "retryable-statuses", "payload-stable"}


@pytest.mark.parametrize(
    ("delays", "expected_failures"),
    [
        ('windows = [["1s", "2.2s"]]', set()),
        ('schedule = ["1s"]\n[timing]\nlate = "1200ms"', set()),
        ('schedule = ["200ms"]', {"backoff"}),
    ],
)
def test_polling_sender_is_evaluated_with_tolerance_of_its_contract(
    delays, expected_failures, tmp_path
):
    with (
        reserve_port() as port,
        start_process(
            "python3", SENDER_FIXTURES / "poller.py", f"http://127.0.0.1:{port}/hook", tmp_path
        ),
    ):
        contract = tmp_path / "contract.toml"
        contract.write_text(f"""
            [policy]
            max_attempts = 3
            retry_on = ["3xx", "4xx", "5xx"]
            {delays}
            [sender]
            trigger = "echo [$$] > $$.new && mv $$.new $$.json"
            listen = "127.0.0.1:{port}"
            event_id = {{ body_hash = true }}
        """)
        audit = run_audit(contract, "--skip", "isolation")
    assert audit.get_checks("failed") == expected_failures, str(audit)
    # A failure ends the audit, and can leave other checks unfinished.
    assert expected_failures or audit.get_passing_checks() >= RETRY_CHECKS, str(audit)


def test_https_sender_passes_only_if_it_trusts_generated_certificate(tmp_path):
    ca_file = tmp_path / "ca.pem"
    flags = ["--only", "backoff,connection-loss", "--http-tls-self-signed", ca_file]
    audit = audit_fixture_sender(*flags, SSL_CERT_FILE=ca_file)
    assert (audit.exit_code, len(audit.get_passing_checks())) == (0, 2), str(audit)
    # No request arrives, so the audit runs until the first_attempt timeout.
    replacement = ("[timing]", '[timing]\nfirst_attempt = "5s"')
    contract = copy_contract(FIXTURE_CONTRACT, tmp_path, replacement)
    audit_without_certificate = audit_fixture_sender(*flags, contract=contract)
    assert audit_without_certificate.exit_code == 2, str(audit_without_certificate)
