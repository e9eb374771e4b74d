"""Timers that few runtimes use behave on the virtual clock as they do in real time."""

import pytest

from audit_runner import run_audit
from test_unreached import write_patched_sender

RECEIVE_TIMEOUT_SLEEP = """
def sleep(seconds):
    reader, writer = socket.socketpair()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, (ctypes.c_long * 2)(int(seconds), 0))
    try:
        {call}
    except BlockingIOError:
        pass
"""
# The signal would terminate the sender during its sleep.
DELETED_TIMER_SLEEP = """
def sleep(seconds, original=time.sleep):
    process, timer = ctypes.CDLL(None), ctypes.c_void_p()
    process.timer_create(1, None, ctypes.byref(timer))
    process.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 60, 0), None)
    process.timer_delete(timer)
    original(seconds)
"""
SOURCES = {
    "recvfrom": RECEIVE_TIMEOUT_SLEEP.format(call="reader.recvfrom(1)"),
    "recvmsg": RECEIVE_TIMEOUT_SLEEP.format(call="reader.recvmsg(1)"),
    "readv": RECEIVE_TIMEOUT_SLEEP.format(call="os.readv(reader.fileno(), [bytearray(1)])"),
    "timer_delete": DELETED_TIMER_SLEEP,
}


@pytest.mark.parametrize("name", SOURCES)
def test_correct_sender_passes(name, tmp_path):
    contract = write_patched_sender(tmp_path, SOURCES[name], tables='[policy]\nschedule = ["1h"]')
    audit = run_audit(contract, "--only=backoff", SCHEDULE="3600")
    assert (audit.exit_code, audit.get_passing_checks()) == (0, {"backoff"}), str(audit)
