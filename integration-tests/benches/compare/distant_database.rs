//! Write rates on a PostgreSQL server that is behind a proxy which adds latency.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hookproof_integration_tests::{
    LatencyProxy, postgres::PostgresServer, sender::*, sink::Sink, with_timeout,
};
use hookproof_proto::v1;

use crate::statistics::{print_comparison, print_measurement};

const WARM_UP_TIME: Duration = Duration::from_secs(1);
const MEASUREMENT_TIME: Duration = Duration::from_secs(4);
const TENANT_COUNT: usize = 256;

/// Senders on a schema of their own, in which each of `TENANT_COUNT` tenants has one endpoint.
struct Cluster {
    senders: Vec<SenderFixture>,
    sink: Sink,
    _proxy: LatencyProxy,
}

impl Cluster {
    async fn start(server: &PostgresServer, sender_count: usize, round_trip_ms: u64) -> Self {
        let proxy = LatencyProxy::start(server.port, Duration::from_millis(round_trip_ms));
        let storage = Storage::create_schema(&server.build_url(proxy.port)).await;
        let start_sender = |_| SenderFixture::with_storage(storage.clone(), &[]);
        let (senders, sink) =
            (join_all((0..sender_count).map(start_sender)).await, Sink::start(None));
        let put_endpoint = async |tenant: usize| {
            let (tenant, url) = (tenant.to_string(), sink.url.clone());
            let endpoint = v1::Endpoint { tenant, id: "a".into(), url, ..Default::default() };
            senders[0].put_endpoint(endpoint).await.expect("PutEndpoint succeeds");
        };
        join_all((0..TENANT_COUNT).map(put_endpoint)).await;
        Self { senders, sink, _proxy: proxy }
    }

    /// Each sender gets `caller_count` callers, which repeat `call` with their own number. Returns
    /// the deliveries a second, from the first call to the last arrival.
    async fn measure_rate(
        &self,
        caller_count: usize,
        call: impl AsyncFn(&SenderFixture, usize),
    ) -> f64 {
        let run_callers = async |duration| {
            let started_at = Instant::now();
            let run_caller = async |caller: usize| {
                let mut call_count = 0;
                while started_at.elapsed() < duration {
                    call(&self.senders[caller / caller_count], caller).await;
                    call_count += 1;
                }
                call_count
            };
            let counts = join_all((0..self.senders.len() * caller_count).map(run_caller)).await;
            let call_count: usize = counts.into_iter().sum();
            with_timeout("the last arrival", self.sink.wait_for_successes(call_count)).await;
            assert_eq!(self.sink.take_timings().spans.len(), call_count, "a delivery was repeated");
            call_count as f64 / started_at.elapsed().as_secs_f64()
        };
        run_callers(WARM_UP_TIME).await;
        run_callers(MEASUREMENT_TIME).await
    }
}

async fn publish_event(sender: &SenderFixture, tenant: usize) {
    let (tenant, event_type, payload) = (tenant.to_string(), "invoice.paid".into(), "{}".into());
    sender
        .publish_event(v1::PublishRequest { tenant, event_type, payload, ..Default::default() })
        .await;
}

async fn measure_sender_counts(server: &PostgresServer) {
    let single_rate = Cluster::start(server, 1, 10).await.measure_rate(16, publish_event).await;
    let verdict = if single_rate > 150.0 { "met" } else { "MISSED" };
    print_measurement(
        "10 ms away, 16 publishers, one sender",
        single_rate,
        &format!("/s, goal 150 {verdict}"),
    );
    let cluster = Cluster::start(server, 4, 10).await;
    let print_rate = |description, rate, goal| {
        print_comparison(description, "/s", rate, ("one sender", single_rate), goal);
    };
    let rate = cluster.measure_rate(16, publish_event).await;
    print_rate("four senders, each with its own tenants", rate, Some(3.0));
    let publish_anywhere =
        async |sender: &_, _| publish_event(sender, fastrand::usize(..TENANT_COUNT)).await;
    print_rate(
        "four senders, random tenants",
        cluster.measure_rate(16, publish_anywhere).await,
        None,
    );
    let publish_to_one = async |sender: &_, _| publish_event(sender, 0).await;
    print_rate("four senders, one endpoint", cluster.measure_rate(16, publish_to_one).await, None);
    let (tenant, url) = ("0".into(), cluster.sink.url.clone());
    let limited = v1::Endpoint {
        tenant,
        id: "a".into(),
        url,
        max_in_flight: Some(1000),
        ..Default::default()
    };
    cluster.senders[0].put_endpoint(limited).await.expect("PutEndpoint succeeds");
    let rate = cluster.measure_rate(16, publish_to_one).await;
    print_rate("four senders, one endpoint with max_in_flight", rate, None);
}

async fn measure_call_kinds(server: &PostgresServer) {
    const CALLER_COUNT: usize = 200;
    let cluster = Cluster::start(server, 1, 5).await;
    let enqueue = async |sender: &SenderFixture, ordering_key| {
        let request = build_request(&cluster.sink.url, build_policy(1, 1));
        sender.enqueue(v1::EnqueueRequest { ordering_key, ..request }).await;
    };
    let plain_rate = cluster
        .measure_rate(CALLER_COUNT, async |sender, _| enqueue(sender, String::new()).await)
        .await;
    print_measurement("5 ms away, 200 callers, Enqueue", plain_rate, "/s");
    let enqueue_in_order =
        async |sender: &_, caller: usize| enqueue(sender, caller.to_string()).await;
    for (description, rate) in [
        (
            "Enqueue, an ordering key for each caller",
            cluster.measure_rate(CALLER_COUNT, enqueue_in_order).await,
        ),
        (
            "Publish, a tenant for each caller",
            cluster.measure_rate(CALLER_COUNT, publish_event).await,
        ),
    ] {
        print_comparison(description, "/s", rate, ("Enqueue", plain_rate), Some(0.5));
    }
}

pub async fn measure_distant_database() {
    let server = PostgresServer::start(None);
    measure_sender_counts(&server).await;
    measure_call_kinds(&server).await;
}
