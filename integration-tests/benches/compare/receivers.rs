//! The verifier against the receivers that test suites use today.

use std::{process::Stdio, time::Duration};

use hookproof_integration_tests::{
    Process, build_command, build_verifier_command, find_free_port, sink::Sink, with_timeout,
};
use hookproof_proto::v1;
use tokio::process::{Child, Command};

use crate::{
    peer_processes::{build_http_client, get_peers_directory},
    statistics::*,
};

const MIN_RECORDED_REQUESTS: f64 = 100_000.0;
const WRK_DEFAULT_SECONDS: u32 = 10;

pub struct WrkReport {
    request_count: f64,
    pub rate: f64,
}

/// Posts for `seconds` with event ids that start with `prefix`.
pub async fn run_wrk(url: &str, prefix: &str, seconds: u32) -> WrkReport {
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", "-c64", &format!("-d{seconds}s"), "-s"])
        .arg(get_peers_directory().join("post.lua"))
        .args([url, "--", prefix]);
    let report = String::from_utf8(wrk.output().await.expect("wrk is installed").stdout)
        .expect("the value is UTF-8");
    assert!(!report.contains("Non-2xx"), "{report}");
    let find_number = |select_text: fn(&str) -> Option<&str>| {
        report.lines().find_map(|line| select_text(line)?.trim().parse().ok()).expect("a number")
    };
    WrkReport {
        request_count: find_number(|line| Some(line.split_once(" requests in ")?.0)),
        rate: find_number(|line| line.strip_prefix("Requests/sec:")),
    }
}

/// Returns the requests per second, and per second of CPU time of `process`.
async fn measure_rates(process: &Process, url: &str, seconds: u32) -> (f64, f64) {
    let initial_cpu_seconds = read_cpu_seconds(process.get_pid());
    let report = run_wrk(url, "e", seconds).await;
    let cpu_seconds = read_cpu_seconds(process.get_pid()) - initial_cpu_seconds;
    (report.rate, report.request_count / cpu_seconds)
}

/// Reads the user and system time of all threads of a process.
fn read_cpu_seconds(pid: u32) -> f64 {
    /// Linux reports these times in hundredths of a second on every architecture in use.
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("/proc is mounted");
    let (_, fields) = stat.rsplit_once(") ").expect("the name is in parentheses");
    let ticks = fields.split(' ').skip(11).take(2).map(str::parse::<f64>);
    ticks.sum::<Result<f64, _>>().expect("utime and stime are numbers") / TICKS_PER_SECOND
}

/// Records at least 100,000 requests, the first of them as event `0-1`.
async fn record_requests(url: &str) -> f64 {
    let mut count = 0.0;
    let mut second = 0;
    while count < MIN_RECORDED_REQUESTS {
        count += run_wrk(url, &format!("{second}-"), 1).await.request_count;
        second += 1;
    }
    count
}

async fn start_verifier() -> (Process, v1::CreateInboxResponse) {
    let process = Process::start(&mut build_verifier_command()).await;
    let inbox = process
        .connect()
        .verifier()
        .create_inbox(v1::CreateInboxRequest::default())
        .await
        .expect("CreateInbox succeeds");
    (process, inbox.into_inner())
}

