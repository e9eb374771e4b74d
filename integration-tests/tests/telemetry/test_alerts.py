"""The alert rules, and the probes and initial series that they rely on."""

import re
import subprocess
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import ROOT

RULES_DIRECTORY = ROOT / "sender/prometheus"
RULES = (RULES_DIRECTORY / "alerts.yml").read_text()
METRICS_FLAGS = ["--metrics-listen", "127.0.0.1:0"]


def fetch_path(daemon, path, headers=None):
    request = urllib.request.Request(f"http://{daemon.ready['metrics']}{path}", None, headers or {})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def scrape_samples(daemon):
    families = text_string_to_metric_families(fetch_path(daemon, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize("arguments", ["check rules alerts.yml", "test rules alerts_test.yml"])
def test_promtool_accepts_rules(arguments):
    subprocess.run(["promtool", *arguments.split()], cwd=RULES_DIRECTORY, check=True)


def test_every_alert_has_unit_test():
    tested_alerts = re.findall(
        r"alertname: (\w+)", (RULES_DIRECTORY / "alerts_test.yml").read_text()
    )
    assert set(tested_alerts) == set(re.findall(r"alert: (\w+)", RULES))


def test_every_selector_in_rules_matches_scrape_of_new_sender(launcher):
    samples = scrape_samples(launcher.start_sender({}, *METRICS_FLAGS))
    selectors = re.findall(r"\b(hookproof_\w+)(?:\{(.*?)\})?", RULES)
    assert selectors
    for name, matchers in selectors:
        labels = dict(re.findall(r'(\w+)="(.*?)"', matchers))
        assert any(
            sample.name == name and labels.items() <= sample.labels.items() for sample in samples
        ), f"no series matches {name}{labels}"


def test_sender_counters_start_at_zero(launcher):
    samples = scrape_samples(launcher.start_sender({}, *METRICS_FLAGS))
    counters = [sample for sample in samples if sample.name.endswith("_total")]
    assert {sample.value for sample in counters} == {0}
    assert "hookproof_sender_accepted_total" in {sample.name for sample in counters}
    results = {sample.labels.get("result") for sample in counters}
    assert {"2xx", "3xx", "4xx", "5xx", "timeout", "dns", "interrupted"} <= results
    outcomes = {(sample.labels.get("state"), sample.labels.get("reason")) for sample in counters}
    assert {("delivered", "none"), ("cancelled", "none"), ("dead_lettered", "damaged")} <= outcomes


@pytest.mark.parametrize("start_method", ["start_sender", "start_verifier"])
def test_probes_need_no_token_and_metrics_do(launcher, tmp_path, start_method):
    token = "a-token-that-is-long-enough"
    (tmp_path / "token").write_text(token)
    daemon = getattr(launcher, start_method)({}, *METRICS_FLAGS, "--token-file", tmp_path / "token")
    assert fetch_path(daemon, "/livez") == (200, "live\n")
    assert fetch_path(daemon, "/readyz") == (200, "ready\n")
    assert [fetch_path(daemon, path)[0] for path in ("/metrics", "/readyz/../metrics")] == [401] * 2
    assert fetch_path(daemon, "/metrics", {"authorization": f"Bearer {token}"})[0] == 200
