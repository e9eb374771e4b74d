//! Each of the sender's calls and commands, in stores of growing size. `STORED` selects the sizes,
//! such as `300000,5000000`.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use hookproof_integration_tests::{sender::*, sink::Sink};
use hookproof_proto::v1::{self, State};

use crate::{
    producer::{Workload, collect_timings, enqueue_workload},
    shell::Shell,
    statistics::*,
};

/// The sender allows only 127.0.0.1, so a delivery to this URL is dead-lettered without a
/// connection.
const BLOCKED_URL: &str = "http://127.0.0.2:1/";
const DEFAULT_SIZES: &str = "10000,300000";
/// An idle sender has written a checkpoint and released its memory by then.
const IDLE_DELAY: Duration = Duration::from_secs(6);
const MAX_ENDPOINT_COUNT: usize = 100_000;

pub async fn measure_sender_operations() {
    let mut table = ResultTable::default();
    let sizes = std::env::var("STORED").unwrap_or_else(|_| DEFAULT_SIZES.into());
    for size in sizes.split(',').map(|size| size.parse::<usize>().expect("STORED lists counts")) {
        table.add_column(format!("{size} stored"));
        let flags = ["--log", "error", "--allow-net", "127.0.0.1"];
        let mut sender = SenderFixture::with_storage(Storage::new_sled(), &flags).await;
        let sink = Sink::start(None);
        let rare = populate_store(&sender, &sink, size).await;
        measure_idle_resources(&mut table, &sender, size).await;
        measure_reads(&mut table, &sender, &rare).await;
        measure_writes(&mut table, &sender, &sink.url).await;
        measure_endpoint_rpcs(&mut table, &sender, &sink.url).await;
        measure_commands(&mut table, &sender, &sink.url, &rare).await;
        measure_bulk_operations(&mut table, &mut sender, size as u64).await;
    }
    table.print_table();
}

/// Stores `size` deliveries, 1% more as dead letters, and one endpoint per ten deliveries. Ten dead
/// letters have the label `rare`; returns the id of one of them.
async fn populate_store(sender: &SenderFixture, sink: &Sink, size: usize) -> String {
    let blocked = build_request(BLOCKED_URL, build_policy(1, 1));
    let mut rare = Vec::new();
    for chunk in 0..10 {
        let workload = Workload {
            delivery_count: size / 10,
            batch_size: 500,
            producers: 4,
            ..Workload::for_url(sink.url.clone())
        };
        collect_timings(sink, workload.delivery_count, enqueue_workload(sender, &workload)).await;
        sender.enqueue_batch(vec![blocked.clone(); size / 1000]).await;
        let event_id = format!("rare-{chunk}");
        let labels = [("rare".into(), "yes".into())].into();
        rare.push(
            sender
                .enqueue_and_wait(v1::EnqueueRequest { event_id, labels, ..blocked.clone() })
                .await
                .id,
        );
    }
    let put = |number| put_endpoint(sender, format!("other-{number}"), "other", &sink.url);
    stream::iter(0..MAX_ENDPOINT_COUNT.min(size / 10)).for_each_concurrent(64, put).await;
    rare.swap_remove(5)
}

async fn measure_idle_resources(table: &mut ResultTable, sender: &SenderFixture, size: usize) {
    tokio::time::sleep(IDLE_DELAY).await;
    table.set_cell("Resident memory when idle (MiB)", sender.process.read_memory_mib("VmRSS"));
    let disk_bytes = sender.storage.measure_size() as f64;
    table.set_cell("Disk for each delivery of 1 KiB (bytes)", disk_bytes / size as f64);
}

async fn put_endpoint(sender: &SenderFixture, id: String, event_type: &str, url: &str) {
    let tenant = "acme".into();
    let event_types = vec![event_type.into()];
    let endpoint = v1::Endpoint { tenant, id, url: url.into(), event_types, ..Default::default() };
    sender.put_endpoint(endpoint).await.expect("PutEndpoint succeeds");
}

