"""Drills receivers on the virtual clock."""

import json
import socket
import subprocess
from contextlib import contextmanager

import pytest

from harness import EXAMPLES, FIXTURES, HOOKPROOF, TIMEOUT_SECONDS, wait_until

RECEIVER = f"python3 {FIXTURES}/receivers/expiring.py"
REDIS = "redis-server --save '' --port 0 --unixsocket redis.sock"
CREATED = """'{"id":"{{event_id}}","type":"created","order":"{{object_id}}","at":{{now}}}'"""
PAID = """'{"id":"{{event_id}}","type":"paid","order":"{{object_id}}"}'"""
FILE = """
url = "http://127.0.0.1:{{port}}/"
signing = { scheme = "stripe", secrets = ["whsec_expiring"] }
probe = { url = "http://127.0.0.1:{{port}}/{{object_id}}", settle = "20ms", timeout = "1s" }
[[events]]
body = CREATED
expect = { "/emails" = 1 }
""".replace("CREATED", CREATED)
ONLY_LATE_REDELIVERY = "--only=late-redelivery"


def run_drill(directory, text, *flags):
    """Returns the exit code, the checks by name, and the whole output."""
    (directory / "drill.toml").write_text(text)
    command = [HOOKPROOF, "drill", directory / "drill.toml", "--format=json", *flags]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    return process.returncode, checks, process.stdout + process.stderr


def build_file(start, tables="", clock="virtual"):
    return f"{FILE}[receiver]\nstart = '''{start}'''\nclock = '{clock}'\n{tables}"


def build_start(mechanism, ttl_hours, redis=REDIS):
    start = f"{RECEIVER} {mechanism} {ttl_hours}"
    if mechanism != "redis":
        return start
    return f"{redis} & until [ -S redis.sock ]; do sleep 0.02; done; {start} redis.sock"


def build_case(steps, expect):
    return f"[[cases]]\nname = 'buffer'\nsend = [{', '.join(steps)}]\nexpect = {expect}\n"


def assert_unreached(result, cause):
    exit_code, checks, output = result
    assert exit_code == 2 and {check["status"] for check in checks.values()} <= {"skipped"}, output
    assert "the virtual clock does not reach the receiver" in output and cause in output, output
    assert 'remove clock = "virtual"' in output, output


@contextmanager
def start_foreign_redis(directory):
    """Yields the port of a Redis on real time, which also listens on redis.sock."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = f"exec {REDIS} --bind 127.0.0.1 --port {port}"
    with subprocess.Popen(command, shell=True, cwd=directory, stdout=subprocess.DEVNULL) as redis:
        try:
            wait_until((directory / "redis.sock").exists)
            yield port
        finally:
            redis.kill()


@pytest.mark.parametrize("mechanism", ["lazy", "cleanup", "redis"])
@pytest.mark.parametrize(("ttl_hours", "expected"), [(72, "passed"), (70, "failed")])
def test_key_must_last_until_the_retry_horizon(tmp_path, mechanism, ttl_hours, expected):
    text = build_file(build_start(mechanism, ttl_hours))
    exit_code, checks, output = run_drill(tmp_path, text, ONLY_LATE_REDELIVERY)
    check = checks["late-redelivery"]
    assert (exit_code, check["status"]) == (int(expected == "failed"), expected), output
    assert "of virtual time" in check["message"]
    assert ("observed: /emails = 2" in check["message"]) == (expected == "failed")


@pytest.mark.parametrize(
    ("provider", "clock", "status", "message"),
    [
        ("", "real", "skipped", 'needs start and clock = "virtual"'),
        ("redeliver = 'never'", "virtual", "skipped", "never redelivers by itself"),
        ("redeliver = 'never'\nretry_horizon = '2h'", "virtual", "failed", "(2h of virtual time)"),
    ],
)
def test_check_needs_the_clock_and_a_horizon(tmp_path, provider, clock, status, message):
    text = build_file(build_start("lazy", 1), f"[provider]\n{provider}", clock)
    _, checks, output = run_drill(tmp_path, text, "--only=accepts-valid,late-redelivery")
    check = checks["late-redelivery"]
    assert check["status"] == status and message in check["message"], output


def test_express_example_passes_a_whole_drill(tmp_path):
    example = EXAMPLES / "receivers/express"
    text = (example / "drill.toml").read_text().replace("server.js", f"{example}/server.js")
    text = text.replace("[receiver]", "[receiver]\nclock = 'virtual'")
    exit_code, checks, output = run_drill(tmp_path, text)
    # `redaction` sends its requests after the steps.
    statuses = [checks[name]["status"] for name in ["late-redelivery", "redaction"]]
    assert (exit_code, statuses) == (0, ["passed", "passed"]), output


def test_receiver_without_the_library_gets_no_verdict(tmp_path):
    text = build_file(f"env -u LD_PRELOAD {build_start('lazy', 1)}")
    assert_unreached(run_drill(tmp_path, text), "LD_PRELOAD was cleared")


def test_redis_without_the_library_gets_no_verdict(tmp_path):
    text = build_file(build_start("redis", 1, redis=f"env -u LD_PRELOAD {REDIS}"))
    assert_unreached(run_drill(tmp_path, text, ONLY_LATE_REDELIVERY), "redis-server")


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_brief_connection_to_a_foreign_redis_gets_no_verdict(tmp_path, transport):
    with start_foreign_redis(tmp_path) as port:
        text = build_file(f"{RECEIVER} redis 1 {port if transport == 'tcp' else 'redis.sock'}")
        result = run_drill(tmp_path, text, ONLY_LATE_REDELIVERY)
    assert_unreached(result, "that Hookproof did not start")


@pytest.mark.parametrize(("duration", "expected"), [("2h", "passed"), ("50m", "failed")])
def test_case_observes_the_expiry_of_a_buffered_event(tmp_path, duration, expected):
    steps = [f"{{ body = {PAID} }}", f"{{ advance = '{duration}' }}", f"{{ body = {CREATED} }}"]
    # An age of 0 shows that {{now}} includes the advance.
    case = build_case(steps, '{ "/paid" = false, "/age_minutes" = 0 }')
    # The case runs after the steps of `late-redelivery`.
    flag = f"{ONLY_LATE_REDELIVERY},buffer"
    _, checks, output = run_drill(tmp_path, build_file(build_start("lazy", 96), case), flag)
    assert checks["buffer"]["status"] == expected, output
    expected_text = {"passed": "over 2h of virtual time", "failed": "clock advances by 50m"}
    assert expected_text[expected] in checks["buffer"]["message"]


@pytest.mark.parametrize(
    ("clock", "step", "other_keys", "message"),
    [
        ("real", "advance = '2h'", "", 'advance: needs start and clock = "virtual"'),
        ("virtual", "advance = 'soon'", "", "is not a duration"),
        ("virtual", "advance = '2h', body = 'a'", "", "its own element of send"),
        ("virtual", "advance = '2h'", "together = true", "cannot be set in a case with together"),
    ],
)
def test_invalid_advance_is_rejected(tmp_path, clock, step, other_keys, message):
    case = build_case([f"{{ {step} }}"], "'unchanged'") + other_keys
    exit_code, _, output = run_drill(tmp_path, build_file("false", case, clock))
    assert exit_code == 2 and message in output, output


def test_virtual_clock_needs_start(tmp_path):
    exit_code, _, output = run_drill(tmp_path, f"{FILE}[receiver]\nclock = 'virtual'")
    assert exit_code == 2 and "reaches only a receiver that the drill starts" in output, output
