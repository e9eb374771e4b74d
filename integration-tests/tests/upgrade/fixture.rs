//! Starts the current sender on a copy of a fixture.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use hookproof_integration_tests::{
    Receiver, RecordedRequest,
    postgres::execute_sql,
    sender::{SenderFixture, Storage, copy_files, filter_by_event_id},
    store_fixture::{FixtureKind, IN_FLIGHT_EVENT_ID, Recording, build_sender_flags},
};

#[derive(Clone, Copy)]
pub struct Fixture {
    pub format: i32,
    pub kind: FixtureKind,
}

pub fn get_fixture_directory(Fixture { format, kind }: Fixture) -> PathBuf {
    let stores = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/stores"));
    stores.join(format!("format-{format}")).join(kind.get_directory_name())
}

/// Copies, restores or imports the fixture into a new store.
pub async fn load_storage(fixture: Fixture) -> Storage {
    let directory = get_fixture_directory(fixture);
    match fixture.kind {
        FixtureKind::SledStopped | FixtureKind::SledKilled | FixtureKind::SledEncrypted => {
            let storage = Storage::new_sled();
            copy_files(&directory.join("store"), &storage.get_path()).unwrap();
            storage
        }
        FixtureKind::Backup => {
            let storage = Storage::new_sled();
            storage.restore_backup(directory.join("store.backup").to_str().unwrap()).await.unwrap();
            storage
        }
        FixtureKind::Postgres => {
            // The dump names the schema `public`, so each test needs a database of its own.
            let server_url = env::var("TEST_DATABASE_URL").expect("TEST_DATABASE_URL is set");
            let database = format!("upgrade_{:x}", fastrand::u64(..));
            execute_sql(&server_url, &format!("CREATE DATABASE {database}")).await;
            let url = format!("{}/{database}", server_url.rsplit_once('/').unwrap().0);
            execute_sql(&url, &fs::read_to_string(directory.join("dump.sql")).unwrap()).await;
            Storage::Postgres(url)
        }
    }
}

pub struct UpgradedSender {
    pub sender: SenderFixture,
    /// The sender's proxy, which responds to every request with 200.
    pub receiver: Receiver,
    /// The requests that filled the store, and the responses of the released sender.
    pub recording: Recording,
}

impl UpgradedSender {
    /// Returns once the sender is idle.
    pub async fn start(fixture: Fixture) -> Self {
        Self::with_storage(fixture, load_storage(fixture).await).await
    }

    /// `storage` is the result of `load_storage` for `fixture`.
    pub async fn with_storage(fixture: Fixture, storage: Storage) -> Self {
        Self::with_edited_flags(fixture, storage, |_| {}).await
    }

    pub async fn with_edited_flags(
        fixture: Fixture,
        storage: Storage,
        edit_flags: impl FnOnce(&mut Vec<String>),
    ) -> Self {
        let directory = get_fixture_directory(fixture);
        let receiver = Receiver::with_status(200);
        let mut flags = build_sender_flags(fixture.kind, &directory, &receiver.url);
        edit_flags(&mut flags);
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let sender = SenderFixture::with_storage(storage, &flags).await;
        for delivery in sender.list_deliveries(filter_by_event_id(IN_FLIGHT_EVENT_ID)).await {
            sender.wait_for_outcome(&delivery.id).await;
        }
        Self { sender, receiver, recording: Recording::read_from(&directory).unwrap() }
    }

    /// Returns the only request that the receiver has for `event_id`.
    pub fn get_request(&self, event_id: &str) -> RecordedRequest {
        let mut requests = self.receiver.list_requests();
        requests.retain(|request| request.get_event_id() == event_id);
        assert_eq!(requests.len(), 1, "the number of requests for {event_id}");
        requests.remove(0)
    }
}