async fn measure_reads(table: &mut ResultTable, sender: &SenderFixture, id: &str) {
    let delivery = sender.get_delivery(id).await;
    table.measure_call("GetDelivery", async |_| sender.get_delivery(id).await).await;
    table.measure_call("AwaitDelivery", async |_| sender.wait_for_outcome(id).await).await;
    let default_filter = v1::DeliveryFilter::default;
    let by_event = Some(v1::DeliveryFilter { event_id: delivery.event_id, ..default_filter() });
    let by_time = v1::DeliveryFilter { accepted_after: delivery.accept_time, ..default_filter() };
    for (description, filter) in [
        ("state", filter_by_state(State::DeadLettered)),
        ("event id", by_event.clone()),
        ("label", filter_by_label("rare", "yes")),
        (
            "URL prefix",
            Some(v1::DeliveryFilter { url_prefix: BLOCKED_URL.into(), ..default_filter() }),
        ),
        ("time", Some(by_time)),
    ] {
        let request = v1::ListDeliveriesRequest { filter, ..Default::default() };
        let page = async |_| {
            let page = sender.client.clone().list_deliveries(request.clone()).await;
            assert!(!page.expect("the list call succeeds").get_ref().deliveries.is_empty());
        };
        table.measure_call(&format!("ListDeliveries by {description}"), page).await;
    }
    for (description, filter, outcomes) in
        [("event id", by_event, 1), ("label", filter_by_label("rare", "yes"), 10)]
    {
        let watch = async |_| {
            sender.watch_deliveries(filter.clone(), "").await.read_until_outcomes(outcomes).await
        };
        table
            .measure_call(&format!("WatchDeliveries by {description}, from the start"), watch)
            .await;
    }
}

/// Measures each state-changing RPC on `CALL_COUNT` deliveries.
async fn measure_writes(table: &mut ResultTable, sender: &SenderFixture, url: &str) {
    let not_before = Some((SystemTime::now() + Duration::from_hours(1)).into());
    let build_deferred_request = |number| v1::EnqueueRequest {
        event_id: format!("later-{number}"),
        not_before,
        ..build_request(url, build_policy(1, 1))
    };
    let mut ids = Vec::new();
    table
        .measure_call("Enqueue", async |index| {
            ids.push(sender.enqueue(build_deferred_request(index)).await)
        })
        .await;
    table
        .measure_call("Enqueue of a duplicate", async |index| {
            sender.enqueue(build_deferred_request(index)).await
        })
        .await;
    let batch_size = async |index| {
        sender
            .enqueue_batch(
                (0..500).map(|offset| build_deferred_request(1000 * (index + 1) + offset)),
            )
            .await
    };
    table.measure_call("EnqueueBatch of 500", batch_size).await;
    table
        .measure_call("Cancel", async |index| {
            assert_eq!(sender.cancel_deliveries(filter_by_id(&ids[index])).await, 1)
        })
        .await;
    table
        .measure_call("Replay", async |index| {
            assert_eq!(sender.replay_deliveries(filter_by_id(&ids[index]), "").await, 1)
        })
        .await;
    let mut scheduled_ids = Vec::new();
    for id in &ids {
        sender.wait_for_outcome(id).await;
        scheduled_ids.push(create_scheduled_retry(sender, url, id).await);
    }
    table
        .measure_call("RetryNow", async |index| {
            sender.retry_now(&scheduled_ids[index], 1).await.expect("RetryNow succeeds")
        })
        .await;
    table
        .measure_call("Purge", async |index| {
            assert_eq!(sender.purge_deliveries(filter_by_id(&ids[index])).await, 1)
        })
        .await;
}

/// Creates a delivery that has failed once and whose retry is due in an hour.
async fn create_scheduled_retry(sender: &SenderFixture, url: &str, event_id: &str) -> String {
    let failing = build_request(&format!("{url}/retry"), build_policy(HOUR_MS, 2));
    let id = sender.enqueue(v1::EnqueueRequest { event_id: event_id.into(), ..failing }).await;
    sender.wait_for_attempt(&id, 1).await;
    id
}

async fn measure_endpoint_rpcs(table: &mut ResultTable, sender: &SenderFixture, url: &str) {
    let client = || sender.endpoints.clone();
    let tenant = || "acme".into();
    let id = |index| format!("own-{index}");
    table
        .measure_call("PutEndpoint", async |index| {
            put_endpoint(sender, id(index), "matching", url).await
        })
        .await;
    let build_get_request = |index| v1::GetEndpointRequest { tenant: tenant(), id: id(index) };
    table
        .measure_call("GetEndpoint", async |index| {
            client().get_endpoint(build_get_request(index)).await.expect("GetEndpoint succeeds")
        })
        .await;
    let list = || v1::ListEndpointsRequest { tenant: tenant(), ..Default::default() };
    table
        .measure_call("ListEndpoints", async |_| {
            client().list_endpoints(list()).await.expect("the list call succeeds")
        })
        .await;
    let build_rotate_request =
        |index| v1::RotateSecretRequest { tenant: tenant(), id: id(index), ..Default::default() };
    table
        .measure_call("RotateSecret", async |index| {
            client()
                .rotate_secret(build_rotate_request(index))
                .await
                .expect("RotateSecret succeeds")
        })
        .await;
    let event = || v1::PublishRequest {
        tenant: tenant(),
        event_type: "matching".into(),
        ..Default::default()
    };
    table
        .measure_call("Publish", async |_| {
            client().publish(event()).await.expect("the sender accepts it")
        })
        .await;
    let build_delete_request =
        |index| v1::DeleteEndpointRequest { tenant: tenant(), id: id(index) };
    table
        .measure_call("DeleteEndpoint", async |index| {
            client()
                .delete_endpoint(build_delete_request(index))
                .await
                .expect("DeleteEndpoint succeeds")
        })
        .await;
}

