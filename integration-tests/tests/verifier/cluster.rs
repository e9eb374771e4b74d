//! A sender and a verifier that follows it through a proxy, so that a test can disconnect them.

use hookproof_integration_tests::{ReservedPort, sender::*, wait_until};
use hookproof_proto::v1::{self, State};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tonic::{Code, Status};

use crate::fixture::*;

pub struct Cluster {
    pub sender: SenderFixture,
    pub verifier: VerifierFixture,
    verifier_flags: Vec<String>,
    /// The sender's address, or `None` while disconnected. A change closes every connection.
    proxy_target: watch::Sender<Option<String>>,
    /// Keeps the inboxes' URLs valid across restarts of the verifier.
    _webhook_port: ReservedPort,
}

async fn run_proxy(listener: TcpListener, target: watch::Receiver<Option<String>>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let mut target = target.clone();
        let Some(address) = target.borrow_and_update().clone() else { continue };
        tokio::spawn(async move {
            let Ok(mut server) = TcpStream::connect(address).await else { return };
            let _ = (client.set_nodelay(true), server.set_nodelay(true));
            tokio::select! {
                biased;
                _ = target.changed() => {}
                _ = copy_bidirectional(&mut client, &mut server) => {}
            }
        });
    }
}

async fn start_verifier(flags: &[String]) -> VerifierFixture {
    VerifierFixture::start(&flags.iter().map(String::as_str).collect::<Vec<_>>()).await
}

/// Returns the cursor that an `OUT_OF_RANGE` error gives to continue after.
pub fn parse_resume_cursor(error: &Status) -> String {
    let (_, suffix) =
        error.message().split_once("after the cursor ").unwrap_or_else(|| panic!("{error}"));
    suffix.split(';').next().unwrap().into()
}

impl Cluster {
    pub async fn start(flags: &[&str]) -> Self {
        let sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let webhook_port = ReservedPort::bind();
        let mut verifier_flags = vec![
            format!("--sender={}", listener.local_addr().unwrap()),
            format!("--http-listen={}", webhook_port.address),
        ];
        verifier_flags.extend(flags.iter().map(ToString::to_string));
        let proxy_target = watch::Sender::new(Some(sender.process.get_address("grpc").into()));
        tokio::spawn(run_proxy(listener, proxy_target.subscribe()));
        let verifier = start_verifier(&verifier_flags).await;
        let cluster =
            Self { sender, verifier, verifier_flags, proxy_target, _webhook_port: webhook_port };
        cluster.wait_until_synchronized().await;
        cluster
    }

    pub fn disconnect_verifier(&self) {
        self.proxy_target.send_replace(None);
    }

    pub fn connect_verifier(&self) {
        let address = Some(self.sender.process.get_address("grpc").to_owned());
        if *self.proxy_target.borrow() != address {
            self.proxy_target.send_replace(address);
        }
    }

    /// Connects the verifier, and waits until it has processed the sender's whole log.
    pub async fn wait_until_synchronized(&self) {
        self.connect_verifier();
        let inbox = self.verifier.create_inbox([]).await;
        // The first delivery can be part of the history, and the second then follows that history.
        for event_id in ["first", "second"] {
            self.enqueue_event(&inbox, event_id).await;
            wait_until("the verifier to record an outcome", async || {
                let mut stream = inbox.watch_events(event_id).await;
                stream.try_wait_for_outcome().await.is_ok()
            })
            .await;
        }
    }

    pub async fn restart_verifier(&mut self) {
        self.verifier.process.kill().await;
        self.verifier = start_verifier(&self.verifier_flags).await;
    }

    /// Kills the sender, and starts another on `storage`. A connected verifier stays connected.
    pub async fn restart_sender(&mut self, storage: Storage, flags: &[&str]) {
        let was_connected = self.proxy_target.send_replace(None).is_some();
        self.sender.process.kill().await;
        self.sender = SenderFixture::with_storage(storage, flags).await;
        if was_connected {
            self.connect_verifier();
        }
    }

    /// Returns a store that is restored from a backup of the sender's current state.
    pub async fn copy_store(&self) -> Storage {
        let backup = self.sender.client.clone().backup(v1::BackupRequest {}).await.unwrap();
        let storage = Storage::new_sled();
        storage.restore_backup(&backup.into_inner().path).await.unwrap();
        storage
    }

    /// Has retention remove every delivered delivery.
    pub async fn expire_deliveries(&mut self) {
        let storage = self.sender.storage.clone();
        self.restart_sender(storage.clone(), &["--retention", "1ms"]).await;
        wait_until("retention", async || {
            self.sender.list_deliveries(filter_by_state(State::Delivered)).await.is_empty()
        })
        .await;
        self.restart_sender(storage, &[]).await;
    }

    /// Fills a verifier that has `--max-memory 2MiB` with the requests of another inbox.
    pub async fn evict_records(&self) {
        let inbox = self.verifier.create_inbox([]).await;
        for index in 0..40 {
            let request = inbox.build_post(&index.to_string());
            fetch_status(request.header("x-padding", "p".repeat(30_000))).await;
        }
        let error = inbox.try_list_attempts(inbox.build_list_request("0")).await.unwrap_err();
        assert_eq!(error.code(), Code::OutOfRange);
    }

    /// Creates the inbox `name`, after deleting any that exists.
    pub async fn recreate_inbox(&self, name: &str, statuses: &[u32]) -> Inbox {
        let request = v1::DeleteInboxRequest { inbox: name.into() };
        let _ = self.verifier.connect_client().delete_inbox(request).await;
        let script = statuses.iter().copied().map(build_status_step).collect();
        let request = v1::CreateInboxRequest { name: name.into(), script, ..Default::default() };
        self.verifier.try_create_inbox(request).await.unwrap()
    }

    /// Enqueues a delivery that retries only on RetryNow, and returns its id.
    pub async fn enqueue_event(&self, inbox: &Inbox, event_id: &str) -> String {
        let request = build_request(&inbox.url, build_policy(HOUR_MS, 5));
        self.sender.enqueue(v1::EnqueueRequest { event_id: event_id.into(), ..request }).await
    }
}
