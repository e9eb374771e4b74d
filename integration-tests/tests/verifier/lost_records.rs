//! Verdicts for events whose records and tombstones have been evicted.

use futures_util::{StreamExt, stream};
use hookproof_integration_tests::from_millis;
use hookproof_proto::v1;

use crate::fixture::*;

async fn verify_single_attempt(inbox: &Inbox, event_id: &str, cursor: &str) -> v1::VerifyResponse {
    let request = v1::VerifyRequest {
        expect_attempts: Some(1),
        quiet_period: from_millis(0),
        after_cursor: cursor.into(),
        ..inbox.build_verify_request(event_id, Some(build_declared_policy(3, 0)))
    };
    inbox.verify(request).await
}

#[tokio::test]
async fn event_repeated_after_eviction_is_inconclusive_and_a_new_event_passes() {
    let verifier = VerifierFixture::start(&["--max-memory", "2MiB"]).await;
    let inbox = verifier.create_inbox([]).await;
    for event_id in ["repeated", "replayed"] {
        inbox.post_event(event_id).await;
    }
    let post_filler = |number| fetch_status(inbox.build_post(&format!("filler-{number}")));
    stream::iter(0..4000).map(post_filler).buffer_unordered(8).count().await;

    inbox.post_event("new").await;
    let new_verdict = verify_single_attempt(&inbox, "new", "").await;
    assert!(new_verdict.passed, "{}", new_verdict.report);

    inbox.post_event("repeated").await;
    // An empty `event_id` selects the first event that appears to be new after the cursor.
    for (event_id, cursor) in [("repeated", ""), ("", new_verdict.cursor.as_str())] {
        let verdict = verify_single_attempt(&inbox, event_id, cursor).await;
        assert!(verdict.inconclusive, "{}", verdict.report);
        assert!(verdict.report.contains("--max-memory"), "{}", verdict.report);
    }

    // No record after this cursor is missing.
    inbox.post_event("replayed").await;
    let verdict = verify_single_attempt(&inbox, "replayed", &new_verdict.cursor).await;
    assert!(verdict.passed, "{}", verdict.report);
}
