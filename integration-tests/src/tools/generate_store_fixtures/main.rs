//! `generate-store-fixtures BINARY_DIRECTORY OUTPUT_DIRECTORY` fills one store of each kind through
//! the `hookproof-sender` in `BINARY_DIRECTORY`, and saves it with a recording of that sender's
//! responses. `fixtures/stores/README.md` has the full command.

mod workload;

use std::{env, fs, path::Path, process::Command, time::SystemTime};

use anyhow::{Context, bail, ensure};
use hookproof_integration_tests::{
    postgres::{PostgresServer, get_program_path},
    sender::{SenderFixture, Storage, copy_files},
    set_binary_directory,
    store_fixture::{FixtureKind, build_sender_flags},
};
use hookproof_proto::{signing::to_unix_seconds, v1};

use crate::workload::{Workload, start_receiver};

/// The start of the year 2090. No duration in the API exceeds ten years, so in a store with
/// present-day timestamps, retention and due times would eventually change the contents.
const MIN_UNIX_SECONDS: u64 = 3_786_912_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, binary_directory, output_directory] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: generate-store-fixtures BINARY_DIRECTORY OUTPUT_DIRECTORY");
    };
    ensure!(
        to_unix_seconds(SystemTime::now()) >= MIN_UNIX_SECONDS,
        "the clock is before 2090; run this under libfaketime, as fixtures/stores/README.md shows"
    );
    set_binary_directory(binary_directory.into());
    fs::create_dir(output_directory)
        .with_context(|| format!("cannot create {output_directory}"))?;
    for kind in FixtureKind::ALL {
        let directory = Path::new(output_directory).join(kind.get_directory_name());
        fs::create_dir(&directory)?;
        generate_fixture(kind, &directory).await?;
    }
    Ok(())
}

async fn generate_fixture(kind: FixtureKind, directory: &Path) -> anyhow::Result<()> {
    let server = (kind == FixtureKind::Postgres).then(|| PostgresServer::start(None));
    let storage = match &server {
        Some(server) => Storage::Postgres(server.url.clone()),
        None => Storage::new_sled(),
    };
    if kind == FixtureKind::SledEncrypted {
        fs::write(directory.join("test-key"), "not-a-secret-the-key-of-one-test-fixture\n")?;
    }
    let receiver = start_receiver();
    let flags = build_sender_flags(kind, directory, &receiver.url);
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let mut sender = SenderFixture::with_storage(storage.clone(), &flags).await;

    let mut recording = Workload::populate_store(&sender).await;
    recording.add_store_contents(&sender).await;
    recording.write_to(directory)?;

    match kind {
        FixtureKind::SledStopped | FixtureKind::SledEncrypted => {
            ensure!(sender.process.terminate().await.success(), "the sender did not stop cleanly");
            copy_files(&storage.get_path(), &directory.join("store"))?;
        }
        FixtureKind::SledKilled => {
            workload::start_hanging_attempt(&sender, &receiver).await;
            sender.process.kill().await;
            copy_files(&storage.get_path(), &directory.join("store"))?;
        }
        FixtureKind::Backup => {
            let backup = sender.client.backup(v1::BackupRequest {}).await?.into_inner();
            fs::write(directory.join("store.backup"), fs::read(backup.path)?)?;
        }
        FixtureKind::Postgres => {
            ensure!(sender.process.terminate().await.success(), "the sender did not stop cleanly");
            let url = &server.as_ref().expect("the server was started above").url;
            fs::write(directory.join("dump.sql"), dump_database(url)?)?;
        }
    }
    Ok(())
}

/// Returns plain SQL statements, without comments or psql commands, so that any client can run it.
fn dump_database(url: &str) -> anyhow::Result<String> {
    let output = Command::new(get_program_path("pg_dump"))
        .args(["--inserts", "--no-owner", "--no-privileges", url])
        .output()
        .context("cannot run pg_dump")?;
    ensure!(output.status.success(), "pg_dump: {}", String::from_utf8_lossy(&output.stderr));
    let is_sql = |line: &&str| !(line.starts_with(['\n', '\\']) || line.starts_with("--"));
    Ok(String::from_utf8(output.stdout)?.split_inclusive('\n').filter(is_sql).collect())
}
