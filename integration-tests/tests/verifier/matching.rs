//! MatchEvents and `VerifyRequest.expect_request`.

use hookproof_integration_tests::{from_millis, with_timeout};
use hookproof_proto::v1::{self, RequestMatcher};
use serde_json::json;
use tokio::net::TcpListener;
use tonic::{Code, Status};

use crate::fixture::*;

/// Builds a request that evaluates only what has arrived.
fn build_request(matcher: RequestMatcher, count: Option<u32>) -> v1::MatchEventsRequest {
    v1::MatchEventsRequest {
        matcher: Some(matcher),
        count,
        timeout: from_millis(1),
        quiet_period: from_millis(1),
        ..Default::default()
    }
}

async fn try_match(
    inbox: &Inbox,
    request: v1::MatchEventsRequest,
) -> Result<v1::MatchEventsResponse, Status> {
    let request = v1::MatchEventsRequest { inbox: inbox.name.clone(), ..request };
    Ok(with_timeout("the match", inbox.client.clone().match_events(request)).await?.into_inner())
}

async fn match_once(inbox: &Inbox, matcher: RequestMatcher) -> v1::MatchEventsResponse {
    try_match(inbox, build_request(matcher, None)).await.unwrap()
}

fn build_schema_matcher(schema: serde_json::Value) -> RequestMatcher {
    RequestMatcher { json_schema: schema.to_string(), ..Default::default() }
}

#[tokio::test]
async fn miss_shows_the_closest_request_and_its_differences() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    let paid = r#"{"type":"paid","data":{"amount":42,"currency":"eur","token":"s3cret"}}"#;
    for (event_id, body) in [("far", r#"{"type":"paid"}"#), ("near", paid), ("text", "hello")] {
        let request = inbox.http.post(format!("{}/orders?key=s3cret", inbox.url));
        let request = request.header("x-event-id", event_id).header("Authorization", "s3cret");
        fetch_status(request.header("X-Tenant", "acme").body(body)).await;
    }
    let matcher = RequestMatcher {
        method: "post".into(),
        path: "/orders".into(),
        headers: [("X-TENANT".into(), "acme".into())].into(),
        present_headers: vec!["authorization".into()],
        absent_headers: vec!["cookie".into()],
        json_subset: r#"{"data":{"currency":"eur","amount":42.0}}"#.into(),
        ..Default::default()
    };
    let hit = match_once(&inbox, matcher.clone()).await;
    assert!(hit.passed, "{}", hit.report);
    assert_eq!((hit.matches.len(), &hit.matches[0].body[..]), (1, paid.as_bytes()));

    let wrong = RequestMatcher {
        method: "PUT".into(),
        path: "/".into(),
        headers: [("x-tenant".into(), "other".into())].into(),
        present_headers: vec!["cookie".into()],
        absent_headers: vec!["authorization".into()],
        json_subset: r#"{"data":{"currency":"eur","amount":43}}"#.into(),
        ..matcher
    };
    let miss = match_once(&inbox, wrong).await;
    assert!(!miss.passed && !miss.inconclusive);
    assert_eq!(miss.closest.unwrap().event_id, "near");
    assert_eq!(
        miss.differences,
        [
            r#"method: expected "PUT", got "POST""#,
            "path: expected /, got /orders",
            r#"header x-tenant: expected "other", got "acme""#,
            "header cookie: expected a value, got nothing",
            r#"header authorization: expected nothing, got "***""#,
            "body /data/amount: expected 43, got 42",
        ]
    );
    assert!(miss.report.contains("Closest:   event \"near\": POST /orders?key=*** {"));
    assert!(!miss.report.contains("s3cret"), "{}", miss.report);
}

#[tokio::test]
async fn json_conditions_read_a_form_and_json_that_is_declared_as_one() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    for (body, json) in [("b=x+y&a=1", r#"{"a":"1","b":"x y"}"#), ("42", "42")] {
        let request = inbox.http.post(&inbox.url).body(body);
        fetch_status(request.header("content-type", "application/x-www-form-urlencoded")).await;
        let matcher = RequestMatcher { json: json.into(), ..Default::default() };
        let response = match_once(&inbox, matcher).await;
        assert!(response.passed, "{}", response.report);
    }
}

