//! Locates the workspace's binaries, and builds the commands that run them.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
    sync::OnceLock,
};

use tokio::process::Command;

static BINARY_DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

/// Selects other binaries than the workspace's, such as a release's. Call it before any is run.
pub fn set_binary_directory(directory: PathBuf) {
    BINARY_DIRECTORY.set(directory).expect("no binary has been located yet");
}

fn find_binary_directory() -> PathBuf {
    if let Some(directory) = env::var_os("HOOKPROOF_BIN_DIR") {
        return directory.into();
    }
    // Cargo builds a package's binaries only for that package's own tests.
    let artifacts = run_cargo_build(&["--bins"]);
    let executable = artifacts.iter().find_map(|artifact| artifact["executable"].as_str());
    let executable = Path::new(executable.expect("cargo reports an executable"));
    executable.parent().expect("the path is absolute").into()
}

/// Builds this package's example `name`, and returns the path of its output file.
pub fn build_example(name: &str) -> PathBuf {
    let artifacts = run_cargo_build(&["--example", name]);
    let artifact = artifacts.iter().find(|artifact| artifact["target"]["name"] == name);
    let path = artifact.and_then(|artifact| artifact["filenames"][0].as_str());
    path.expect("cargo reports the example's output file").into()
}

/// Builds `targets`, and returns Cargo's JSON messages. They are the only reliable source of
/// output paths, because the layout of `target/` is not stable.
fn run_cargo_build(targets: &[&str]) -> Vec<serde_json::Value> {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo
        .args(["build", "--quiet", "--workspace"])
        .args(targets)
        .arg("--message-format=json-render-diagnostics")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit());
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    // Build scripts watch these variables, and would rerun for the values that Cargo set for
    // this test process.
    for name in list_variables(&["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_", "OUT_DIR"]) {
        cargo.env_remove(name);
    }
    let output = cargo.output().expect("cargo is installed");
    assert!(output.status.success(), "cargo failed to build {targets:?}");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .collect::<Result<_, _>>()
        .expect("cargo prints JSON")
}

/// Lists the environment variables whose names start with one of `prefixes`.
fn list_variables(prefixes: &[&str]) -> Vec<OsString> {
    env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)))
        .collect()
}

/// Returns the path of the workspace binary `name`, which is built on first use.
pub fn get_binary_path(name: &str) -> PathBuf {
    BINARY_DIRECTORY.get_or_init(find_binary_directory).join(name)
}

/// Builds a command for the workspace binary `name` that inherits no Hookproof, libpq,
/// logging or telemetry variable.
pub fn build_command(name: &str) -> Command {
    let mut command = Command::new(get_binary_path(name));
    for variable in list_variables(&["HOOKPROOF_", "OTEL_", "PG", "RUST_LOG"]) {
        command.env_remove(variable);
    }
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// The sender listens on a free port and may deliver to loopback. Flags override these settings.
pub fn build_sender_command(data_directory: &Path) -> Command {
    let mut command = build_command("hookproof-sender");
    command.env("HOOKPROOF_SENDER_LISTEN", "127.0.0.1:0");
    command.env("HOOKPROOF_SENDER_ALLOW_NET", "loopback");
    command.env("HOOKPROOF_SENDER_DATA_DIR", data_directory);
    command
}

/// The verifier listens on free ports. Flags override these settings.
pub fn build_verifier_command() -> Command {
    let mut command = build_command("hookproof-verifier");
    command.env("HOOKPROOF_VERIFIER_LISTEN", "127.0.0.1:0");
    command.env("HOOKPROOF_VERIFIER_HTTP_LISTEN", "127.0.0.1:0");
    command
}

/// Runs the program, arguments and environment of `command` under `sh`, after `prefix`
/// (for example `ulimit -n 1024; exec`).
pub fn wrap_in_shell(prefix: &str, command: &Command) -> Command {
    let command = command.as_std();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{prefix} \"$@\""), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell
}
