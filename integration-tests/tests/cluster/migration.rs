//! Migrations that are interrupted or concurrent.

use hookproof_integration_tests::{
    Process, Receiver,
    postgres::{PostgresServer, connect_client, wait_for_condition},
    sender::*,
};

use crate::start_senders;

#[tokio::test]
async fn killed_migration_can_be_run_again_immediately_but_a_running_one_excludes_others() {
    let server = PostgresServer::start(None);
    let [mut schema_creator] = start_senders(&server).await;
    schema_creator.process.terminate().await;
    let receiver = Receiver::with_status(200);
    let mut source = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let delivery = source.enqueue_and_wait(build_request(&receiver.url, build_policy(1, 1))).await;
    source.process.terminate().await;
    let mut other_source = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    other_source.process.terminate().await;
    let build_migration = |source: &SenderFixture| {
        let mut command = source.storage.build_command();
        command.args(["migrate", "--database-url", &server.url]);
        command
    };

    let blocker = connect_client(&server.url).await;
    blocker.batch_execute("BEGIN; LOCK TABLE hookproof_payloads").await.unwrap();
    let mut migration = Process::spawn(&mut build_migration(&source));
    let is_blocked = "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'relation')";
    wait_for_condition(&server.url, is_blocked).await;
    migration.send_signal(rustix::process::Signal::STOP);
    let concurrent_log = Process::capture_startup_error(&mut build_migration(&other_source)).await;
    migration.kill().await;
    blocker.batch_execute("ROLLBACK").await.unwrap();

    let output = build_migration(&source).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(concurrent_log.contains("another migration"), "{concurrent_log}");
    let [sender] = start_senders(&server).await;
    assert_eq!(sender.wait_for_outcome(&delivery.id).await, delivery);
}