#[tokio::test]
async fn count_is_exact_and_ignores_retries_and_rejected_requests() {
    let verifier = VerifierFixture::start(&[]).await;
    let request = v1::CreateInboxRequest {
        r#match: [("/live".into(), "true".into())].into(),
        ..Default::default()
    };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    let count_events = async |count, after_cursor: &str| {
        let request = build_request(RequestMatcher::default(), Some(count));
        let request = v1::MatchEventsRequest { after_cursor: after_cursor.into(), ..request };
        try_match(&inbox, request).await.unwrap()
    };
    inbox.post_event("filtered").await;
    assert!(count_events(0, "").await.passed);
    assert!(count_events(1, "").await.differences[0].contains("did not accept it"));
    for event_id in ["a", "a", "b"] {
        fetch_status(inbox.build_post(event_id).body(r#"{"live":true}"#)).await;
    }
    for count in 0..4 {
        let response = count_events(count, "").await;
        assert_eq!((response.passed, response.count), (count == 2, 2), "{}", response.report);
    }
    assert!(count_events(0, &count_events(2, "").await.cursor).await.passed);
}

#[tokio::test]
async fn call_waits_for_expected_events_and_then_for_surplus_ones() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    let request = v1::MatchEventsRequest {
        count: Some(1),
        timeout: from_millis(100_000),
        quiet_period: from_millis(100_000),
        ..Default::default()
    };
    let post_events = async {
        inbox.post_event("a").await;
        inbox.post_event("b").await;
    };
    let (response, ()) = tokio::join!(try_match(&inbox, request), post_events);
    let report = response.unwrap().report;
    assert!(report.starts_with("FAILED: expected exactly 1 event"), "{report}");
    assert!(report.contains("event \"b\": POST / {}"), "{report}");
}

#[tokio::test]
async fn schema_errors_name_their_pointer_and_no_reference_is_fetched() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    fetch_status(inbox.build_post("a").body(r#"{"n":"7","at":"today"}"#)).await;
    let build_schema = |n_type: &str, format: &str| {
        json!({
            "$defs": {"n": {"type": n_type}},
            "properties": {"n": {"$ref": "#/$defs/n"}, "at": {"format": format}},
        })
    };
    assert!(match_once(&inbox, build_schema_matcher(build_schema("string", "regex"))).await.passed);
    let mut miss = match_once(&inbox, build_schema_matcher(build_schema("integer", "date"))).await;
    miss.differences.sort();
    assert_eq!(
        miss.differences,
        [r#"body /at: "today" is not a "date""#, r#"body /n: "7" is not of type "integer""#]
    );
    // A reference cycle must not overflow the stack.
    let cycle = json!({"allOf": [{"$ref": "#"}], "required": ["missing"]});
    let result = try_match(&inbox, build_request(build_schema_matcher(cycle), None)).await;
    assert!(result.map_or_else(|error| error.code() == Code::InvalidArgument, |miss| !miss.passed));

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let remote_url = format!("http://{}/schema.json", listener.local_addr().unwrap());
    for (matcher, field) in [
        (build_schema_matcher(json!({"$ref": remote_url})), "matcher.json_schema: "),
        (build_schema_matcher(json!({"type": "intger"})), "matcher.json_schema: "),
        (RequestMatcher { json: "{".into(), ..Default::default() }, "matcher.json: "),
    ] {
        let error = try_match(&inbox, build_request(matcher, None)).await.unwrap_err();
        assert!(error.message().starts_with(field), "{error}");
    }
    assert!(listener.into_std().unwrap().accept().is_err(), "the schema was fetched");
}

#[tokio::test]
async fn evicted_body_makes_the_absence_of_a_match_inconclusive() {
    let verifier = VerifierFixture::start(&["--max-memory", "16MiB"]).await;
    let inbox = verifier.create_inbox([]).await;
    fetch_status(inbox.build_post("first").body(r#"{"type":"paid"}"#)).await;
    for index in 0..40 {
        fetch_status(inbox.build_post(&index.to_string()).body(vec![b'x'; 400_000])).await;
    }
    assert!(inbox.list_attempts("first").await[0].body_dropped);
    let matcher = RequestMatcher { json: r#"{"type":"paid"}"#.into(), ..Default::default() };
    let response = try_match(&inbox, build_request(matcher.clone(), Some(0))).await.unwrap();
    assert!(response.inconclusive && !response.passed, "{}", response.report);
    let request = inbox.build_verify_request("first", None);
    let verdict =
        inbox.verify(v1::VerifyRequest { expect_request: Some(matcher), ..request }).await;
    assert!(verdict.inconclusive, "{}", verdict.report);
}

#[tokio::test]
async fn expect_request_applies_to_every_attempt() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(503), build_status_step(200)]).await;
    fetch_status(inbox.build_post("a").header("x-tenant", "acme")).await;
    inbox.post_event("a").await;
    let verify = async |matcher| {
        let request = v1::VerifyRequest {
            expect_request: Some(matcher),
            quiet_period: from_millis(0),
            ..inbox.build_verify_request("a", Some(build_declared_policy(2, 0)))
        };
        inbox.verify(request).await
    };
    assert!(verify(RequestMatcher { json: "{ }".into(), ..Default::default() }).await.passed);
    let present_headers = vec!["x-tenant".into()];
    let verdict = verify(RequestMatcher { present_headers, ..Default::default() }).await;
    assert_eq!((list_rules(&verdict), verdict.findings[0].attempt), (vec!["request-mismatch"], 2));
}

#[tokio::test]
async fn count_is_inconclusive_if_a_request_may_be_one_more_event() {
    let verifier = VerifierFixture::start(&[]).await;
    for (pointer, bodies, count, expected) in [
        ("/id", &[r#"{"type":"paid"}"#][..], 0, "the inbox rejected a request"),
        ("/*/id", &[r#"[{"id":"a"},{"id":"b"}]"#], 1, "a request with a batch"),
        ("", &["{}", "{}"], 1, "repeated after a success"),
    ] {
        let place = (!pointer.is_empty()).then(|| v1::locator::Place::JsonPointer(pointer.into()));
        let event_id = place.map(|place| v1::Locator { place: Some(place) });
        let request = v1::CreateInboxRequest { event_id, ..Default::default() };
        let inbox = verifier.try_create_inbox(request).await.unwrap();
        for body in bodies {
            fetch_status(inbox.http.post(&inbox.url).body(*body)).await;
        }
        let request = build_request(RequestMatcher::default(), Some(count));
        let response = try_match(&inbox, request).await.unwrap();
        assert!(response.inconclusive && response.report.contains(expected), "{}", response.report);
    }
}

#[tokio::test]
async fn multipart_uploads_that_differ_in_one_binary_byte_are_two_events() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    for byte in [0xfe, 0xff] {
        let head = b"--b\r\ncontent-disposition: form-data; name=f\r\n\r\n";
        let request = inbox.http.post(&inbox.url).body([&head[..], &[byte], b"\r\n--b--"].concat());
        fetch_status(request.header("content-type", "multipart/form-data; boundary=b")).await;
    }
    let response = try_match(&inbox, build_request(RequestMatcher::default(), Some(2))).await;
    assert!(response.unwrap().passed);
}
