"""The platform that each kit's build reads from a binary, for those that are not built here."""

import json
import struct
import sys

import pytest

from harness import ROOT

sys.path.insert(0, str(ROOT / "proto/python"))
from build_steps.platform_tag import detect_platform_tag, select_linux_tag

GLIBC_LOADER = "/lib64/ld-linux-x86-64.so.2"
MUSL_LOADER = "/lib/ld-musl-x86_64.so.1"
MACH_O_ARM64 = struct.pack("<II", 0xFEEDFACF, 0x0100000C).ljust(64, b"\0")


def build_elf_header(machine, loader):
    return b"\x7fELF".ljust(18, b"\0") + struct.pack("<H", machine) + loader.encode()


@pytest.mark.parametrize(
    ("loader", "libraries", "symbol_versions", "expected"),
    [
        (GLIBC_LOADER, ["libc.so.6"], ["GLIBC_2.9", "GLIBC_2.34", "GCC_4.2.0"], "manylinux_2_34"),
        (GLIBC_LOADER, ["libc.so.6"], ["GLIBC_2.34", "GLIBC_ABI_DT_RELR"], "manylinux_2_36"),
        (GLIBC_LOADER, ["libc.so.6", "libssl.so.3"], [], "linux"),
        ("/nix/store/a-glibc/lib/ld-linux-x86-64.so.2", ["libc.so.6"], [], "linux"),
        (MUSL_LOADER, ["libc.musl-x86_64.so.1"], [], "musllinux_1_2"),
        (MUSL_LOADER, ["libc.musl-x86_64.so.1", "libgcc_s.so.1"], [], "linux"),
        ("", [], [], "manylinux_2_17_x86_64.musllinux_1_1"),
    ],
)
def test_linux_tag_follows_dependencies_of_binary(loader, libraries, symbol_versions, expected):
    assert select_linux_tag("x86_64", loader, libraries, symbol_versions) == f"{expected}_x86_64"


def test_macos_tag_has_architecture_of_binary(tmp_path, monkeypatch):
    monkeypatch.delenv("MACOSX_DEPLOYMENT_TARGET", raising=False)
    (tmp_path / "binary").write_bytes(MACH_O_ARM64)
    assert detect_platform_tag(str(tmp_path / "binary")) == "macosx_11_0_arm64"


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (MACH_O_ARM64, {"os": ["darwin"], "cpu": ["arm64"]}),
        (build_elf_header(0xB7, ""), {"os": ["linux"], "cpu": ["arm64"]}),
        (build_elf_header(0x3E, MUSL_LOADER), {"os": ["linux"], "cpu": ["x64"], "libc": ["musl"]}),
    ],
)
def test_npm_platform_follows_binary(run_shell, project, header, expected):
    (project / "binary").write_bytes(header)
    source = 'JSON.stringify(require(process.env.MODULE).detectPlatform(fs.readFileSync("binary")))'
    output = run_shell(f"node --print '{source}'", MODULE=ROOT / "proto/node/scripts/platform.js")
    assert json.loads(output) == expected
