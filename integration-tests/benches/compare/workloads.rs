//! The sender's throughput under varied workloads.

use futures_util::{StreamExt, stream};
use hookproof_integration_tests::{
    Certificate, Process, build_verifier_command, sender::*, sink::Sink,
};
use hookproof_proto::v1;

use crate::{
    producer::{
        Workload, build_payload_generator, collect_timings, enqueue_workload, generate_event_id,
    },
    statistics::*,
};

async fn measure_throughput(
    description: &str,
    sender: &SenderFixture,
    sink: &Sink,
    workload: Workload,
) {
    let mut rates = Vec::new();
    for _ in 0..3 {
        rates.push(compute_rate(
            &collect_timings(sink, workload.delivery_count, enqueue_workload(sender, &workload))
                .await,
        ));
    }
    print_measurement(description, compute_median(rates), "/s");
}

pub async fn measure_workloads() {
    let certificate = Certificate::generate_for_loopback();
    let sink = Sink::start(None);
    let sender = &SenderFixture::with_storage(
        Storage::new_sled(),
        &["--ca-file", certificate.ca.to_str().expect("the value is UTF-8")],
    )
    .await;
    let build_workload = |path: &str| Workload::for_url(format!("{}{path}", sink.url));
    measure_throughput("1 KiB, one per call", sender, &sink, build_workload("/")).await;
    measure_throughput(
        "1 KiB, 500 per call",
        sender,
        &sink,
        Workload { batch_size: 500, ..build_workload("/") },
    )
    .await;
    measure_throughput("100 B", sender, &sink, Workload { size: 100, ..build_workload("/") }).await;
    measure_throughput(
        "64 KiB",
        sender,
        &sink,
        Workload { size: 64 << 10, delivery_count: 2000, ..build_workload("/") },
    )
    .await;
    measure_throughput(
        "8 MiB",
        sender,
        &sink,
        Workload { size: 8 << 20, delivery_count: 16, ..build_workload("/") },
    )
    .await;
    measure_throughput(
        "https",
        sender,
        &sink,
        Workload::for_url(sink.open_port(Some(&certificate))),
    )
    .await;
    measure_throughput(
        "half of all attempts fail, 1 ms apart",
        sender,
        &sink,
        Workload { retry_after_ms: 1, ..build_workload("/half") },
    )
    .await;
    measure_throughput(
        "one receiver that takes 200 ms",
        sender,
        &sink,
        Workload { delivery_count: 1280, ..build_workload("/slow") },
    )
    .await;
    let urls: Vec<_> = (0..5000).map(|_| sink.open_port(None)).collect();
    measure_throughput(
        "5,000 hosts",
        sender,
        &sink,
        Workload { urls: urls.clone(), ..build_workload("/") },
    )
    .await;
    let slow_urls = urls[..100].iter().map(|url| format!("{url}/slow")).collect();
    measure_throughput(
        "100 receivers that take 200 ms",
        sender,
        &sink,
        Workload { urls: slow_urls, ..build_workload("/") },
    )
    .await;

    let subscribe = |number| {
        sender.watch_deliveries(
            Some(v1::DeliveryFilter {
                event_id: format!("awaited-{number}"),
                ..Default::default()
            }),
            "",
        )
    };
    let mut subscribers = futures_util::future::join_all((0..1000).map(subscribe)).await;
    measure_throughput(
        "with 1,000 subscribers, each to its own event",
        sender,
        &sink,
        build_workload("/"),
    )
    .await;
    let deliver_awaited_events = async || {
        sender
            .enqueue_batch((0..1000).map(|number| v1::EnqueueRequest {
                event_id: format!("awaited-{number}"),
                ..build_request(&sink.url, build_policy(1, 1))
            }))
            .await;
        futures_util::future::join_all(
            subscribers.iter_mut().map(|subscriber| subscriber.read_until_outcomes(1)),
        )
        .await;
    };
    print_measurement(
        "their 1,000 events, enqueue to last outcome",
        measure_median_ms(1, deliver_awaited_events).await,
        "ms",
    );
    sink.take_timings();

    let collector = Process::start(&mut build_verifier_command()).await;
    let storage = Storage::new_sled();
    let mut traced_command = storage.build_command();
    traced_command
        .env(
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
            format!("http://{}", collector.get_address("grpc")),
        )
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    measure_throughput(
        "tracing on, the verifier collecting",
        &SenderFixture::from_process(Process::start(&mut traced_command).await, storage),
        &sink,
        build_workload("/"),
    )
    .await;
}

pub async fn measure_fan_out() {
    let sender = &SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let sink = &Sink::start(None);
    let put_endpoints = async |count, event_type: &str| {
        let send_request = |number| async move {
            let endpoint = v1::Endpoint {
                tenant: "acme".into(),
                url: format!("{}/{number}", sink.url),
                event_types: vec![event_type.into()],
                ..Default::default()
            };
            sender.put_endpoint(endpoint).await.expect("PutEndpoint succeeds");
        };
        stream::iter(0..count).for_each_concurrent(64, send_request).await;
    };
    let payload = &build_payload_generator(200, 1024);
    let measure_publish_rate = async || {
        let send_request = |number| async move {
            let event = v1::PublishRequest {
                tenant: "acme".into(),
                event_type: "matching".into(),
                event_id: generate_event_id(number),
                payload: payload(number),
                ..Default::default()
            };
            sender.publish_event(event).await;
        };
        compute_rate(
            &collect_timings(
                sink,
                20_000,
                stream::iter(0..200).for_each_concurrent(64, send_request),
            )
            .await,
        )
    };
    put_endpoints(100, "matching").await;
    let batches = Workload { batch_size: 500, ..Workload::for_url(sink.url.clone()) };
    for registered in ["100", "100,100"] {
        let mut publish_rates = Vec::new();
        let mut batch_rates = Vec::new();
        for _ in 0..RUN_COUNT {
            publish_rates.push(measure_publish_rate().await);
            batch_rates.push(compute_rate(
                &collect_timings(sink, batches.delivery_count, enqueue_workload(sender, &batches))
                    .await,
            ));
        }
        print_comparison(
            &format!("Publish to 100 of {registered} endpoints"),
            "/s",
            compute_median(publish_rates),
            ("EnqueueBatch", compute_median(batch_rates)),
            Some(1.0),
        );
        if registered == "100" {
            print_measurement(
                "PutEndpoint",
                100_000_000.0
                    / measure_median_ms(1, async || put_endpoints(100_000, "other").await).await,
                "/s",
            );
        }
    }
}
