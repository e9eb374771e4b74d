//! Jumps of the wall clock, injected with libfaketime.

use std::{fs, time::SystemTime};

use hookproof::Hookproof;
use hookproof_integration_tests::{
    Process, build_signing, build_verifier_command, sender::*, wrap_in_shell,
};
use hookproof_proto::{signing::to_unix_seconds, time::from_proto_or_zero, v1};
use tempfile::NamedTempFile;

#[tokio::test]
async fn wall_clock_jump_of_a_day_changes_neither_retry_delays_nor_measured_gaps() {
    for (jump, jump_seconds) in [("+1d", 86_400), ("-1d", -86_400)] {
        let storage = Storage::new_sled();
        let offset_file = NamedTempFile::new().unwrap();
        fs::write(&offset_file, "+0").unwrap();
        let faketime = format!(
            "export LD_PRELOAD=$(echo /usr/lib/*/faketime/libfaketimeMT.so.1) \
             FAKETIME_TIMESTAMP_FILE={} FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1; exec",
            offset_file.path().display()
        );
        let start_sender = async || {
            let mut command = wrap_in_shell(&faketime, &storage.build_command());
            SenderFixture::from_process(Process::start(&mut command).await, storage.clone())
        };
        let mut sender = start_sender().await;
        let verifier =
            Process::start(&mut wrap_in_shell(&faketime, &build_verifier_command())).await;
        let kit = Hookproof::join(sender.process.connect(), verifier.connect());
        let inbox = kit.inbox([500, 500, 200]).await.unwrap();
        let request = v1::EnqueueRequest {
            signing: Some(build_signing("timestamped-hmac", "secret")),
            ..build_request(&inbox.url, build_policy(1500, 3))
        };
        let id = sender.enqueue(request).await;
        sender.wait_for_attempt(&id, 1).await;
        fs::write(&offset_file, jump).unwrap();
        sender.wait_for_attempt(&id, 2).await;
        sender.process.kill().await;
        let delivery = start_sender().await.wait_for_outcome(&id).await;
        assert_eq!(list_statuses(&delivery), [500, 500, 200]);

        for attempt in &inbox.attempts().await.unwrap()[1..] {
            let gap = from_proto_or_zero(attempt.gap);
            assert!((1.485..60.0).contains(&gap.as_secs_f64()), "{jump}: {gap:?}");
            let header = attempt.headers.iter().find(|header| header.name == "x-webhook-timestamp");
            let signed_at: i64 = header.unwrap().value.parse().unwrap();
            let expected = to_unix_seconds(SystemTime::now()) as i64 + jump_seconds;
            assert!((signed_at - expected).abs() < 600, "signatures must use the wall clock");
        }
    }
}
