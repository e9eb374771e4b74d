//! Power cuts and a full disk on a real ext4 file system.

use std::{fs, path::PathBuf, process::Command, sync::Arc};

use hookproof_integration_tests::{
    Receiver,
    load_generator::{LoadGenerator, generate_payload, read_env_count},
    sender::*,
};
use hookproof_proto::v1;
use rustix::process::Signal;
use tempfile::TempDir;

/// An ext4 file system in an image file. The image does not contain unsynced writes.
struct LoopDisk(Arc<TempDir>);

impl LoopDisk {
    fn new(size: &str) -> Self {
        let disk = Self(TempDir::new().unwrap().into());
        disk.run_script(&format!("mkdir disk && truncate -s {size} image"));
        disk.run_script("mkfs.ext4 -q -m 0 -E lazy_itable_init=0,lazy_journal_init=0 image");
        disk.mount_image();
        disk
    }

    fn run_script(&self, script: &str) {
        let output =
            Command::new("sh").args(["-c", script]).current_dir(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    /// The long commit interval stops the journal from syncing writes that the sender did not.
    fn mount_image(&self) {
        self.run_script("mount -o loop,commit=600 image disk");
    }

    fn resolve_path(&self, name: &str) -> PathBuf {
        self.0.path().join("disk").join(name)
    }

    fn get_storage(&self) -> Storage {
        Storage::Sled(self.resolve_path("store"), self.0.clone())
    }

    /// Kills the sender, and keeps only the writes that had reached the device.
    async fn cut_power(&self, sender: &mut SenderFixture) {
        sender.process.send_signal(Signal::STOP);
        // A thread stops only after its current write or sync has returned.
        let statuses = format!("/proc/{}/task/*/status", sender.process.get_pid());
        self.run_script(&format!("while grep -L 'T (stopped)' {statuses} | grep -q .; do :; done"));
        self.run_script("cp --sparse=always image snapshot");
        sender.process.kill().await;
        self.run_script("umount disk && mv snapshot image");
        self.mount_image();
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.resolve_path("")).output();
    }
}

/// Set `SOAK_ROUNDS` for a soak run.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root and loop devices"]
async fn no_acknowledged_delivery_is_lost_in_a_power_cut_on_ext4() {
    let disk = LoopDisk::new("3G");
    let load = LoadGenerator::new();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..read_env_count("SOAK_ROUNDS", 4) {
        let mut sender = SenderFixture::with_storage(disk.get_storage(), &[]).await;
        if round % 20 == 1 {
            assert!(load.send_batch(&mut sender.client, &[0, 8000, 32 << 20]).await);
        }
        let tasks = load.start_load(&sender.client, &mut random).await;
        disk.cut_power(&mut sender).await;
        tasks.join_all().await;
    }
    load.assert_nothing_lost(&SenderFixture::with_storage(disk.get_storage(), &[]).await).await;
}

#[tokio::test]
#[ignore = "needs root and loop devices"]
async fn full_disk_rejects_enqueue_and_deliveries_resume_when_space_is_freed() {
    let disk = LoopDisk::new("64M");
    let receiver = Receiver::with_statuses(&[500, 200]);
    let mut sender = SenderFixture::with_storage(disk.get_storage(), &[]).await;
    let pending_id = sender.enqueue(build_request(&receiver.url, build_policy(1000, 2))).await;
    sender.wait_for_attempt(&pending_id, 1).await;
    disk.run_script("cat /dev/zero > disk/filler; sync -f disk; true");
    let request = build_request(&receiver.url, build_policy(1, 2));
    let error = sender.client.enqueue(request.clone()).await.unwrap_err();
    assert_eq!(error.code(), tonic::Code::ResourceExhausted);
    assert!(error.message().contains("--disk-reserve"), "{error}");
    assert_eq!(sender.list_deliveries(None).await.len(), 1);
    fs::remove_file(disk.resolve_path("filler")).unwrap();
    assert_eq!(list_statuses(&sender.wait_for_outcome(&pending_id).await), [500, 200]);

    // When the sender fills the disk itself, it stops accepting at the reserve, and still delivers
    // everything that it accepted.
    let build_large_request = |index: usize| v1::EnqueueRequest {
        payload: generate_payload(&index.to_string(), 200_000),
        ..request.clone()
    };
    let mut accepted_ids = Vec::new();
    while let Ok(response) = sender.client.enqueue(build_large_request(accepted_ids.len())).await {
        accepted_ids.push(response.into_inner().delivery_id);
        assert!(accepted_ids.len() < 400, "the sender accepted more than the disk can store");
    }
    assert!(accepted_ids.len() > 10);
    sender.kill_and_restart().await;
    for id in accepted_ids {
        assert_eq!(sender.wait_for_outcome(&id).await.state(), v1::State::Delivered);
    }
}
