//! The Rust kit's assertions on an application's own deliveries and requests.

use std::time::Duration;

use hookproof::{Hookproof, Matcher, RequestExt, Result, Retry, signing, v1};
use hookproof_integration_tests::{get_binary_path, shell::Shell, with_timeout};
use serde_json::json;

const SHORT_DELAY: Duration = Duration::from_millis(20);
const LATE_TOLERANCE: Duration = Duration::from_secs(20);

#[tokio::test]
async fn published_event_is_found_matched_and_replayed() -> Result {
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([400, 200]).await?;
    let tenant = hookproof.tenant("acme");
    let endpoint =
        tenant.endpoint(&inbox).event_types(["invoice.*"]).retry(Retry::attempts(3)).await?;
    assert!(endpoint.secret.is_some());
    assert!(tenant.publish("user.created", "{}").await?.deliveries.is_empty());
    let published = tenant.publish("invoice.paid", r#"{"id":7,"total":42}"#).await?;

    let delivery = inbox.delivery().await?;
    assert_eq!(delivery.id, published.deliveries[0].id);
    delivery.verify().expect_policy(Retry::attempts(3)).assert_dead_lettered().await;
    let verdict = delivery.verify().expect_policy(Retry::attempts(4)).await?;
    assert_eq!(verdict.findings[0].rule, "policy-mismatch");
    published.deliveries[0].assert_dead_lettered().await;

    assert_eq!(endpoint.replay("ops", "fixed").await?, 1);
    let matcher = Matcher::new().json(json!({"total": 42, "id": 7})).present_header("Webhook-Id");
    inbox.verify_event().expect_request(matcher.clone()).assert_delivered().await;
    delivery.verify().run(1).expect_attempts(1).assert_dead_lettered().await;
    let request = inbox.assert_event(matcher.clone()).await;
    assert_eq!(request.get_header("X-Event-Id"), Some(&*published.event_id));
    assert_eq!(request.parse_json().unwrap()["total"], 42);
    assert_eq!(inbox.assert_events(1, matcher).await.len(), 1);
    inbox.assert_no_event(Matcher::new().json_subset(json!({"id": 8}))).await;

    endpoint.rotate_secret(LATE_TOLERANCE).await?;
    assert!(endpoint.update().disabled(true).await?.get().await?.disabled);
    endpoint.clone().delete().await?;
    assert!(endpoint.get().await.is_err());
    Ok(())
}

#[tokio::test]
#[should_panic(expected = "expected no event")]
async fn absence_assertion_fails_for_an_event_that_is_in_flight() {
    let hookproof = Hookproof::start().await.unwrap();
    let inbox = hookproof.inbox([200]).await.unwrap();
    let delivery = hookproof.send(&inbox, "{}").await.unwrap();
    let wait_for_claim =
        async { while delivery.get().await.unwrap().state() == v1::State::Scheduled {} };
    with_timeout("the first attempt", wait_for_claim).await;
    inbox.match_events(Matcher::new()).count(0).quiet_period(Duration::ZERO).assert_passed().await;
}

#[tokio::test]
#[should_panic(expected = "expected delivered, but it was dead-lettered")]
async fn delivery_to_a_url_is_asserted_by_the_senders_record() {
    let hookproof = Hookproof::start().await.unwrap();
    let inbox = hookproof.inbox([404]).await.unwrap();
    hookproof.send(&inbox.url, "{}").await.unwrap().assert_delivered().await;
}

#[tokio::test]
async fn missing_delivery_is_an_error_with_the_diagnosis() -> Result {
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([200]).await?;
    let error = inbox.delivery().event_id("evt_1").timeout(SHORT_DELAY).await.err().unwrap();
    assert!(error.to_string().contains("was never enqueued or published"), "{error}");
    Ok(())
}

#[tokio::test]
async fn contract_file_supplies_the_policy_and_the_tolerances() -> Result {
    let shell = Shell::new();
    shell.write_file("kept.toml", "[policy]\nschedule = ['20ms']\n[timing]\nlate = '1m'");
    shell.write_file("broken.toml", "[policy]\nschedule = ['1h']");
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([500, 200]).await?;
    let delivery = hookproof.send(&inbox, "{}").retry(Retry::schedule([SHORT_DELAY])).await?;
    let verify = |name| delivery.verify().contract(shell.get_directory().join(name));

    assert_eq!(verify("kept.toml").assert_delivered().await.late_tolerance.unwrap().seconds, 60);
    let verdict = verify("broken.toml").tolerance(SHORT_DELAY, LATE_TOLERANCE).await?;
    assert_eq!(verdict.findings[0].rule, "retry-early");
    assert_eq!(verdict.late_tolerance.unwrap().seconds, 20);
    assert!(verify("absent.toml").await.unwrap_err().to_string().contains("cannot read"));
    assert!(verify("kept.toml").policy(Retry::attempts(1)).await.is_err());
    let plan = shell.capture_json("plan kept.toml").await;
    assert_eq!(plan["verify"]["policy"], json!({"schedule": ["0.020s"]}));
    Ok(())
}

#[tokio::test]
async fn signed_request_passes_each_kind_of_signature_check() -> Result {
    let hookproof = Hookproof::start().await?;
    let http = hookproof_runtime::tls::configure_http_client(
        hookproof_runtime::tls::build_rootless_config(),
    );
    let http = http.build().unwrap();
    for (scheme, offset, expected_status) in
        [("stripe", 0, 200), ("stripe", -3600, 401), ("twilio", 0, 200), ("mailgun", 0, 200)]
    {
        let inbox = hookproof.inbox([200]).signing(signing(scheme, "secret")).await?;
        let sign = hookproof.sign(r#"{"id":"evt_1"}"#, signing(scheme, "secret"));
        let signed = sign.url(&inbox.url).timestamp_offset(offset).await?;
        let request = (signed.headers.iter())
            .fold(http.post(&signed.url), |request, (name, value)| request.header(name, value));
        let status = request.body(signed.body).send().await.unwrap().status();
        assert_eq!(status, expected_status, "{scheme}");
    }
    let error = hookproof.sign("{}", v1::Signing::default()).await.unwrap_err();
    assert!(error.to_string().starts_with("signing.secrets: "), "{error}");
    Ok(())
}

#[tokio::test]
async fn audit_and_drill_run_as_test_functions() -> Result {
    let shell = Shell::new();
    let binary = get_binary_path("hookproof");
    shell.write_file("audit.toml", "[policy]\nschedule = ['20ms']\n[timing]\nlate = '20s'");
    let audit = hookproof::audit(shell.get_directory().join("audit.toml")).binary(&binary);
    let report = audit.only(&["permanent-statuses"]).assert_passed().await;
    assert_eq!((report.checks.len(), &*report.checks[0].status), (1, "passed"));

    // This receiver accepts forgeries.
    let hookproof = Hookproof::start().await?;
    let inbox = hookproof.inbox([200]).await?;
    let signing = "[signing]\nscheme = 'stripe'\nsecrets = ['whsec_example']";
    let event = r#"[[events]]
        body = '{"id":"{{event_id}}"}'"#;
    shell.write_file("drill.toml", format!("{signing}\n{event}"));
    let drill = || hookproof::drill(shell.get_directory().join("drill.toml")).binary(&binary);
    let report = drill().url(&inbox.url).only(&["wrong-secret"]).await?;
    assert!(!report.passed && report.to_string().contains("FAILED wrong-secret: "), "{report:?}");
    let error = drill().url(&inbox.url).only(&["typo"]).await.unwrap_err();
    assert!(error.to_string().contains("\"typo\" is not a check"), "{error}");
    let error = drill().binary(shell.get_directory().join("absent")).await.unwrap_err();
    assert!(error.to_string().contains("HOOKPROOF_BINARY"), "{error}");
    Ok(())
}
