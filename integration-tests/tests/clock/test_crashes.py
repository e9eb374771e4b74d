"""The steps that follow a restart do not hide a forgotten wait."""

from audit_runner import run_audit
from harness import FIXTURES


def test_forgotten_wait_is_detected_after_several_sleeps_at_start_up(tmp_path):
    (tmp_path / "queue").mkdir()
    contract = tmp_path / "contract.toml"
    contract.write_text(f"""
[policy]
schedule = ["100ms", "10h"]
[timing]
late = "5s"
quiet = "1s"
[sender]
clock = "virtual"
durable = true
start = '''
test -f pid && for index in 1 2 3 4 5 6 7 8 9 10; do sleep 0.3; done
python3 {FIXTURES}/senders/durable_sender.py 36000 wait-forgotten'''
trigger = 'cd queue && echo "$HOOKPROOF_URL" > url && mv url "$HOOKPROOF_EVENT_ID.new"'
""")
    audit = run_audit(contract, "--only=crash-recovery")
    assert audit.exit_code == 1, str(audit)
    assert "was forgotten" in audit.checks["crash-recovery"]["message"], str(audit)
