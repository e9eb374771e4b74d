import os
import shutil
import subprocess

import pytest

from harness import EXAMPLES

TEST_RETRY = """
def test_retry(hookproof):
    inbox = hookproof.inbox(500, 500, 200)
    delivery = hookproof.send(inbox, b"{}", max_attempts=4, base_delay="100ms", multiplier=2)
    delivery.assert_delivered(expect_attempts=3, expect_policy={"max_attempts": 4})
"""


@pytest.fixture
def project(tmp_path):
    """Returns a user's project directory, outside the checkout, with one test and one contract."""
    (tmp_path / "test_retry.py").write_text(TEST_RETRY)
    shutil.copy(EXAMPLES / "contract.toml", tmp_path)
    return tmp_path


@pytest.fixture
def run_shell(project):
    """Returns a function that runs a script in the project and returns its stdout."""

    def run_script(script, **variables):
        env = os.environ | {name: str(value) for name, value in variables.items()}
        command = ["bash", "-euo", "pipefail", "-c", script]
        result = subprocess.run(
            command, cwd=project, env=env, stdout=subprocess.PIPE, text=True, check=False
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run_script
