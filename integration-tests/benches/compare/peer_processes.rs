//! Starts the peers, and the producers that both sides of a comparison use.

use std::{path::Path, process::Stdio};

use hookproof_integration_tests::{Process, find_free_port};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::producer::Workload;

pub fn get_peers_directory() -> &'static Path {
    concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/peers").as_ref()
}

pub fn build_http_client() -> reqwest::Client {
    hookproof_runtime::tls::configure_http_client(hookproof_runtime::tls::build_rootless_config())
        .build()
        .expect("a client")
}

/// A Redis that syncs each write before it replies.
pub struct RedisServer {
    pub port: String,
    pub child: Child,
    _directory: TempDir,
}

impl RedisServer {
    /// `preload` is the value of `LD_PRELOAD`.
    pub fn start(preload: Option<&Path>) -> Self {
        let directory = tempfile::tempdir().expect("the temporary directory is writable");
        let port = find_free_port().to_string();
        let child = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &port, "--save", ""])
            .args(["--appendonly", "yes", "--appendfsync", "always"])
            // A rewrite of the log would slow the runs that it overlaps.
            .args(["--auto-aof-rewrite-percentage", "0"])
            .envs(preload.map(|path| ("LD_PRELOAD", path)))
            .current_dir(&directory)
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .expect("redis-server is installed");
        Self { port, child, _directory: directory }
    }
}

/// Starts `peers/queue.mjs` or `peers/producer.py`, which document their arguments.
pub async fn start_script(name: &str, arguments: [&str; 3]) -> Process {
    let interpreter = if name.ends_with(".py") { "python3" } else { "node" };
    Process::start(Command::new(interpreter).arg(get_peers_directory().join(name)).args(arguments))
        .await
}

/// Returns once the script in `producer` has enqueued `workload`.
pub async fn post_workload(producer: &Process, workload: &Workload) {
    let job = serde_json::json!({
        "url": workload.urls[0],
        "total": workload.delivery_count,
        "batch": workload.batch_size,
        "producers": workload.producers,
        "rate": workload.rate,
    });
    let url = format!("http://127.0.0.1:{}", producer.ready_line["port"]);
    let response = build_http_client().post(url).body(job.to_string()).send().await;
    response.expect("the producer runs").error_for_status().expect("the producer succeeds");
}