async fn measure_commands(table: &mut ResultTable, sender: &SenderFixture, url: &str, id: &str) {
    let shell = Shell::new(&[("HOOKPROOF_SENDER", sender.process.get_address("grpc"))]);
    let mut scheduled_ids = Vec::new();
    for number in 0..CALL_COUNT {
        scheduled_ids
            .push(create_scheduled_retry(sender, url, &format!("hastened-{number}")).await);
    }
    table
        .measure_call("`retry-now`", async |index| {
            shell.run_line(&format!("retry-now {}", scheduled_ids[index])).await
        })
        .await;
    let event = "--event-id sent-{n}";
    let endpoint = "--tenant acme cli-{n}";
    for (name, arguments) in [
        ("get", id),
        ("list", "--state dead-lettered"),
        ("watch", &format!("{id} --until-outcome")),
        ("send", &format!("{url}/retry -d x --schedule 1h {event}")),
        ("cancel", event),
        ("replay", &format!("--state cancelled --operator ops --reason fixed {event}")),
        ("purge", event),
        ("endpoint put", &format!("{url} --tenant acme --id cli-{{n}} --event-type matching")),
        ("endpoint get", endpoint),
        ("endpoint rotate", endpoint),
        ("publish", "--tenant acme matching -d x"),
        ("endpoint disable", endpoint),
        ("endpoint enable", endpoint),
        ("endpoint delete", endpoint),
    ] {
        shell.measure_command(table, name, arguments).await;
    }
    let list = async {
        shell.run_line("endpoint list --tenant acme").await.split(|byte| *byte == b'\n').count()
            as u64
    };
    table.measure_per_item("`endpoint list`", list).await;
}

async fn measure_bulk_operations(table: &mut ResultTable, sender: &mut SenderFixture, size: u64) {
    table
        .measure_per_item(
            "Replay of all dead letters",
            sender.replay_deliveries(filter_by_state(State::DeadLettered), ""),
        )
        .await;
    table
        .measure_per_item(
            "Cancel of all that wait",
            sender.cancel_deliveries(filter_by_state(State::Scheduled)),
        )
        .await;
    let watch = async {
        sender.watch_deliveries(None, "").await.read_until_outcomes(10_000).await.len() as u64
    };
    table.measure_per_item("WatchDeliveries of everything", watch).await;
    let mut path = String::new();
    let backup = async {
        let backup = sender.client.backup(v1::BackupRequest {}).await.expect("the write succeeds");
        path = backup.into_inner().path;
        size
    };
    table.measure_per_item("Backup", backup).await;
    let restore = async {
        Storage::new_sled().restore_backup(&path).await.expect("the restore succeeds");
        size
    };
    table.measure_per_item("`hookproof-sender restore`", restore).await;
    sender.process.kill().await;
    table.set_cell(
        "Ready after a kill",
        measure_median_ms(1, async || sender.restart().await).await,
    );
    let list = async |sender: &SenderFixture| {
        assert_eq!(sender.list_deliveries(filter_by_label("rare", "yes")).await.len(), 10)
    };
    table.set_cell(
        "The first search by label, at once",
        measure_median_ms(1, async || list(sender).await).await,
    );
    sender.kill_and_restart().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    table.set_cell(
        "The first search by label, a second later",
        measure_median_ms(1, async || list(sender).await).await,
    );
    table
        .measure_per_item(
            "Purge of all delivered",
            sender.purge_deliveries(filter_by_state(State::Delivered)),
        )
        .await;
    tokio::time::sleep(IDLE_DELAY).await;
    table.set_cell("Disk after that (MiB)", (sender.storage.measure_size() >> 20) as f64);
}
