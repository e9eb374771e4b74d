"""Checks the CI and container examples as far as possible without a CI runner or Docker engine."""

import json
import re
import subprocess
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest
from ruamel.yaml import YAML

from harness import BIN_DIRECTORY, EXAMPLES, ROOT, reserve_port

GITHUB_WORKFLOW = EXAMPLES / "ci/github-actions.yml"
GITLAB_PIPELINE = EXAMPLES / "ci/gitlab-ci.yml"
TOKEN = "an-example-token-for-tests"


def read_github_scripts():
    steps = YAML().load(GITHUB_WORKFLOW)["jobs"]["webhooks"]["steps"]
    return [step["run"] for step in steps if "pip " not in step.get("run", "pip ")]


def read_gitlab_scripts():
    return [line for job in YAML().load(GITLAB_PIPELINE).values() for line in job.get("script", [])]


def test_ci_examples_are_valid(run_shell):
    run_shell('actionlint "$FILE"', FILE=GITHUB_WORKFLOW)
    run_shell('check-jsonschema --builtin-schema vendor.gitlab-ci "$FILE"', FILE=GITLAB_PIPELINE)


def test_ci_examples_save_wheel_although_tests_fail():
    steps = YAML().load(GITHUB_WORKFLOW)["jobs"]["webhooks"]["steps"]
    actions = [step.get("uses", step.get("name")).split("@")[0] for step in steps]
    assert actions.index("actions/cache/save") < actions.index("Test with both daemons")
    assert YAML().load(GITLAB_PIPELINE)[".webhooks"]["cache"]["when"] == "always"


@pytest.mark.parametrize("read_scripts", [read_github_scripts, read_gitlab_scripts])
def test_ci_job_writes_its_reports(run_shell, project, read_scripts):
    # This suite has the lowest priority, so the audit, which comes last, can be inconclusive.
    is_stalled = "{ [ $? = 2 ] && grep -q 'the machine stalled' reports/audit.xml; }"
    run_shell("\n".join(read_scripts()).rstrip() + f" || {is_stalled}")
    for report in ("tests.xml", "audit.xml"):
        assert ElementTree.parse(project / "reports" / report).findall(".//testcase")
    assert "<html" in (project / "reports/audit.html").read_text()


def test_daemons_work_together_with_compose_configuration(run_shell, project):
    config = run_shell(
        'docker-compose -f "$FILE" config --format json',
        FILE=ROOT / "compose.yaml",
        HOOKPROOF_TOKEN=TOKEN,
    )
    (project / "token").write_text(TOKEN)
    (project / "test_trace.py").write_text(
        "def test_trace(hookproof):\n"
        "    hookproof.send(hookproof.inbox(), b'').trace('outcome', 'hookproof-verifier:POST')\n"
    )
    with ExitStack() as stack:
        ports = {str(port): stack.enter_context(reserve_port()) for port in range(7410, 7415)}

        def localize_config(text):
            text = text.replace("0.0.0.0", "127.0.0.1").replace("/run/secrets", str(project))
            return re.sub(r"\b741[0-4]\b", lambda port: str(ports[port[0]]), text)

        services = json.loads(localize_config(config))["services"]
        for service in services.values():
            program = BIN_DIRECTORY.joinpath(*service["command"])
            env = service["environment"] | {"HOOKPROOF_SENDER_DATA_DIR": "store"}
            daemon = subprocess.Popen([program], cwd=project, env=env, stdout=subprocess.PIPE)
            stack.enter_context(daemon)
            stack.callback(daemon.kill)
            assert daemon.stdout.readline()
        sender, verifier = localize_config("127.0.0.1:7410"), localize_config("127.0.0.1:7411")
        for service in services.values():
            run_shell(" ".join(service["healthcheck"]["test"][1:]), no_proxy="127.0.0.1")
        run_shell(
            "pytest",
            HOOKPROOF_SENDER=sender,
            HOOKPROOF_VERIFIER=verifier,
            HOOKPROOF_TOKEN_FILE="token",
        )


def test_docker_context_is_complete_workspace(run_shell):
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    run_shell(
        f'(cd "$ROOT"; git ls-files -z {" ".join(allowed)} | tar c --null -T -) | tar x', ROOT=ROOT
    )
    run_shell("cargo tree --locked --depth 0")