async fn start_wiremock() -> (Child, String) {
    let jars =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/node_modules/wiremock/build"))
            .expect("WireMock is installed");
    let jar = jars
        .flatten()
        .map(|entry| entry.path())
        .find(|path| path.extension().is_some_and(|extension| extension == "jar"));
    let port = find_free_port().to_string();
    let mut java = Command::new("java");
    java.arg("-jar").arg(jar.expect("the jar exists")).args([
        "--port",
        &port,
        "--bind-address",
        "127.0.0.1",
        "--disable-request-logging",
    ]);
    let child = java
        .current_dir(std::env::temp_dir())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn();
    let url = format!("http://127.0.0.1:{port}");
    let http = build_http_client();
    let stub = || {
        http.post(format!("{url}/__admin/mappings"))
            .body(r#"{"request":{"method":"POST"},"response":{"status":200}}"#)
            .send()
    };
    // WireMock prints no line that reliably means it is listening, so poll it.
    with_timeout("WireMock to start", async {
        while stub().await.is_err() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
    (child.expect("java is installed"), url)
}

/// Each run has a new process. Returns the verifier's rate.
async fn compare_with_node(seconds: u32) -> f64 {
    let mut rates = Vec::new();
    let mut peer_rates = Vec::new();
    let mut baseline_rates = Vec::new();
    for _ in 0..RUN_COUNT {
        let node =
            Process::start(Command::new("node").arg(get_peers_directory().join("recorder.mjs")))
                .await;
        let url = format!("http://127.0.0.1:{}/", node.ready_line["port"]);
        peer_rates.push(measure_rates(&node, &url, seconds).await);
        drop(node);
        let (verifier, inbox) = start_verifier().await;
        rates.push(measure_rates(&verifier, &inbox.url, seconds).await);
        baseline_rates.push(run_wrk(&Sink::start(None).url, "e", seconds).await.rate);
    }
    let [(rate, cpu_rate), (peer_rate, peer_cpu_rate)] = [rates, peer_rates].map(|pairs| {
        let (rates, cpu_rates) = pairs.into_iter().unzip();
        (compute_median(rates), compute_median(cpu_rates))
    });
    let description = format!("requests recorded, over {seconds} s");
    print_comparison(&description, "/s", rate, ("node:http", peer_rate), None);
    // wrk shares the cores and limits the rate, so the goal applies to CPU time.
    let description = "the same, for each second of the server's CPU time";
    print_comparison(description, "/s", cpu_rate, ("node:http", peer_cpu_rate), Some(2.0));
    print_measurement(
        "the same load on hyper alone, keeping no request",
        compute_median(baseline_rates),
        "/s",
    );
    rate
}

pub async fn compare_receivers() {
    compare_with_node(WRK_DEFAULT_SECONDS).await;
    // A short run is dominated by page faults on newly allocated memory.
    let rate = compare_with_node(3).await;

    let (process, inbox) = start_verifier().await;
    let count = record_requests(&inbox.url).await;
    let mut client = process.connect().verifier();
    let request = v1::ListAttemptsRequest {
        inbox: inbox.name,
        event_id: "0-50".into(),
        ..Default::default()
    };
    let lookup_ms = measure_median_ms(101, async || {
        assert_eq!(
            client
                .list_attempts(request.clone())
                .await
                .expect("the list call succeeds")
                .get_ref()
                .attempts
                .len(),
            1
        )
    })
    .await;
    let (mock, url) = start_wiremock().await;
    let peer_count = record_requests(&url).await;
    let search = r#"{"headers":{"x-event-id":{"equalTo":"0-50"}}}"#;
    let find = async || {
        build_http_client()
            .post(format!("{url}/__admin/requests/find"))
            .body(search)
            .send()
            .await?
            .text()
            .await
    };
    let peer_lookup_ms = measure_median_ms(11, async || {
        assert!(find().await.expect("the server responds").contains("0-50"))
    })
    .await;
    print_comparison(
        &format!("one event among {count:.0} (WireMock: {peer_count:.0})"),
        "ms",
        lookup_ms,
        ("WireMock", peer_lookup_ms),
        Some(100.0),
    );
    print_comparison(
        "requests recorded, over 3 s",
        "/s",
        rate,
        ("WireMock", run_wrk(&url, "e", 3).await.rate),
        None,
    );
    drop(mock);

    let mut running = Vec::new();
    let startup_ms = measure_median_ms(11, async || {
        running.push(Process::start(build_command("hookproof").arg("up")).await)
    })
    .await;
    for process in &mut running {
        process.terminate().await;
    }
    print_comparison(
        "`hookproof up` until ready",
        "ms",
        startup_ms,
        ("WireMock", measure_median_ms(RUN_COUNT, async || drop(start_wiremock().await)).await),
        Some(20.0),
    );
}
