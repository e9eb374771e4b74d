//! A sender keeps its claims while it is busy, and loses them when it is stuck.

use std::time::Duration;

use hookproof_integration_tests::{
    Receiver,
    postgres::{PostgresServer, connect_client, execute_sql, wait_for_condition},
    sender::*,
};
use hookproof_proto::v1::{self, State};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
};

use crate::start_senders;

#[tokio::test]
async fn read_that_outlasts_the_lease_repeats_no_attempt() {
    let server = PostgresServer::start(None);
    let (receiver, barrier) = Receiver::with_barrier(|_| 200);
    let [busy] = start_senders(&server).await;
    let ids = busy.enqueue_batch(vec![build_request(&receiver.url, build_policy(1, 1)); 5]).await;
    receiver.wait_for_requests(ids.len()).await;
    let [other] = start_senders(&server).await;

    let blocker = connect_client(&server.url).await;
    blocker.batch_execute("BEGIN; LOCK TABLE hookproof_payloads").await.unwrap();
    let release_read = async {
        // The lease lasts 8 s, and the other sender looks for expired leases every second.
        let condition = "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'relation'
                         AND query_start < clock_timestamp() - interval '9.5 seconds')";
        wait_for_condition(&server.url, condition).await;
        blocker.batch_execute("ROLLBACK").await.unwrap();
    };
    tokio::join!(busy.get_delivery(&ids[0]), release_read);

    barrier.cancel();
    for id in &ids {
        assert_eq!(list_statuses(&other.wait_for_outcome(id).await), [200]);
    }
    assert_eq!(receiver.list_requests().len(), ids.len());
}

#[tokio::test]
async fn sender_that_has_only_its_background_connection_loses_its_claims() {
    let server = PostgresServer::start(None);
    execute_sql(&server.url, "CREATE ROLE stuck LOGIN; GRANT ALL ON SCHEMA public TO stuck").await;
    let url = server.url.replace("postgres@", "stuck@");
    let stuck = SenderFixture::with_storage(Storage::Postgres(url), &[]).await;
    let (receiver, barrier) = Receiver::with_barrier(|_| 200);
    let id = stuck.enqueue(build_request(&receiver.url, build_policy(1, 1))).await;
    receiver.wait_for_requests(1).await;
    wait_for_condition(
        &server.url,
        "EXISTS (SELECT FROM pg_stat_activity WHERE query ~ '^LISTEN')",
    )
    .await;

    execute_sql(&server.url, "ALTER ROLE stuck CONNECTION LIMIT 0").await;
    execute_sql(&server.url, "SELECT pg_terminate_backend(backend) FROM hookproof_senders").await;
    let [other] = start_senders(&server).await;
    receiver.wait_for_requests(2).await;
    barrier.cancel();
    assert_eq!(list_statuses(&other.wait_for_outcome(&id).await), [0, 200]);
}

/// Starts a proxy that stalls for `delay` once, after 1 MiB from a client. Returns its port.
async fn start_stalling_proxy(server_port: u16, delay: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let server = TcpStream::connect(("127.0.0.1", server_port)).await.unwrap();
            let (mut client_reader, mut client_writer) = client.into_split();
            let (mut server_reader, mut server_writer) = server.into_split();
            tokio::spawn(async move { copy(&mut server_reader, &mut client_writer).await });
            tokio::spawn(async move {
                copy(&mut (&mut client_reader).take(1 << 20), &mut server_writer).await?;
                tokio::time::sleep(delay).await;
                copy(&mut client_reader, &mut server_writer).await?;
                server_writer.shutdown().await
            });
        }
    });
    port
}

#[tokio::test]
async fn slow_upload_is_not_taken_for_a_suspended_sender() {
    let server = PostgresServer::start(None);
    // The server ends a transaction that is idle for 3 s.
    let port = start_stalling_proxy(server.port, Duration::from_millis(3500)).await;
    let url = format!("postgres://postgres@127.0.0.1:{port}/postgres");
    let sender = SenderFixture::with_storage(Storage::Postgres(url), &[]).await;
    let receiver = Receiver::with_status(200);
    let request = v1::EnqueueRequest {
        payload: vec![b'x'; 2 << 20].into(),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    assert_eq!(sender.enqueue_and_wait(request).await.state(), State::Delivered);
}
