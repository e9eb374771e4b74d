"""Builds the senders of fixtures/runtimes, and writes their contracts."""

import fcntl
import os
import subprocess

from harness import EXAMPLES, FIXTURES, HOOKPROOF, ROOT, TIMEOUT_SECONDS

SOURCES = FIXTURES / "runtimes"
OUTPUT_DIRECTORY = ROOT / "target/runtimes"
SVIX_SCHEDULE = "5 300 1800 7200 18000 36000 36000"
# One wait is 1,000 s short.
SHORT_SCHEDULE = "5 300 1800 7200 18000 35000 36000"
QUEUE_TRIGGER = (
    'printf "%s %s %s\\n" "$HOOKPROOF_URL" "$HOOKPROOF_EVENT_ID" "$HOOKPROOF_PAYLOAD" > queue'
)

# Maps an output file to its source and its compiler's command.
BUILDS = {
    "go-sender": ("sender.go", "CGO_ENABLED=0 GOTOOLCHAIN=local go build -o go-sender"),
    "rust-sender": ("sender.rs", "rustc --edition 2024 -o rust-sender"),
    "static-sender": (
        "sender.rs",
        "rustc --edition 2024 -C target-feature=+crt-static -o static-sender",
    ),
    "Sender.class": ("Sender.java", "javac -d ."),
}
# Maps a name to the key that runs the sender, its command, and the output file that it needs.
SENDERS = {
    **{
        f"python-{wait}": ("start", f"python3 {SOURCES}/fifo_sender.py {wait}", None)
        for wait in ["sleep", "event", "select", "asyncio", "poll", "alarm"]
    },
    "node": ("start", f"node {SOURCES}/sender.js", None),
    "ruby": ("start", f"ruby {SOURCES}/sender.rb", None),
    "java": (
        "start",
        f"java -XX:TieredStopAtLevel=1 -cp {OUTPUT_DIRECTORY} Sender",
        "Sender.class",
    ),
    "rust": ("trigger", f"{OUTPUT_DIRECTORY}/rust-sender", "rust-sender"),
    "shell": ("trigger", f"{EXAMPLES}/virtual-clock/send.sh", None),
    "go": ("trigger", f"{OUTPUT_DIRECTORY}/go-sender", "go-sender"),
    "go-grandchild": (
        "trigger",
        f"env -u LD_PRELOAD {OUTPUT_DIRECTORY}/go-sender parent",
        "go-sender",
    ),
}


def build_program(file_name):
    """Compiles the program unless it is newer than its source, and returns its path."""
    source, command = BUILDS[file_name]
    output = OUTPUT_DIRECTORY / file_name
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(f"{output}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists() or output.stat().st_mtime < (SOURCES / source).stat().st_mtime:
            arguments = ["sh", "-c", f'{command} "$0"', SOURCES / source]
            subprocess.run(arguments, cwd=OUTPUT_DIRECTORY, check=True, timeout=TIMEOUT_SECONDS)
    return output


def write_contract(directory, key, command, tables='[policy]\npreset = "svix"'):
    """`key` is "trigger", or "start" for a sender that reads its events from a FIFO."""
    commands = {"trigger": QUEUE_TRIGGER, key: command}
    os.mkfifo(directory / "queue")
    lines = [f"{name} = '''{line}'''" for name, line in commands.items()]
    contract = directory / "contract.toml"
    contract.write_text("\n".join([tables, "[sender]", 'clock = "virtual"', *lines]))
    return contract


def write_runtime_contract(directory, name, **arguments):
    key, command, output_file = SENDERS[name]
    if output_file:
        build_program(output_file)
    if name == "python-poll":
        arguments.setdefault("tables", '[policy]\npreset = "svix"\n[timing]\nlate = "300ms"')
    return write_contract(directory, key, command, **arguments)


def run_infer(contract, *flags, **variables):
    command = [HOOKPROOF, "infer", contract, *flags]
    return subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS * 2,
    )


def infer_contract(contract, *flags, **variables):
    process = run_infer(contract, *flags, **variables)
    assert process.returncode == 0, process.stderr
    return process.stdout
