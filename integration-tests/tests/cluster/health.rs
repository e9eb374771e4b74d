//! Readiness and the gauges of an idle sender while its database hangs, is down or cannot commit.

use hookproof_integration_tests::{
    Receiver,
    postgres::{PostgresServer, connect_client, execute_sql},
    sender::*,
    wait_until,
};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};

async fn start_sender(port: u16) -> SenderFixture {
    let storage = Storage::Postgres(format!("postgres://postgres@127.0.0.1:{port}/postgres"));
    let sender = SenderFixture::with_storage(storage, &[METRICS_FLAG]).await;
    sender.wait_until_recovered().await;
    sender
}

/// Returns the port of a proxy that keeps its connections open, but forwards nothing once
/// `is_paused` is true. Connections that were paused are closed when it is false again.
async fn start_pausable_proxy(server_port: u16, is_paused: watch::Receiver<bool>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(("127.0.0.1", server_port)).await.unwrap();
            let mut is_paused = is_paused.clone();
            tokio::spawn(async move {
                tokio::select! {
                    _ = copy_bidirectional(&mut client, &mut server) => {}
                    _ = is_paused.wait_for(|is_paused| *is_paused) => {}
                }
                let _ = is_paused.wait_for(|is_paused| !is_paused).await;
            });
        }
    });
    port
}

#[tokio::test]
async fn database_that_hangs_or_is_down_is_reported() {
    let server = PostgresServer::start(None);
    let (pause_sender, is_paused) = watch::channel(false);
    let proxied = start_sender(start_pausable_proxy(server.port, is_paused).await).await;
    pause_sender.send_replace(true);
    proxied.wait_until_stalled().await;
    assert!(!proxied.process.read_log().contains("timed out"), "it waited for the query timeout");
    pause_sender.send_replace(false);
    proxied.wait_until_recovered().await;
    drop(proxied);

    let direct = start_sender(server.port).await;
    server.crash();
    direct.wait_until_stalled().await;
    server.restart();
    direct.wait_until_recovered().await;
}

#[tokio::test]
async fn database_that_serves_reads_but_no_commit_is_reported() {
    let server = PostgresServer::start(None);
    let sender = start_sender(server.port).await;
    let client = connect_client(&server.url).await;
    let lock = "SELECT pg_advisory_xact_lock(hashtext('hookproof'), hashtext(current_schema()))";
    client.batch_execute(&format!("BEGIN; {lock}")).await.unwrap();
    sender.wait_until_stalled().await;
    client.batch_execute("ROLLBACK").await.unwrap();
    sender.wait_until_recovered().await;

    let set_standby_names = async |names: &str| {
        let sql = format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'");
        execute_sql(&server.url, &sql).await;
        execute_sql(&server.url, "SELECT pg_reload_conf()").await;
    };
    set_standby_names("absent").await;
    sender.wait_until_stalled().await;
    set_standby_names("").await;
    sender.wait_until_recovered().await;
}

#[tokio::test]
async fn gauges_include_the_deliveries_of_other_senders() {
    let server = PostgresServer::start(None);
    let (writer, observer) = tokio::join!(start_sender(server.port), start_sender(server.port));
    let receiver = Receiver::with_status(400);
    writer.enqueue_and_wait(build_request(&receiver.url, build_policy(1, 1))).await;
    wait_until("the other sender's dead letter", async || {
        observer.scrape_gauge("dead_letter_depth").await == 1.0
    })
    .await;
}
