//! The live page in a browser, and what an open page costs the recording of requests.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hookproof_integration_tests::{Process, build_verifier_command};
use hookproof_proto::v1;
use tokio::{process::Command, time::sleep};

use crate::{peer_processes::build_http_client, receivers::run_wrk, statistics::*};

const BROWSER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/live_page.mjs");
const CONCURRENT_REQUESTS: usize = 32;
/// One event in this many is a dead letter.
const DEAD_LETTER_INTERVAL: usize = 1000;
/// The shortest interval of the page's script.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const RECORDING_SECONDS: u32 = 3;
const RECORDING_RUN_COUNT: usize = 3;

pub async fn measure_live_page() {
    let mut table = ResultTable::default();
    for (name, inbox_count, event_count) in
        [("100 events", 1, 100), ("100000 events", 1, 100_000), ("10000 inboxes", 10_000, 100_000)]
    {
        table.add_column(name);
        let verifier = start_verifier().await;
        record_events(&verifier, inbox_count, event_count).await;
        let mut browser = Command::new("node");
        browser.args([BROWSER_SCRIPT, verifier.get_address("page"), &event_count.to_string()]);
        let output = browser.output().await.expect("node is installed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let timings: Vec<(String, f64)> =
            serde_json::from_slice(&output.stdout).expect("the script prints JSON");
        for (description, milliseconds) in timings {
            table.set_cell(&format!("In Chromium: {description}"), milliseconds);
        }
    }
    table.print_table();

    let (mut open_rates, mut closed_rates) = (Vec::new(), Vec::new());
    for _ in 0..RECORDING_RUN_COUNT {
        open_rates.push(measure_recording_rate(true).await);
        closed_rates.push(measure_recording_rate(false).await);
    }
    let baseline = ("no page", compute_median(closed_rates));
    let description = "requests recorded while a list is updated";
    print_comparison(description, "/s", compute_median(open_rates), baseline, None);
}

async fn start_verifier() -> Process {
    Process::start(build_verifier_command().args(["--page-listen", "127.0.0.1:0"])).await
}

/// Records the events `evt_0`, `evt_1` and so on, in turn in the inboxes `inbox-0`, `inbox-1`, ….
async fn record_events(verifier: &Process, inbox_count: usize, event_count: usize) {
    let connection = &verifier.connect();
    let create_inbox = async |index| {
        let request =
            v1::CreateInboxRequest { name: format!("inbox-{index}"), ..Default::default() };
        connection.verifier().create_inbox(request).await.expect("CreateInbox succeeds");
    };
    stream::iter(0..inbox_count).for_each_concurrent(CONCURRENT_REQUESTS, create_inbox).await;

    let http = &build_http_client();
    let record_event = async |index: usize| {
        let (inbox, event_id) = (format!("inbox-{}", index % inbox_count), format!("evt_{index}"));
        let url = format!("http://{}/inbox/{inbox}", verifier.get_address("http"));
        let request = http.post(url).header("x-event-id", &event_id).body(r#"{"type":"paid"}"#);
        request.send().await.expect("the verifier responds");
        if index.is_multiple_of(DEAD_LETTER_INTERVAL) {
            let outcome =
                v1::Outcome { state: v1::State::DeadLettered.into(), ..Default::default() };
            let request = v1::ReportOutcomeRequest { inbox, event_id, outcome: Some(outcome) };
            connection.verifier().report_outcome(request).await.expect("ReportOutcome succeeds");
        }
    };
    stream::iter(0..event_count).for_each_concurrent(CONCURRENT_REQUESTS, record_event).await;
}

async fn measure_recording_rate(is_page_open: bool) -> f64 {
    let verifier = start_verifier().await;
    record_events(&verifier, 1, 0).await;
    let url = format!("http://{}/inbox/inbox-0", verifier.get_address("http"));
    let http = build_http_client();
    let poll_page = async {
        loop {
            let response = http.get(verifier.get_address("page")).send().await;
            response.expect("the page responds").bytes().await.expect("the body is complete");
            sleep(POLL_INTERVAL).await;
        }
    };
    tokio::select! {
        report = run_wrk(&url, "e", RECORDING_SECONDS) => report.rate,
        rate = poll_page, if is_page_open => rate,
    }
}
