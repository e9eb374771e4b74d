"""A check passes only if the run showed that it could have failed, and races need no hooks."""

import re
import sys
from contextlib import contextmanager

import pytest

from drill_runner import (
    RECEIVER_FIXTURES,
    replace_hook,
    run_drill,
    start_process,
    start_reference_receiver,
)

BILLING = (RECEIVER_FIXTURES / "billing.toml").read_text()
PROVISIONING = (RECEIVER_FIXTURES / "provisioning.toml").read_text()


@contextmanager
def start_billing_variant(directory, methods):
    source = (
        f"import sys, threading, time; sys.path.insert(0, {str(RECEIVER_FIXTURES)!r})\n"
        "from billing import BillingReceiver\n"
        f"class Variant(BillingReceiver):{methods}\n"
        "Variant.main(['--port', '0', '--database', 'db'])"
    )
    with start_process(directory, "receiver", sys.executable, "-c", source) as addresses:
        yield addresses[0]


def test_number_that_is_not_a_count_is_no_evidence(tmp_path):
    text = BILLING.replace('"/emails" = 1', '"/version" = 9', 1)
    text = text.replace('"/emails" = 1', '"/version" = 10')
    with start_reference_receiver(tmp_path, "billing.py") as address:
        drill = run_drill(tmp_path, text, address, "--only=duplicate", "--only=lost-response")
    assert drill.get_checks("warned") == ["duplicate", "lost-response"], str(drill)
    assert "nothing showed that one would be visible" in str(drill)


@pytest.mark.parametrize(
    ("hook", "check"), [("fail_next", "retry-after-failure"), ("restart", "crash-recovery")]
)
@pytest.mark.parametrize("receiver", ["billing", "provisioning"])
def test_hook_that_does_nothing_is_detected(tmp_path, receiver, hook, check):
    text = replace_hook(BILLING if receiver == "billing" else PROVISIONING, "hold")
    text = replace_hook(text, hook, "true")
    with start_reference_receiver(tmp_path, f"{receiver}.py") as address:
        drill = run_drill(tmp_path, text, address, f"--only={check}", "--only=accepts-valid")
    drill.assert_passed([check])
    assert f"hooks.{hook} had no visible effect" in str(drill)


def test_redelivery_has_a_later_timestamp(tmp_path):
    methods = """
    def handle_request(self, request):
        import dataclasses
        event = self.parse_event(request.body)
        key = event.id + request.headers["x-webhook-timestamp"]
        return self.handle_event(dataclasses.replace(event, id=key))"""
    with start_billing_variant(tmp_path, methods) as address:
        drill = run_drill(tmp_path, BILLING, address, "--only=duplicate")
    assert drill.get_checks("failed") == ["duplicate"], str(drill)


def test_lost_update_between_different_events_is_found_without_hooks(tmp_path):
    text = BILLING.replace("[probe]", '[probe]\ntimeout = "1s"').partition("[hooks]")[0]
    with start_reference_receiver(tmp_path, "bugs.py", "read-compare-write") as address:
        drill = run_drill(tmp_path, text, address, "--only=concurrent-duplicate")
    assert drill.exit_code == 1 and "overlapped" in str(drill), str(drill)


def test_sweep_overlaps_the_objects_of_a_slow_handler(tmp_path):
    methods = """
    lock, active_count = threading.Lock(), 0
    def call_payment_provider(self, event):
        with self.lock:
            self.active_count += 1
            print(f"active={self.active_count}", flush=True)
        time.sleep(0.5)
        with self.lock:
            self.active_count -= 1"""
    with start_billing_variant(tmp_path, methods) as address:
        run_drill(tmp_path, BILLING, address, "--only=concurrent-duplicate").assert_passed([])
    active_counts = re.findall(r"active=(\d+)", (tmp_path / "receiver.log").read_text())
    # The drill starts with six connections, and has at most 48.
    assert 6 < max(map(int, active_counts)) <= 48
