"""Runs the marked blocks of a Markdown page, in order, as one shell in an empty directory.

| Mark                         | Meaning                                                         |
|------------------------------|-----------------------------------------------------------------|
| ```sh run                    | Must succeed. Variables and the directory carry over            |
| ```sh run fails              | Must fail                                                       |
| ```LANGUAGE file=NAME        | Written to that file                                            |
| ```text output               | Each line occurs in the last run's output; digits match any     |
|                              | digits, blanks any blanks, and … anything                       |
| <!-- run: COMMAND -->        | Hidden set-up                                                   |

The shell runs under `hookproof up`, with the kits installed. $REPO is the checkout.
"""

import os
import re
import shlex
import signal
import subprocess
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PAGE_TIMEOUT_SECONDS = 180
BLOCK_PATTERN = re.compile(
    r"^ *(?P<fence>```+)(?P<info>[^\n]*)\n(?P<body>.*?)^ *(?P=fence) *$"
    r"|<!-- run: (?P<hidden>.*?)-->",
    re.MULTILINE | re.DOTALL,
)
COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Block:
    line: int
    mark: str
    body: str


def parse_blocks(page: str) -> list[Block]:
    blocks = []
    for match in BLOCK_PATTERN.finditer(page):
        line = page.count("\n", 0, match.start()) + 1
        if match["hidden"]:
            blocks.append(Block(line, "run", match["hidden"]))
        elif mark := " ".join(match["info"].split()[1:]):
            blocks.append(Block(line, mark, textwrap.dedent(match["body"])))
    return blocks


def format_shell_command(block: Block, log_file: Path) -> str:
    redirection = f">{shlex.quote(str(log_file))} 2>&1"
    match block.mark.partition("="):
        case "run", "", "":
            return f"{{\n{block.body}\n}} {redirection}"
        case "run fails", "", "":
            return f"set +e; (set -e\n{block.body}\n) {redirection}; test $? != 0 || exit 1; set -e"
        case "file", "=", name:
            directory, file = shlex.quote(str(Path(name).parent)), shlex.quote(name)
            return f"mkdir -p {directory}; printf %s {shlex.quote(block.body)} >{file}"
        case "output", "", "":
            return ""
        case _:
            raise AssertionError(f"line {block.line}: {block.mark!r} is not a mark")


def is_line_in_output(line: str, output: str) -> bool:
    def build_pattern(part: str) -> str:
        words = (re.sub(r"\d+(\\\.\d+)?", r"\\d+(?:\\.\\d+)?", re.escape(w)) for w in part.split())
        return r"\s+".join(words)

    return bool(re.search(".*".join(map(build_pattern, line.split("…"))), output))


def run_page(page: str, temporary_directory: Path, env: dict[str, str]) -> None:
    """Raises an AssertionError that names the line of the first block that failed."""
    blocks = parse_blocks(page)
    directory = temporary_directory / "page"
    log_directory = temporary_directory / "logs"
    directory.mkdir()
    log_directory.mkdir()
    script = temporary_directory / "page.sh"
    script.write_text(
        "\n".join(format_shell_command(block, log_directory / str(block.line)) for block in blocks)
    )
    command = ["hookproof", "up", "--", "bash", "-euo", "pipefail", str(script)]
    with subprocess.Popen(
        command, cwd=directory, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    ) as process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(PAGE_TIMEOUT_SECONDS)
        # Killing the process group also ends the page's background jobs.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def read_output(line: int) -> str:
        return COLOR_PATTERN.sub("", (log_directory / str(line)).read_text(errors="replace"))

    if process.returncode:
        last_line = max(int(log_file.name) for log_file in log_directory.iterdir())
        raise AssertionError(
            f"line {last_line}: exit status {process.returncode}:\n{read_output(last_line)}"
        )
    last_output = ""
    for block in blocks:
        if block.mark.startswith("run"):
            last_output = read_output(block.line)
        elif block.mark == "output":
            for line in block.body.splitlines():
                assert is_line_in_output(line, last_output), (
                    f"line {block.line}: no {line!r} in:\n{last_output}"
                )
