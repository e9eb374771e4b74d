"""A probe result is masked before it is truncated."""

import json

import pytest

from drill_runner import run_hookproof
from test_profiles import start_receiver

SECRET = "QZXJ-signing-secret-of-the-file"


@pytest.mark.parametrize("pointer", ["/note", "/missing"])
def test_secret_at_the_length_limit_is_in_no_report(tmp_path, pointer):
    state = json.dumps({"note": "a" * 180 + SECRET})
    with start_receiver(lambda request: (200, {}, state)) as (address, _):
        (tmp_path / "drill.toml").write_text(f"""
url = "http://{address}/"
signing = {{ scheme = "stripe", secrets = ["{SECRET}"] }}
probe = {{ url = "http://{address}/{{{{object_id}}}}", timeout = "50ms" }}
[[events]]
body = '{{"id":"{{{{event_id}}}}","object":"{{{{object_id}}}}"}}'
expect = {{ "{pointer}" = 1 }}
""")
        process = run_hookproof("drill", tmp_path / "drill.toml", "--html", tmp_path / "out.html")
    assert process.returncode == 1, process.stderr
    assert "QZXJ" not in process.stdout + (tmp_path / "out.html").read_text()
    assert "a***" in process.stdout
