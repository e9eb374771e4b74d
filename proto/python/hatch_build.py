"""Generates the gRPC stubs and the blocking API, and puts the hookproof binary in the wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KIT_DIRECTORY = Path(__file__).resolve().parent
# Hatchling loads this file by its path, so its directory is not searched for modules.
sys.path.insert(0, str(KIT_DIRECTORY))

from build_steps.platform_tag import detect_platform_tag  # noqa: E402
from build_steps.sync_api import generate_sync_api  # noqa: E402

# A source distribution contains a copy of the Cargo workspace.
WORKSPACE = (
    KIT_DIRECTORY / "workspace"
    if (KIT_DIRECTORY / "workspace").is_dir()
    else KIT_DIRECTORY.parents[1]
)


class BuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            files = list_workspace_files()
            build_data["force_include"] |= {str(WORKSPACE / f): f"workspace/{f}" for f in files}
            return
        generate_stubs()
        generate_sync_api(KIT_DIRECTORY / "src/hookproof")
        binary = os.environ.get("HOOKPROOF_BINARY") or build_binary()
        if not os.path.isfile(binary):
            raise SystemExit(
                f"HOOKPROOF_BINARY is not a file: {binary}; set it to an absolute path"
            )
        build_data["shared_scripts"] = {binary: "hookproof"}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{detect_platform_tag(binary)}"


def list_workspace_files() -> list[str]:
    command = ["git", "ls-files", "-z", ":!proto/python", ":!proto/node"]
    return subprocess.check_output(command, cwd=WORKSPACE, text=True).split("\0")[:-1]


def generate_stubs() -> None:
    source = WORKSPACE / "proto"
    package = KIT_DIRECTORY / "src/hookproof/v1"
    shutil.rmtree(package, ignore_errors=True)
    outputs = [f"--{kind}_out={KIT_DIRECTORY}/src" for kind in ("python", "grpc_python", "mypy")]
    outputs.append(f"--mypy_grpc_out=only_sync:{KIT_DIRECTORY}/src")
    files = sorted(source.glob("hookproof/v1/*.proto"))
    path = os.environ.get("PATH", "") + os.pathsep + sysconfig.get_path("scripts")
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{source}", *outputs, *files],
        env=os.environ | {"PATH": path},
        check=True,
    )
    (package / "__init__.py").touch()
    declare_accessors(package / "verifier_pb2.pyi", "ReceivedAttempt")
    declare_accessors(package / "sender_pb2.pyi", "Reply")


def declare_accessors(stub_file: Path, class_name: str) -> None:
    """Declares the members that the package adds to a generated class when it is imported."""
    text = re.sub(
        rf"(?m)^class {class_name}\(", r"\g<0>HttpAccessors, ", stub_file.read_text("utf-8")
    )
    stub_file.write_text(f"{text}\nfrom .._http_message import HttpAccessors\n", "utf-8")


def build_binary() -> str:
    if not shutil.which("cargo"):
        raise SystemExit(
            "building hookproof needs cargo; install Rust, or set HOOKPROOF_BINARY to "
            "the path of a built binary"
        )
    command = "cargo build --release --locked -p hookproof --message-format json-render-diagnostics"
    lines = subprocess.check_output(command.split(), cwd=WORKSPACE).splitlines()
    return str(next(filter(None, (json.loads(line).get("executable") for line in lines))))
