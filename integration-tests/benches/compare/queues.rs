//! The sender against senders built on a job queue, with Node producers on both sides.

use hookproof_integration_tests::{
    Process,
    postgres::PostgresServer,
    sender::{SenderFixture, Storage},
    sink::{Sink, Timings},
};

use crate::{
    peer_processes::{RedisServer, post_workload, start_script},
    producer::{Workload, collect_timings},
    statistics::*,
};

/// Hookproof and one peer. Their runs alternate, so that changes in machine load affect both
/// equally.
struct Comparison {
    sink: Sink,
    sender: SenderFixture,
    name: &'static str,
    worker: Process,
    producer: Process,
    peer_producer: Process,
}

impl Comparison {
    async fn new(storage: Storage, name: &'static str, connection: &str) -> Self {
        let start_peer =
            async |role| start_script("queue.mjs", [&name.to_lowercase(), connection, role]).await;
        let worker = start_peer("worker").await;
        let peer_producer = start_peer("producer").await;
        let sender = SenderFixture::with_storage(storage, &[]).await;
        let address = sender.process.get_address("grpc");
        let producer = start_script("queue.mjs", ["hookproof", address, "producer"]).await;
        Self { sink: Sink::start(None), sender, name, worker, producer, peer_producer }
    }

    async fn run_workload(&self, workload: &Workload) -> [Timings; 2] {
        let run_producer = |producer| {
            collect_timings(&self.sink, workload.delivery_count, post_workload(producer, workload))
        };
        [run_producer(&self.producer).await, run_producer(&self.peer_producer).await]
    }

    async fn compare_throughput(&self, batch_size: usize, goal: Option<f64>) {
        let workload = Workload { batch_size, ..Workload::for_url(self.sink.url.clone()) };
        let mut rates = Vec::new();
        let mut peer_rates = Vec::new();
        // The first run is discarded, because it warms up the JIT compiler of the peer.
        self.run_workload(&workload).await;
        for _ in 0..RUN_COUNT {
            let [timings, peer_timings] = self.run_workload(&workload).await;
            rates.push(compute_rate(&timings));
            peer_rates.push(compute_rate(&peer_timings));
        }
        print_comparison(
            &format!("durable deliveries, {batch_size} per call"),
            "/s",
            compute_median(rates),
            (self.name, compute_median(peer_rates)),
            goal,
        );
    }

    async fn measure_latencies(&self, path: &str) -> [Vec<f64>; 2] {
        let workload = Workload {
            delivery_count: 2000,
            rate: Some(200.0),
            ..Workload::for_url(format!("{}{path}", self.sink.url))
        };
        self.run_workload(&workload).await.each_ref().map(list_latencies_ms)
    }

    /// `peer_delay_ms` is the peer's planned retry delay, which not every peer can set to one
    /// second.
    async fn compare_retry_lateness(&self, peer_delay_ms: f64, goal: Option<f64>) {
        let [latency_ms, peer_latency_ms] = self.measure_latencies("/retry").await;
        let early_count = latency_ms.iter().filter(|delay| **delay < 1000.0).count();
        let lateness = compute_percentile(latency_ms, 99) - 1000.0;
        let peer_lateness = compute_percentile(peer_latency_ms, 99) - peer_delay_ms;
        print_comparison(
            &format!("lateness of a retry at 200/s, p99 ({early_count} early)"),
            "ms",
            lateness,
            (self.name, peer_lateness),
            goal,
        );
    }
}

pub async fn compare_with_bullmq() {
    let redis = RedisServer::start(None);
    let comparison = Comparison::new(Storage::new_sled(), "BullMQ", &redis.port).await;
    let peer_memory_mib = read_pss_mib(comparison.worker.get_pid())
        + read_pss_mib(redis.child.id().expect("the process runs"));
    print_comparison(
        "idle memory (PSS)",
        "MiB",
        read_pss_mib(comparison.sender.process.get_pid()),
        ("BullMQ with Redis", peer_memory_mib),
        Some(3.0),
    );
    comparison.compare_throughput(1, Some(2.0)).await;
    comparison.compare_throughput(500, Some(4.0)).await;
    comparison.compare_retry_lateness(1000.0, Some(20.0)).await;
    let [latency_ms, peer_latency_ms] = comparison.measure_latencies("/").await.map(compute_median);
    print_comparison(
        "enqueue to arrival at 200/s, p50",
        "ms",
        latency_ms,
        (comparison.name, peer_latency_ms),
        Some(2.0),
    );
}

async fn start_postgres_comparison() -> (PostgresServer, Comparison) {
    let server = PostgresServer::start(None);
    let comparison =
        Comparison::new(Storage::Postgres(server.url.clone()), "graphile-worker", &server.url)
            .await;
    (server, comparison)
}

pub async fn compare_with_graphile_worker() {
    let (_server, comparison) = start_postgres_comparison().await;
    comparison.compare_throughput(1, Some(5.0)).await;
    comparison.compare_throughput(500, None).await;
}

pub async fn compare_retries_on_postgres() {
    let (_server, comparison) = start_postgres_comparison().await;
    comparison.compare_retry_lateness(std::f64::consts::E * 1000.0, None).await;
}
