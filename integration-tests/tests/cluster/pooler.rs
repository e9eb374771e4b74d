//! Senders behind PgBouncer.

use std::{fs, process::Stdio};

use hookproof_integration_tests::{
    Process, Receiver, ReservedPort,
    postgres::{PostgresServer, connect_client, get_server_uid},
    sender::*,
    wait_until,
};
use hookproof_proto::v1::State;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};
use tokio_postgres::SimpleQueryMessage;

/// The number of server sessions that each test opens in the pool before a sender starts.
const SESSION_COUNT: usize = 2;

/// Starts PgBouncer with `settings`, and returns it with its URL. Dropping the child kills it.
async fn start_pgbouncer(server: &PostgresServer, settings: &str) -> (Child, String) {
    let reserved = ReservedPort::bind();
    let (port, server_port) = (reserved.address.port(), server.port);
    let path = server.get_directory().join("pgbouncer.ini");
    let config = format!(
        "[databases]\npostgres = host=127.0.0.1 port={server_port} user=postgres\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
         auth_type = any\n{settings}\n"
    );
    fs::write(&path, config).unwrap();
    let mut command = Command::new("pgbouncer");
    if let Some(uid) = get_server_uid() {
        command.uid(uid).gid(uid);
    }
    command.arg(path).stderr(Stdio::null()).kill_on_drop(true);
    let child = command.spawn().expect("pgbouncer is on PATH");
    wait_until("PgBouncer to listen", async || TcpStream::connect(reserved.address).await.is_ok())
        .await;
    (child, format!("postgres://postgres@127.0.0.1:{port}/postgres"))
}

/// Lists the settings, prepared statements, channels and tables that the pool's sessions see.
async fn list_session_state(url: &str) -> Vec<String> {
    let sql = "
        BEGIN;
        SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
        UNION ALL SELECT statement FROM pg_prepared_statements
        UNION ALL SELECT pg_listening_channels()
        UNION ALL SELECT tablename FROM pg_tables WHERE schemaname = 'public'";
    // Each open transaction holds a different session.
    let mut clients = Vec::new();
    let mut state = Vec::new();
    for _ in 0..SESSION_COUNT {
        let client = connect_client(url).await;
        for message in client.simple_query(sql).await.unwrap() {
            if let SimpleQueryMessage::Row(row) = message {
                state.push(row.get(0).unwrap().to_owned());
            }
        }
        clients.push(client);
    }
    for client in clients {
        client.batch_execute("COMMIT").await.unwrap();
    }
    state
}

#[tokio::test]
async fn transaction_mode_is_refused_with_the_pool_unchanged_and_session_mode_works() {
    let server = PostgresServer::start(None);
    for settings in ["pool_mode = transaction", "pool_mode = transaction\nserver_round_robin = 1"] {
        let (_pgbouncer, url) = start_pgbouncer(&server, settings).await;
        let initial_state = list_session_state(&url).await;
        let mut command = Storage::Postgres(url.clone()).build_command();
        let log = Process::capture_startup_error(&mut command).await;
        assert!(log.contains("pool_mode=session"), "{settings}: {log}");
        assert_eq!(list_session_state(&url).await, initial_state, "{settings}");
    }

    let (_pgbouncer, url) = start_pgbouncer(&server, "pool_mode = session").await;
    let sender = SenderFixture::with_storage(Storage::Postgres(url), &[]).await;
    let receiver = Receiver::with_status(200);
    let delivery = sender.enqueue_and_wait(build_request(&receiver.url, build_policy(1, 1))).await;
    assert_eq!(delivery.state(), State::Delivered);
}
