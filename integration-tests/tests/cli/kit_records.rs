//! Which run the Rust kit and `inbox verify` evaluate, and which bodies the kit returns.

use hookproof::{Dial, Hookproof, Result, Retry, Step};
use hookproof_integration_tests::shell::Shell;

/// More than `Delivery.replays` lists.
const REPLAY_COUNT: u32 = 102;

#[tokio::test]
async fn assertions_evaluate_the_latest_run() -> Result {
    let shell = Shell::with_daemons().await;
    let connect_daemon = |name| Dial::plain(shell.get_daemon_address(name)).connect();
    let hookproof = Hookproof::join(connect_daemon("sender")?, connect_daemon("verifier")?);
    let inbox = hookproof.inbox([Step::status(200).times(REPLAY_COUNT), 400.into()]).await?;
    let delivery = hookproof.send(&inbox, "{}").retry(Retry::attempts(1)).await?;
    let first_verdict = delivery.assert_delivered().await;
    for run in 1..=REPLAY_COUNT {
        assert_eq!(delivery.ended().await?.run, run);
        assert!(delivery.replay("operator", "reason").await?);
    }

    for verify in [delivery.verify(), inbox.verify(Retry::attempts(1))] {
        assert_eq!(verify.assert_dead_lettered().await.outcome.unwrap().run, REPLAY_COUNT + 1);
    }
    let verdict = shell.capture_json(&format!("inbox verify {}", inbox.name)).await;
    assert_eq!(verdict["outcome"]["run"], REPLAY_COUNT + 1);
    let second_verdict = delivery.verify().after(&first_verdict).assert_delivered().await;
    assert_eq!(second_verdict.outcome.unwrap().run, 2);
    Ok(())
}

#[tokio::test]
async fn streamed_attempt_has_its_whole_body() -> Result {
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([200]).await?;
    let payload = vec![b'a'; 300_000];
    hookproof.send(&inbox, payload.clone()).await?;
    assert!(inbox.events().await?.next_attempt().await?.body == payload);
    Ok(())
}
