"""Installs in each documented way from a copy of the repository, then uses the installation."""

import json
import os
import re
import shutil
import subprocess
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from harness import HOOKPROOF, ROOT

IS_RELEASE = bool(os.environ.get("PACKAGING_RELEASE"))
AUDIT_ARGUMENTS = "audit contract.toml --only backoff --require backoff"
LICENSE_FILES = ("LICENSE-APACHE", "LICENSE-MIT")
release_only = pytest.mark.skipif(
    not IS_RELEASE, reason="a slow build; integration-tests/soak runs it"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Returns a git repository of the working tree, committed or not, without build output."""
    copy = tmp_path_factory.mktemp("source")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    commit = "git -c user.name=test -c user.email=test@example.com commit -qm Copy"
    subprocess.run(f"git init -q && git add -A && {commit}", shell=True, cwd=copy, check=True)
    return copy


@pytest.fixture(autouse=True)
def build_environment(monkeypatch, source, tmp_path):
    # The links reuse the compiled dependencies without replacing the checkout's binaries or taking
    # its build lock. Our own crates are left out, because Cargo never rebuilds a packaged or git
    # crate that it has seen with the same version.
    checkout_target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    for profile in ("debug", "release"):
        build_directory = tmp_path / "target" / profile / "build"
        build_directory.mkdir(parents=True)
        for package_directory in checkout_target.glob(f"{profile}/build/*"):
            if not package_directory.name.startswith("hookproof"):
                (build_directory / package_directory.name).symlink_to(package_directory.resolve())
    monkeypatch.setenv("CARGO_TARGET_DIR", str(tmp_path / "target"))
    # A packaged crate does not inherit the workspace's dev profile.
    monkeypatch.setenv("CARGO_PROFILE_DEV_DEBUG", "false")
    monkeypatch.setenv("SOURCE", str(source))
    monkeypatch.setenv("CARGO_INCREMENTAL", "0")
    monkeypatch.setenv("HOOKPROOF_BINARY", "" if IS_RELEASE else str(HOOKPROOF))


def test_cargo_installs_command_and_both_daemons_from_git(run_shell):
    profile = "" if IS_RELEASE else "--debug"
    run_shell(f"""
        cargo install {profile} --locked --root installed --git "file://$SOURCE" \
            hookproof hookproof-sender hookproof-verifier
        PATH=$PWD/installed/bin:$PATH
        hookproof {AUDIT_ARGUMENTS}
        bash -n <(hookproof completions bash)

        trap 'kill ${{daemons[@]}}' EXIT
        exec 3< <(exec hookproof-sender --listen 127.0.0.1:0 --data-dir store --allow-net loopback)
        daemons=($!)
        export HOOKPROOF_SENDER=$(head -n1 <&3 | cut -d'"' -f4)
        exec 4< <(exec hookproof-verifier --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 \
            --sender "$HOOKPROOF_SENDER")
        daemons+=($!)
        export HOOKPROOF_VERIFIER=$(head -n1 <&4 | sed 's/.*"grpc":"\\([^"]*\\).*/\\1/')
        pytest test_retry.py
        hookproof list | grep -i delivered
    """)


def test_every_packaged_crate_contains_its_sources_and_no_kit(run_shell, source, tmp_path):
    run_shell('cd "$SOURCE"; cargo package --workspace --locked --no-verify')
    metadata = json.loads(run_shell('cd "$SOURCE"; cargo metadata --no-deps --format-version 1'))
    for package in metadata["packages"]:
        if package["publish"] == []:
            continue
        name = "{name}-{version}".format(**package)
        with tarfile.open(tmp_path / f"target/package/{name}.crate") as archive:
            packaged = {Path(path).relative_to(name) for path in archive.getnames()}
        directory = Path(package["manifest_path"]).parent
        patterns = ("build.rs", "src/**/*.*", "hookproof/**/*.proto")
        required = {path.relative_to(directory) for p in patterns for path in directory.glob(p)}
        assert required and required <= packaged, name
        assert not any(path.parts[0] in ("python", "node") for path in packaged), name


@release_only
def test_packaged_crates_build_and_command_runs(run_shell):
    run_shell(f"""
        (cd "$SOURCE"; cargo package --workspace --locked)
        "$CARGO_TARGET_DIR/debug/hookproof" {AUDIT_ARGUMENTS}
    """)


def test_wheel_built_from_source_distribution_is_publishable_and_works(run_shell, project):
    # The test installs the oldest versions of grpcio and protobuf that the package allows.
    manifest = tomllib.loads((ROOT / "proto/python/pyproject.toml").read_text())["project"]
    oldest_versions = " ".join(
        requirement.replace(">=", "==")
        for requirement in manifest["dependencies"]
        if requirement.startswith(("grpcio", "protobuf"))
    )
    run_shell(f"""
        uv build --quiet --out-dir dist "$SOURCE/proto/python"
        uv venv --quiet venv
        uv pip install --quiet --python venv dist/*.whl {oldest_versions}
        unset HOOKPROOF_BINARY
        PATH= venv/bin/pytest test_retry.py
        venv/bin/hookproof {AUDIT_ARGUMENTS}
    """)
    run_shell("twine check --strict dist/*")
    (wheel,) = project.glob("dist/*.whl")
    # auditwheel reads the binary's symbols, and names the oldest platform that has them all.
    audited_tag = re.search(r'platform\s+tag:\s+"(.*?)"', run_shell("auditwheel show dist/*.whl"))[
        1
    ]
    assert re.match("manylinux_|musllinux_", audited_tag)
    assert wheel.name.endswith(f"-py3-none-{audited_tag}.whl")
    with zipfile.ZipFile(wheel) as archive:
        for name in LICENSE_FILES:
            path = f"hookproof-{manifest['version']}.dist-info/licenses/{name}"
            assert archive.read(path) == (ROOT / name).read_bytes()


@release_only
def test_python_kit_installs_from_git(run_shell):
    run_shell(f"""
        uv venv --quiet venv
        uv pip install --quiet --python venv "git+file://$SOURCE#subdirectory=proto/python"
        unset HOOKPROOF_BINARY
        PATH= venv/bin/pytest test_retry.py
        venv/bin/hookproof {AUDIT_ARGUMENTS}
    """)


def run_node_readme_test(run_shell, project, package):
    readme = (ROOT / "proto/node/README.md").read_text()
    (project / "retry.test.mjs").write_text(re.search(r"(?s)```js\n(.*?)```", readme)[1])
    run_shell(f"""
        npm init --yes
        npm install --prefer-offline "{package}"
        unset HOOKPROOF_BINARY
        node --test retry.test.mjs
        node --eval 'require("hookproof").Hookproof.open()'
        npx --no hookproof {AUDIT_ARGUMENTS}
    """)


def test_npm_package_is_publishable_and_works(run_shell, project):
    archive = run_shell('npm pack --silent "$SOURCE/proto/node"').strip()
    run_shell('git -C "$SOURCE" diff --exit-code')
    run_node_readme_test(run_shell, project, f"./{archive}")
    installed = project / "node_modules/hookproof"
    manifest = json.loads((installed / "package.json").read_text())
    platform = run_shell("node --print 'process.platform + \" \" + process.arch'").split()
    assert "prepare" not in manifest["scripts"]
    assert manifest["os"] + manifest["cpu"] == platform
    for name in LICENSE_FILES:
        assert (installed / name).read_bytes() == (ROOT / name).read_bytes()
    # With --offline, the dry run does not ask the registry for the package's versions.
    assert "+ hookproof@" in run_shell(
        f"npm publish --dry-run --offline --loglevel error ./{archive}"
    )


@release_only
def test_node_kit_installs_from_git(run_shell, project):
    # npm loses the path when it resolves anything but a full commit hash.
    commit = run_shell('git -C "$SOURCE" rev-parse HEAD').strip()
    run_node_readme_test(run_shell, project, f"git+file://$SOURCE#{commit}::path:proto/node")


def test_kits_have_same_version_as_command(run_shell):
    version = run_shell('"$HOOKPROOF_BIN_DIR/hookproof" --version').split()[1]
    assert json.loads((ROOT / "proto/node/package.json").read_text())["version"] == version
    assert f'\nversion = "{version}"\n' in (ROOT / "proto/python/pyproject.toml").read_text()
