//! The time of one whole test through each kit.

use bytes::Bytes;
use hookproof::Hookproof;
use hookproof_integration_tests::{get_binary_path, sender::build_policy};
use hookproof_proto::v1;
use tokio::process::Command;

use crate::{shell::Daemons, statistics::*};

const WORKSPACE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// The name, interpreter and timing script of each kit that runs in another process.
pub const EXTERNAL_KITS: [[&str; 3]; 2] = [
    ["Python", "python3", "proto/python/bench/timing.py"],
    ["Node", "node", "proto/node/bench/timing.js"],
];

/// Median times in milliseconds.
pub struct KitTimings {
    pub test_ms: f64,
    /// Starting the daemons, one test, and stopping them.
    pub start_ms: f64,
}

/// Compares a process's first tests, and a suite that is long enough for a JIT compiler.
pub async fn compare_kits() {
    let payload = Bytes::from(vec![b'a'; 100]);
    for test_count in [CALL_COUNT, 1000] {
        let daemons = Daemons::start().await;
        let kit = &daemons.kit;
        let rust_ms =
            measure_median_ms(test_count, async || drop(run_kit_test(kit, &payload, 1).await))
                .await;
        let run_with_cleanup = async || {
            let (inbox, delivery) = run_kit_test(kit, &payload, 1).await;
            delivery.cancel().await.expect("Cancel succeeds");
            let request = v1::DeleteInboxRequest { inbox: inbox.name };
            kit.verifier().verifier().delete_inbox(request).await.expect("DeleteInbox succeeds");
        };
        let cleanup_ms = measure_median_ms(test_count, run_with_cleanup).await;
        daemons.stop().await;
        print_measurement(&format!("Rust, median of {test_count} tests"), rust_ms, "ms");
        print_measurement("Rust, with the other kits' cleanup calls", cleanup_ms, "ms");
        for [name, program, script] in EXTERNAL_KITS {
            let timings = time_external_kit(program, script, payload.len(), 1, test_count).await;
            let goal = (name == "Node").then_some(0.5);
            print_comparison(name, "ms", timings.test_ms, ("Rust", rust_ms), goal);
        }
    }
}

/// Creates an inbox, sends to it, and asserts the verdict.
pub async fn run_kit_test(
    kit: &Hookproof,
    payload: &Bytes,
    attempts: u32,
) -> (hookproof::Inbox, hookproof::Delivery) {
    let script = (1..attempts).map(|_| 500).chain([200]);
    let inbox = kit.inbox(script).await.expect("CreateInbox succeeds");
    let delivery = kit.send(&inbox, payload.clone()).retry(build_policy(0, attempts)).await;
    let delivery = delivery.expect("the sender accepts it");
    delivery.assert_delivered().await;
    (inbox, delivery)
}

pub async fn time_external_kit(
    program: &str,
    script: &str,
    size: usize,
    attempts: u32,
    test_count: usize,
) -> KitTimings {
    let mut timing = Command::new(program);
    timing.arg(script).args([size, attempts as usize, test_count].map(|number| number.to_string()));
    let output = timing
        .env("HOOKPROOF_BINARY", get_binary_path("hookproof"))
        .current_dir(WORKSPACE_DIRECTORY)
        .output()
        .await;
    let output = output.expect("the interpreter is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let timings: serde_json::Value = serde_json::from_slice(&output.stdout).expect("JSON");
    let read_timing = |name: &str| timings[name].as_f64().expect("a number");
    KitTimings { test_ms: read_timing("test"), start_ms: read_timing("start") }
}
