import os

import pytest

from harness import BIN_DIRECTORY, ROOT
from markdown_runner import parse_blocks, run_page

PAGES = os.environ.get("DOCS_PAGES", "").split() or [
    str(path.relative_to(ROOT))
    for path in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    if parse_blocks(path.read_text())
]


@pytest.fixture
def run_examples(tmp_path):
    (tmp_path / "node_modules").symlink_to(ROOT / "integration-tests/node_modules")
    env = os.environ | {
        "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
        "REPO": str(ROOT),
        "TMPDIR": str(tmp_path),
        "npm_config_yes": "false",
    }
    return lambda page: run_page(page, tmp_path, env)


@pytest.mark.parametrize("page", PAGES)
def test_page_examples_succeed(run_examples, page):
    run_examples((ROOT / page).read_text())


@pytest.mark.parametrize(
    "page",
    [
        "```sh run\nfalse\ntrue\n```",
        "```sh run\nfalse | cat\n```",
        "```sh run fails\ntrue\n```",
        "```sh run\necho 1 passed\n```\n```text output\n1 failed\n```",
        "```sh runs\ntrue\n```",
    ],
    ids=["command", "pipe", "fails", "output", "mark"],
)
def test_wrong_example_fails(run_examples, page):
    with pytest.raises(AssertionError, match="line "):
        run_examples(page)
