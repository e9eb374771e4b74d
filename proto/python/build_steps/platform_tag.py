"""Reads a wheel's platform tag from its binary, which may be cross-compiled."""

import os
import re
import struct
from collections.abc import Iterable
from typing import Any

from elftools.elf.elffile import ELFFile

ELF_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
#: The start of a 64-bit Mach-O file, to its architecture and Rust's default deployment target.
MACH_O_HEADERS = {
    struct.pack("<II", 0xFEEDFACF, 0x01000007): ("x86_64", "10.12"),
    struct.pack("<II", 0xFEEDFACF, 0x0100000C): ("arm64", "11.0"),
}
#: The oldest glibc that Rust supports.
MIN_GLIBC_VERSION = (2, 17)
#: Symbol versions that have no number, to the glibc that introduced them.
NAMED_GLIBC_VERSIONS = {"GLIBC_ABI_DT_RELR": (2, 36)}
#: The libraries that a wheel may expect on each kind of system.
MANYLINUX_LIBRARIES = re.compile(r"(lib(c|m|dl|rt|util|pthread|gcc_s)|ld-linux.*)\.so\.\d")
MUSLLINUX_LIBRARIES = re.compile(r"libc\.(so|musl-.*)")


def detect_platform_tag(binary: str) -> str:
    with open(binary, "rb") as file:
        header = file.read(8)
        if header in MACH_O_HEADERS:
            machine, default_version = MACH_O_HEADERS[header]
            version = os.environ.get("MACOSX_DEPLOYMENT_TARGET", default_version)
            major, minor, *_ = f"{version}.0".split(".")
            return f"macosx_{major}_{minor if major == '10' else 0}_{machine}"
        if not header.startswith(b"\x7fELF"):
            raise SystemExit(f"{binary} is not a Linux or macOS executable")
        elf: Any = ELFFile(file)
        if elf["e_machine"] not in ELF_MACHINES:
            raise SystemExit(f"{binary} is for {elf['e_machine']}, not for x86_64 or aarch64")
        loaders = [segment.get_interp_name() for segment in elf.iter_segments("PT_INTERP")]
        libraries = [
            tag.needed
            for section in elf.iter_sections("SHT_DYNAMIC")
            for tag in section.iter_tags("DT_NEEDED")
        ]
        symbol_versions = [
            version.name
            for section in elf.iter_sections("SHT_GNU_verneed")
            for _, versions in section.iter_versions()
            for version in versions
        ]
        machine = ELF_MACHINES[elf["e_machine"]]
    return select_linux_tag(machine, "".join(loaders), libraries, symbol_versions)


def select_linux_tag(
    machine: str, loader: str, libraries: Iterable[str], symbol_versions: Iterable[str]
) -> str:
    """Returns `linux_MACHINE`, which an index rejects, if the binary is not portable."""
    if not loader:
        return f"manylinux_2_17_{machine}.musllinux_1_1_{machine}"
    if loader.startswith("/lib/ld-musl") and all(map(MUSLLINUX_LIBRARIES.fullmatch, libraries)):
        return f"musllinux_1_2_{machine}"
    if re.match("/lib(64)?/ld-linux", loader) and all(
        map(MANYLINUX_LIBRARIES.fullmatch, libraries)
    ):
        major, minor = max([MIN_GLIBC_VERSION, *map(parse_glibc_version, symbol_versions)])
        return f"manylinux_{major}_{minor}_{machine}"
    return f"linux_{machine}"


def parse_glibc_version(symbol_version: str) -> tuple[int, int]:
    if match := re.match(r"GLIBC_(\d+)\.(\d+)", symbol_version):
        return int(match[1]), int(match[2])
    return NAMED_GLIBC_VERSIONS.get(symbol_version, MIN_GLIBC_VERSION)
