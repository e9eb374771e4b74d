//! The Rust test kit.

use std::time::Duration;

use hookproof::{Dial, Hookproof, Result, Retry, Step, shot, signing, v1};
use hookproof_integration_tests::shell::Shell;

const HOUR: Duration = Duration::from_hours(1);
const SHORT_DELAY: Duration = Duration::from_millis(20);

/// Widens the late tolerance, so that a loaded machine does not make a retry late.
fn widen_tolerance(verify: hookproof::Verify) -> hookproof::Verify {
    verify.tolerance(Duration::from_millis(15), Duration::from_secs(20))
}

#[tokio::test]
async fn signed_delivery_succeeds_after_retries_and_is_traced() -> Result {
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([500, 500, 200]).signing(signing("stripe", "secret")).await?;
    let delivery =
        hookproof.send(&inbox, "{}").retry(Retry::attempts(4).backoff(SHORT_DELAY, 2.0)).await?;
    assert_eq!(widen_tolerance(delivery.verify()).assert_delivered().await.attempts.len(), 3);
    assert_eq!(inbox.attempts().await?[2].signature(), v1::SignatureCheck::Valid);
    assert!(hookproof.trace(&delivery.id, &["outcome"]).await?.spans.len() > 3);
    Ok(())
}

#[tokio::test]
async fn dead_letter_is_replayed() -> Result {
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([400, 200]).await?;
    let delivery = hookproof.send(&inbox, "{}").await?;
    let first_run = delivery.assert_dead_lettered().await;
    assert!(delivery.replay("ops", "mended").await?);
    delivery.verify().after(&first_run).assert_delivered().await;
    Ok(())
}

#[tokio::test]
#[should_panic(expected = "expected delivered, but the sender reports dead_lettered")]
async fn failed_assertion_prints_the_verifiers_report() {
    let hookproof = Hookproof::start().await.unwrap();
    let inbox = hookproof.inbox([404]).await.unwrap();
    hookproof.send(&inbox, "{}").await.unwrap().assert_delivered().await;
}

#[tokio::test]
async fn held_request_is_streamed_before_its_response() -> Result {
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([Step::status(503).barrier("gate"), 200.into()]).await?;
    let delivery = hookproof.send(&inbox, "{}").retry(Retry::schedule([HOUR])).await?;
    assert!(inbox.events().await?.next_attempt().await?.answer.is_none());
    assert_eq!(inbox.release("gate").await?, 1);
    delivery.retry_now(1).await?;
    delivery.assert_delivered().await;
    Ok(())
}

#[tokio::test]
async fn external_sender_is_verified_against_its_declared_policy() -> Result {
    let verifying_kit = Hookproof::start().await?;
    let sending_kit = Hookproof::start().await?;
    let inbox = verifying_kit.inbox([v1::Fault::Reset.into(), Step::status(200)]).await?;
    let delivery = sending_kit.send(&inbox.url, "{}").retry(Retry::schedule([SHORT_DELAY])).await?;
    assert_eq!(delivery.ended().await?.state(), v1::State::Delivered);
    widen_tolerance(inbox.verify(Retry::schedule([SHORT_DELAY])))
        .quiet_period(SHORT_DELAY)
        .assert_delivered()
        .await;
    assert_eq!(inbox.verify(Retry::schedule([HOUR])).await?.findings[0].rule, "retry-early");
    Ok(())
}

#[tokio::test]
async fn forged_shot_is_rejected_through_joined_daemons() -> Result {
    let shell = Shell::with_daemons().await;
    let connect_daemon = |name| Dial::plain(shell.get_daemon_address(name)).connect();
    let hookproof = Hookproof::join(connect_daemon("sender")?, connect_daemon("verifier")?);
    let inbox = hookproof.inbox([200]).signing(signing("github", "secret")).await?;
    let forged = v1::Shot { secret: Some("guess".into()), ..shot("evt_2", "{}") };
    let replies = hookproof.fire(&inbox, [shot("evt_1", "{}"), forged]).together().await?;
    assert_eq!(replies.iter().map(|reply| reply.status).collect::<Vec<_>>(), [200, 401]);
    Ok(())
}
