//! Key rotation across the senders of one database.

use std::collections::BTreeSet;

use hookproof_integration_tests::{
    Process,
    postgres::{PostgresServer, execute_sql},
    sender::*,
    wait_until,
};
use rustix::process::Signal;

#[tokio::test]
async fn rolling_restart_adds_and_rotates_the_key_while_every_sender_reads_everything() {
    let server = PostgresServer::start(None);
    let (storage, keys) = (Storage::Postgres(server.url.clone()), KeyFiles::default());
    let mut senders =
        [keys.start_sender(&storage, "").await, keys.start_sender(&storage, "").await];
    let (mut all_markers, mut deliveries) = (Vec::new(), Vec::new());
    for names in ["a", "ba", "b"] {
        for index in 0..2 {
            assert!(senders[index].process.terminate().await.success());
            senders[index] = keys.start_sender(&storage, names).await;
            if index == 0 && names != "b" {
                let is_waiting =
                    async || senders[0].process.read_log().contains("not in use until");
                wait_until("the warning about the other sender", is_waiting).await;
                assert_eq!(senders[0].scrape_gauge("key_rotation_pending").await, 1.0);
            }
            let markers = Markers::generate();
            deliveries.extend(markers.write_to(&senders[index]).await);
            all_markers.push(markers);
            for delivery in &deliveries {
                assert_eq!(&senders[1 - index].get_delivery(&delivery.id).await, delivery);
            }
        }
        for sender in &senders {
            sender.wait_for_key_rotation().await;
        }
    }
    let dump = storage.read_stored_bytes().await;
    for markers in all_markers {
        assert_eq!(markers.find_parts_in(&dump), BTreeSet::new());
    }
}

#[tokio::test]
async fn sender_that_missed_a_rotation_exits_and_damages_nothing() {
    let server = PostgresServer::start(None);
    let (storage, keys) = (Storage::Postgres(server.url.clone()), KeyFiles::default());
    let mut stale = keys.start_sender(&storage, "a").await;
    let deliveries = Markers::generate().write_to(&stale).await;
    stale.process.send_signal(Signal::STOP);
    execute_sql(&server.url, "UPDATE hookproof_senders SET expires = '2000-01-01'").await;
    let current = keys.start_sender(&storage, "ba").await;
    current.wait_for_key_rotation().await;

    stale.process.send_signal(Signal::CONT);
    let request = build_request("http://127.0.0.1:0/", build_policy(1, 1));
    stale.client.enqueue(request).await.unwrap_err();
    // That call can have met the closed connection, and the sender retries by itself.
    assert!(!stale.process.wait_for_exit().await.success());
    assert!(stale.process.read_log().contains("different key"), "{}", stale.process.read_log());
    assert_eq!(current.list_deliveries(None).await.len(), deliveries.len());
    for delivery in &deliveries {
        assert_eq!(&current.get_delivery(&delivery.id).await, delivery);
    }
}

#[tokio::test]
async fn migration_encrypts_with_the_new_key_despite_an_expired_lease() {
    let server = PostgresServer::start(None);
    let (source, keys, markers) = (Storage::new_sled(), KeyFiles::default(), Markers::generate());
    let mut sender = keys.start_sender(&source, "a").await;
    let deliveries = markers.write_to(&sender).await;
    sender.process.terminate().await;
    let destination = Storage::Postgres(server.url.clone());
    Process::start(&mut destination.build_command()).await.terminate().await;
    execute_sql(&server.url, "INSERT INTO hookproof_senders VALUES (1, '2000-01-01', 0)").await;

    let mut command = source.build_command();
    command.args(["migrate", "--database-url", &server.url]).args(keys.build_flags("ba"));
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(markers.find_parts_in(&destination.read_stored_bytes().await), BTreeSet::new());
    let sender = keys.start_sender(&destination, "b").await;
    for delivery in &deliveries {
        assert_eq!(&sender.get_delivery(&delivery.id).await, delivery);
    }
}
