//! Published events through a migration, and with several senders.

use futures_util::future::join_all;
use hookproof_integration_tests::{
    Receiver,
    postgres::{PostgresServer, connect_client},
    sender::*,
};
use hookproof_proto::v1;

use crate::start_senders;

const EVENT_COUNT: usize = 300;

#[tokio::test]
async fn migrated_events_are_backfilled_once_by_two_senders_and_deleted_with_their_tenant() {
    let receiver = Receiver::with_status(200);
    let build_endpoint = |id: &str, event_type: &str| v1::Endpoint {
        tenant: "acme".into(),
        id: id.into(),
        url: receiver.url.clone(),
        event_types: vec![event_type.into()],
        rate_limit: Some(0.0001),
        ..Default::default()
    };
    let mut source = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    source.put_endpoint(build_endpoint("early", "a.matched")).await.unwrap();
    join_all((0..EVENT_COUNT).map(|index| {
        source.publish_event(v1::PublishRequest {
            tenant: "acme".into(),
            event_type: ["a.matched", "a.backfilled", "unmatched"][index % 3].into(),
            event_id: index.to_string(),
            payload: index.to_string().into(),
            ..Default::default()
        })
    }))
    .await;
    source.put_endpoint(build_endpoint("backfilled", "a.*")).await.unwrap();
    source.backfill_endpoint("acme", "backfilled").await.unwrap();
    let events = source.list_events("acme").await;
    source.process.terminate().await;

    let server = PostgresServer::start(None);
    let mut migration = source.storage.build_command();
    let output = migration.args(["migrate", "--database-url", &server.url]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let senders = start_senders::<2>(&server).await;
    assert_eq!(senders[0].list_events("acme").await, events);
    for event_id in ["0", "1", "2"] {
        assert_eq!(senders[1].get_event("acme", event_id).await.unwrap().payload, event_id);
    }

    senders[0].put_endpoint(build_endpoint("late", "*")).await.unwrap();
    let responses =
        join_all(senders.iter().map(|sender| sender.backfill_endpoint("acme", "late"))).await;
    let created: u64 = responses.into_iter().map(|response| response.unwrap().created).sum();
    assert_eq!(created, EVENT_COUNT as u64);
    let client = connect_client(&server.url).await;
    let count_rows = async |table: &str| -> i64 {
        client
            .query_one(&format!("SELECT count(*) FROM hookproof_{table}"), &[])
            .await
            .unwrap()
            .get(0)
    };
    assert_eq!(count_rows("payloads").await, EVENT_COUNT as i64);

    join_all(senders.iter().map(|sender| sender.delete_tenant("acme"))).await;
    for table in
        ["payloads", "deliveries", "specs", "events", "records WHERE position('acme' IN key) > 0"]
    {
        assert_eq!(count_rows(table).await, 0, "{table}");
    }
}
