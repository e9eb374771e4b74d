//! What a healthy destination keeps of its rate and latency beside unhealthy ones with a backlog.

use std::{net::TcpListener, time::Duration};

use hookproof_integration_tests::{
    NameServer, Receiver, postgres::PostgresServer, sender::*, sink::Sink,
};
use hookproof_proto::v1;

use crate::{
    producer::{Workload, build_payload_generator, collect_timings, enqueue_workload},
    statistics::*,
};

const KIB: usize = 1024;
/// Unhealthy destinations are spread over at most this many ports.
const MAX_HOSTS: usize = 1000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Accepts connections, and never reads from them.
    Hanging,
    /// Responds with 200 after 3 s.
    Slow,
    /// Responds with 500 at once.
    Failing,
    /// Its name server never responds.
    Unresolved,
}

#[derive(Clone, Copy)]
struct Neighbours {
    fault: Fault,
    host_count: usize,
    destination_count: usize,
    delivery_count: usize,
    payload_size: usize,
}

fn list_scenarios() -> Vec<Neighbours> {
    let rows = [
        (Fault::Hanging, 1, 25, 7500, KIB),
        (Fault::Hanging, MAX_HOSTS, 1000, 20_000, KIB),
        (Fault::Hanging, 1, 50_000, 50_000, KIB),
        (Fault::Hanging, 100, 100, 400, 1024 * KIB),
        (Fault::Hanging, 4, 4, 8, 32 * 1024 * KIB),
        (Fault::Slow, 25, 25, 30_000, KIB),
        (Fault::Slow, MAX_HOSTS, 1000, 30_000, KIB),
        (Fault::Failing, 25, 25, 30_000, KIB),
        (Fault::Failing, MAX_HOSTS, 10_000, 30_000, KIB),
        (Fault::Unresolved, 10, 10, 3000, KIB),
        (Fault::Unresolved, 10_000, 10_000, 20_000, KIB),
    ];
    let to_neighbours = |(fault, host_count, destination_count, delivery_count, payload_size)| {
        Neighbours { fault, host_count, destination_count, delivery_count, payload_size }
    };
    rows.map(to_neighbours).into()
}

/// Returns the base URL of one unhealthy host, and what keeps it listening.
fn start_host(fault: Fault, index: usize) -> (String, Box<dyn Send>) {
    let from_receiver =
        |receiver: Receiver| (receiver.url.clone(), Box::new(receiver) as Box<dyn Send>);
    match fault {
        Fault::Hanging => {
            let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
            let address = listener.local_addr().expect("the listener is bound");
            (format!("http://{address}"), Box::new(listener))
        }
        Fault::Slow => from_receiver(Receiver::with_latency(Duration::from_secs(3)).0),
        Fault::Failing => from_receiver(Receiver::with_status(500)),
        Fault::Unresolved => (format!("http://host{index}.silent.test"), Box::new(())),
    }
}

/// Uses the default policy and no tenant label, so that only their health sets them apart.
async fn enqueue_backlog(sender: &SenderFixture, neighbours: Neighbours) -> Vec<Box<dyn Send>> {
    let Neighbours { fault, host_count, destination_count, delivery_count, payload_size } =
        neighbours;
    let (urls, hosts): (Vec<_>, Vec<_>) =
        (0..host_count).map(|index| start_host(fault, index)).unzip();
    let generate_payload = build_payload_generator(delivery_count, payload_size);
    let batch_size = (1024 * KIB / payload_size).max(1);
    for first_index in (0..delivery_count).step_by(batch_size) {
        let indexes = first_index..delivery_count.min(first_index + batch_size);
        let requests = indexes.map(|index| v1::EnqueueRequest {
            url: format!("{}/{}", urls[index % host_count], index % destination_count),
            payload: generate_payload(index),
            ..Default::default()
        });
        sender.enqueue_batch(requests).await;
    }
    hosts
}

/// Returns the healthy destination's rate if it takes 200 ms, its rate if it responds at once,
/// its p99 latency at 200 a second, and the sender's peak memory.
async fn measure_healthy_destination(storage: Storage, neighbours: Option<Neighbours>) -> [f64; 4] {
    let name_server = NameServer::start().await;
    let sender = SenderFixture::with_storage(storage, &[&name_server.flag, "--log=error"]).await;
    let _hosts = match neighbours {
        Some(neighbours) => enqueue_backlog(&sender, neighbours).await,
        None => Vec::new(),
    };
    let sink = Sink::start(None);
    let run_workload = async |path: &str, delivery_count, rate| {
        let url = format!("{}{path}", sink.url.replace("127.0.0.1", "healthy.test"));
        let workload = Workload { delivery_count, rate, ..Workload::for_url(url) };
        collect_timings(&sink, delivery_count, enqueue_workload(&sender, &workload)).await
    };
    [
        compute_rate(&run_workload("/slow", 1920, None).await),
        compute_rate(&run_workload("/", 20_000, None).await),
        compute_percentile(list_latencies_ms(&run_workload("/", 1000, Some(200.0)).await), 99),
        sender.process.read_memory_mib("VmHWM"),
    ]
}

async fn measure_isolation(mut create_storage: impl AsyncFnMut() -> Storage) {
    let print_row = |name: &str,
                     [slow_rate, fast_rate, p99_ms, peak_mib]: [f64; 4],
                     unloaded: [f64; 4]| {
        let [slow_percent, fast_percent] =
            [slow_rate / unloaded[0], fast_rate / unloaded[1]].map(|ratio| ratio * 100.0);
        println!(
            "  {name:<50} 200 ms: {slow_rate:4.0}/s {slow_percent:3.0}%   at once: {fast_rate:5.0}/s \
             {fast_percent:3.0}%   p99: {p99_ms:5.1} ms {:4.1}x   peak: {peak_mib:3.0} MiB",
            p99_ms / unloaded[2]
        );
    };
    let mut unloaded_runs = Vec::new();
    for _ in 0..3 {
        unloaded_runs.push(measure_healthy_destination(create_storage().await, None).await);
    }
    let unloaded = [0, 1, 2, 3]
        .map(|index| compute_median(unloaded_runs.iter().map(|run| run[index]).collect()));
    print_row("Alone (median of three)", unloaded, unloaded);
    for neighbours in list_scenarios() {
        let Neighbours { fault, host_count, destination_count, payload_size, .. } = neighbours;
        let name = format!(
            "{fault:?}: {destination_count} URLs on {host_count} hosts, {} KiB",
            payload_size / KIB
        );
        let result = measure_healthy_destination(create_storage().await, Some(neighbours)).await;
        print_row(&name, result, unloaded);
    }
}

pub async fn measure_isolation_on_sled() {
    measure_isolation(async || Storage::new_sled()).await;
}

pub async fn measure_isolation_on_postgres() {
    let server = PostgresServer::start(None);
    measure_isolation(async || Storage::create_schema(&server.url).await).await;
}
