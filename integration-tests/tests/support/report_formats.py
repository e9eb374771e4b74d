"""Asserts that the JSON, JUnit and HTML reports of one run agree.

The audit, drill, database and clock suites run the command through `run_with_reports`, so every
fixture bug tests this.
"""

import html
import json
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from harness import TIMEOUT_SECONDS

JUNIT_TAGS = {
    "failed": "failure",
    "skipped": "skipped",
    "passed": "system-out",
    "warned": "system-out",
}


@dataclass
class HtmlCheck:
    """One check's card."""

    is_open: bool
    text: str
    marked_count: int


def read_html_checks(path: Path) -> dict[str, HtmlCheck]:
    """Uses regular expressions, because `html.parser` takes a second for a complete audit."""
    cards = {}
    for card in path.read_text().split('<details class="card check"')[1:]:
        attributes, _, markup = card.partition(">")
        name = html.unescape(re.findall("<b>(.*?)</b>", markup[:2000])[0])
        is_open = attributes.endswith(" open")
        # A check without a marked request has its finding before its first request.
        marked_count = markup.count('<details class="request exchange marked"')
        markup = markup if marked_count else markup.partition('<details class="request')[0]
        text = html.unescape(re.sub("<[^>]*>", "", markup))
        cards[name] = HtmlCheck(is_open, text, marked_count)
    return cards


def normalize_text(text: str) -> str:
    """Removes what the formats may render differently: white space, backticks and controls."""
    return re.sub(r"\x1b\[[\d;]*\w|[\s`\x00-\x1f]", "", text)


def read_junit_cases(path: Path) -> dict[str, ElementTree.Element]:
    return {case.attrib["name"]: case for case in ElementTree.parse(path).iter("testcase")}


def assert_junit_agrees(checks: Sequence[Mapping[str, Any]], path: Path) -> None:
    cases = read_junit_cases(path)
    for check in checks:
        (result,) = cases[check["name"]]
        assert result.tag == JUNIT_TAGS[check["status"]], check
        prefix = f"{check['status']}:" if result.tag == "system-out" else ""
        expected = prefix + check["message"] + check["details"]
        assert normalize_text(result.text or "") == normalize_text(expected)


def assert_html_agrees(checks: Sequence[Mapping[str, Any]], path: Path) -> None:
    cards = read_html_checks(path)
    assert sorted(cards) == sorted(check["name"] for check in checks)
    failed_names = [check["name"] for check in checks if check["status"] == "failed"]
    assert list(cards)[: len(failed_names)] == failed_names
    for check in checks:
        card, finding = cards[check["name"]], check.get("finding")
        text = normalize_text(card.text)
        assert text.startswith(check["status"]), check
        assert normalize_text(check["message"].partition("\n")[0]) in text, check
        assert card.marked_count == (len(finding["requests"]) if finding else 0), check
        assert check["status"] != "failed" or (finding and card.is_open), check
        for part in list_finding_parts(finding) if finding else []:
            assert normalize_text(part) in text, (check["name"], part)


def list_finding_parts(finding: Mapping[str, Any]) -> list[str]:
    """Lists the text that the HTML report must have for `finding`."""
    assert finding["expected"] and finding["observed"], finding
    parts = [f"Expected {finding['expected']} Observed {finding['observed']}", *finding["steps"]]
    parts += [f"Usual fix {finding['fix']}"] if finding["fix"] else []
    parts += [row["text"] for row in finding["statements"]["rows"]] if finding["statements"] else []
    for marked in finding["requests"]:
        parts += [marked["label"] + marked["mark"], marked["time"].replace("T", " ")]
        headers = marked["request"]["headers"] + marked["response"]["headers"]
        parts += [header["value"][:200] for header in headers if header["value"].isascii()]
    return parts


def run_with_reports(
    command: Sequence[object], env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs `command`, which prints a JSON report, and compares that with its report files."""
    arguments = [str(argument) for argument in command]
    with tempfile.TemporaryDirectory() as directory:
        for flag in ["--junit", "--html"]:
            if flag not in arguments:
                arguments += [flag, f"{directory}/report.{flag[2:]}"]
        process = subprocess.run(
            arguments, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
        assert process.stdout, process.stderr
        checks = json.loads(process.stdout)["checks"]
        assert_junit_agrees(checks, Path(arguments[arguments.index("--junit") + 1]))
        assert_html_agrees(checks, Path(arguments[arguments.index("--html") + 1]))
    return process
