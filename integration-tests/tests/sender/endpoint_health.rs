//! The health that an endpoint shows, and the changes of it that Watch reports.

use std::sync::atomic::Ordering::SeqCst;

use hookproof_integration_tests::{Receiver, build_command, sender::*};
use hookproof_proto::v1::{
    self, endpoint_change::Kind, endpoint_health::BreakerState, watch_deliveries_response::Event,
};

use crate::endpoints::{build_endpoint, build_publish_request, publish_events};

async fn run_command(sender: &SenderFixture, arguments: &str) -> String {
    let mut command = build_command("hookproof");
    command.args(arguments.split(' ')).args(["--sender", sender.process.get_address("grpc")]);
    String::from_utf8(command.output().await.unwrap().stdout).unwrap()
}

#[tokio::test]
async fn health_shows_the_success_rate_last_error_backlog_and_breaker_after_a_restart() {
    let mut sender = SenderFixture::start().await;
    let (receiver, status) = Receiver::with_mutable_status(200);
    sender.put_endpoint(build_endpoint("a", &receiver.url)).await.unwrap();
    let unused = v1::EndpointHealth { breaker: BreakerState::Closed.into(), ..Default::default() };
    assert_eq!(sender.get_endpoint_health("acme", "a").await, unused);
    for (next_status, count) in [(200, 3), (502, 5)] {
        status.store(next_status, SeqCst);
        for id in publish_events(&sender, count).await {
            sender.wait_for_attempt(&id, 1).await;
        }
    }
    // The second of these is in no queue until the first has ended.
    for _ in 0..2 {
        let request = v1::PublishRequest { ordering_key: "k".into(), ..build_publish_request("a") };
        sender.publish_event(request).await;
    }
    sender.kill_and_restart().await;

    let health = sender.get_endpoint_health("acme", "a").await;
    assert_eq!(
        (health.success_rate, health.recent_attempts, health.backlog, health.breaker()),
        (Some(0.375), 8, 7, BreakerState::Open)
    );
    assert_eq!(health.last_error.unwrap().status, 502);
    assert!(health.last_error_time.is_some() && health.failing_since_time.is_some());
    let text = run_command(&sender, "endpoint get a --tenant acme").await;
    assert!(text.contains("38% of the last 8 attempts") && text.contains("Z  502"), "{text}");
    let json = run_command(&sender, "endpoint list --tenant acme --format json").await;
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["endpoints"][0]["health"]["backlog"], "7", "{json}");
}

#[tokio::test]
async fn watch_reports_that_the_breaker_opened_the_endpoint_recovered_and_it_was_disabled() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[500, 500, 500, 500, 500, 500, 200]);
    let policy = Some(build_policy(1, 10));
    let endpoint = v1::Endpoint { policy, ..build_endpoint("a", &receiver.url) };
    sender.put_endpoint(endpoint.clone()).await.unwrap();
    sender.wait_for_outcome(&publish_events(&sender, 1).await[0]).await;
    let removed = Receiver::with_status(410);
    sender.put_endpoint(v1::Endpoint { url: removed.url.clone(), ..endpoint }).await.unwrap();
    let last_id = publish_events(&sender, 1).await.remove(0);

    let mut changes = Vec::new();
    for message in sender.watch_deliveries(None, "").await.read_until_outcomes(2).await {
        if let Some(Event::Attempt(v1::Attempt { number, endpoint_change: Some(change), .. })) =
            message.event
        {
            assert_eq!((change.tenant.as_str(), change.endpoint_id.as_str()), ("acme", "a"));
            changes.push((number, change.kind()));
        }
    }
    assert_eq!(changes, [(5, Kind::BreakerOpened), (7, Kind::Recovered), (1, Kind::Disabled)]);
    let text = run_command(&sender, &format!("watch {last_id} --until-outcome")).await;
    assert!(text.contains("endpoint a of acme was disabled: it answered 410 Gone"), "{text}");
}
