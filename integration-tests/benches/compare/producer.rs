//! Generates load from Rust. The scripts in `peers/` do the same from Node and Python.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use hookproof_integration_tests::{
    from_millis,
    sender::SenderFixture,
    sink::{Sink, Timings, read_monotonic_clock},
    with_timeout,
};
use hookproof_proto::v1;

#[derive(Clone)]
pub struct Workload {
    pub urls: Vec<String>,
    pub delivery_count: usize,
    pub batch_size: usize,
    pub producers: usize,
    /// Deliveries per second. `None` enqueues as fast as the sender accepts.
    pub rate: Option<f64>,
    pub size: usize,
    pub retry_after_ms: u64,
}

impl Workload {
    pub fn for_url(url: String) -> Self {
        Self {
            urls: vec![url],
            delivery_count: 20_000,
            batch_size: 1,
            producers: 64,
            rate: None,
            size: 1024,
            retry_after_ms: 1000,
        }
    }
}

pub fn generate_event_id(number: usize) -> String {
    format!("{number}-{}", read_monotonic_clock().as_nanos())
}

/// Each payload is a different slice of random text, which the sender cannot compress.
pub fn build_payload_generator(count: usize, size: usize) -> impl Fn(usize) -> Bytes + use<> {
    let text: Bytes = std::iter::repeat_with(|| fastrand::alphanumeric() as u8)
        .take(size * count.min((64 << 20) / size))
        .collect();
    move |number| text.slice(number * size % text.len()..).slice(..size)
}

pub const SECRET: &str = "whsec_YmVuY2htYXJrLXNlY3JldC1vZi0zMi1ieXRlcy4uLi4=";

pub fn build_request_template(workload: &Workload) -> v1::EnqueueRequest {
    let policy = v1::RetryPolicy {
        max_attempts: Some(50),
        schedule: from_millis(workload.retry_after_ms).into_iter().collect(),
        ..Default::default()
    };
    let signing = hookproof::signing("standard-webhooks", SECRET);
    v1::EnqueueRequest { policy: Some(policy), signing: Some(signing), ..Default::default() }
}

pub async fn enqueue_workload(sender: &SenderFixture, workload: &Workload) {
    let shared = Arc::new((
        workload.clone(),
        build_request_template(workload),
        build_payload_generator(workload.delivery_count, workload.size),
        AtomicUsize::new(0),
    ));
    let started_at = tokio::time::Instant::now();
    let mut producers = tokio::task::JoinSet::new();
    for _ in 0..workload.producers {
        let shared = shared.clone();
        let mut client = sender.client.clone();
        producers.spawn(async move {
            let (workload, template, payload, next) = &*shared;
            loop {
                let first = next.fetch_add(workload.batch_size, Ordering::Relaxed);
                if first >= workload.delivery_count {
                    break;
                }
                if let Some(rate) = workload.rate {
                    tokio::time::sleep_until(
                        started_at + Duration::from_secs_f64(first as f64 / rate),
                    )
                    .await;
                }
                let request = |number: usize| v1::EnqueueRequest {
                    url: workload.urls[number % workload.urls.len()].clone(),
                    event_id: generate_event_id(number),
                    payload: payload(number),
                    ..template.clone()
                };
                let deliveries = || (first..first + workload.batch_size).map(request).collect();
                match workload.batch_size {
                    1 => client.enqueue(request(first)).await.map(drop),
                    _ => client
                        .enqueue_batch(v1::EnqueueBatchRequest { deliveries: deliveries() })
                        .await
                        .map(drop),
                }
                .expect("the sender accepts it");
            }
        });
    }
    producers.join_all().await;
}

/// Runs `load`, and returns the sink's timings once `delivery_count` deliveries have arrived.
pub async fn collect_timings(
    sink: &Sink,
    delivery_count: usize,
    load: impl Future<Output = ()>,
) -> Timings {
    load.await;
    with_timeout("the last arrival", sink.wait_for_successes(delivery_count)).await;
    sink.take_timings()
}
