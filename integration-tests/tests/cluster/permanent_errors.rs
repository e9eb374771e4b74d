//! Database errors that no retry can fix.

use hookproof_integration_tests::{
    Process, Receiver,
    postgres::{PostgresServer, execute_sql},
    sender::*,
};
use hookproof_proto::v1::State;
use tonic::Code;

#[tokio::test]
async fn permanent_error_is_reported_and_stops_the_sender_without_losing_a_delivery() {
    let server = PostgresServer::start(None);
    execute_sql(&server.url, "CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app").await;
    let storage = Storage::Postgres(server.url.replace("postgres@", "app@"));
    let mut sender = SenderFixture::with_storage(storage, &[]).await;
    let (receiver, barrier) = Receiver::with_barrier(|_| 200);
    let request = build_request(&receiver.url, build_policy(1, 1));
    let id = sender.enqueue(request.clone()).await;

    for (fault, repair, expected_cause) in [
        (
            "REVOKE INSERT ON hookproof_payloads FROM app",
            "GRANT INSERT ON hookproof_payloads TO app",
            "permission denied for table hookproof_payloads (SQLSTATE 42501)",
        ),
        (
            "ALTER TABLE hookproof_payloads ADD CONSTRAINT never CHECK (false) NOT VALID",
            "ALTER TABLE hookproof_payloads DROP CONSTRAINT never",
            "violates check constraint \"never\" (SQLSTATE 23514)",
        ),
    ] {
        execute_sql(&server.url, fault).await;
        let status = sender.client.enqueue(request.clone()).await.unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition, "{status}");
        assert!(status.message().contains(expected_cause), "{status}");
        assert!(!sender.process.wait_for_exit().await.success());
        assert!(sender.process.read_log().contains(expected_cause));
        execute_sql(&server.url, repair).await;
        sender.restart().await;
    }

    execute_sql(&server.url, "ALTER ROLE app NOLOGIN").await;
    let disconnect = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'";
    execute_sql(&server.url, disconnect).await;
    assert!(!sender.process.wait_for_exit().await.success());
    assert!(sender.process.read_log().contains("SQLSTATE 28000"));
    let log = Process::capture_startup_error(&mut sender.storage.build_command()).await;
    assert!(log.contains("not permitted to log in") && !log.contains("unavailable"), "{log}");

    // The sender could not release its lease. Removing it saves the wait for its expiry.
    execute_sql(&server.url, "ALTER ROLE app LOGIN; DELETE FROM hookproof_senders").await;
    barrier.cancel();
    sender.restart().await;
    assert_eq!(sender.wait_for_outcome(&id).await.state(), State::Delivered);
    assert_eq!(sender.list_deliveries(None).await.len(), 1);
}
