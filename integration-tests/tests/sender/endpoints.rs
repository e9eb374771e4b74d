//! EndpointService: fan-out, endpoint updates, secrets and validation.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use hookproof_integration_tests::{
    Process, Receiver, SECRET, build_command, build_signing, from_millis, has_valid_signature,
    sender::*,
};
use hookproof_proto::v1;
use tonic::Code;

use crate::assertions::{DELIVERED, assert_rejected};

pub fn build_endpoint(id: &str, url: &str) -> v1::Endpoint {
    v1::Endpoint {
        tenant: "acme".into(),
        id: id.into(),
        url: url.into(),
        policy: Some(build_policy(HOUR_MS, 3)),
        ..Default::default()
    }
}

pub fn build_publish_request(event_type: &str) -> v1::PublishRequest {
    v1::PublishRequest {
        tenant: "acme".into(),
        event_type: event_type.into(),
        payload: "{}".into(),
        ..Default::default()
    }
}

/// Publishes `count` events of the tenant `acme`, and returns the delivery ids.
pub async fn publish_events(sender: &SenderFixture, count: usize) -> Vec<String> {
    join_all((0..count).map(|_| sender.publish_event(build_publish_request("a"))))
        .await
        .into_iter()
        .flat_map(|response| response.delivery_ids)
        .collect()
}

#[tokio::test]
async fn publish_fans_out_once_to_matching_endpoints_of_its_tenant_only() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    for (tenant, id, types) in [
        ("acme", "all", &[][..]),
        ("acme", "both", &["invoice.*", "invoice.paid"]),
        ("acme", "exact", &["invoice.paid"]),
        ("acme", "near", &["invoice", "invoices.*", "invoice.paid.late"]),
        ("acme2", "foreign", &[]),
    ] {
        let event_types = types.iter().map(ToString::to_string).collect();
        sender
            .put_endpoint(v1::Endpoint {
                tenant: tenant.into(),
                event_types,
                ..build_endpoint(id, &receiver.url)
            })
            .await
            .unwrap();
    }
    let paid =
        v1::PublishRequest { event_id: "one".into(), ..build_publish_request("invoice.paid") };
    let ids = sender.publish_event(paid.clone()).await.delivery_ids;
    let deliveries = join_all(ids.iter().map(|id| sender.wait_for_outcome(id))).await;
    assert_eq!(
        deliveries.iter().map(|delivery| &delivery.labels["endpoint"]).collect::<Vec<_>>(),
        ["all", "both", "exact"]
    );
    let repeated = sender.publish_event(paid.clone()).await;
    assert_eq!((repeated.duplicate, repeated.delivery_ids), (true, ids.clone()));
    let changed = v1::PublishRequest { payload: "[]".into(), ..paid.clone() };
    assert_rejected(sender.endpoints.publish(changed).await, Code::AlreadyExists, &["\"one\""]);
    let unmatched = v1::PublishRequest { tenant: "empty".into(), ..paid };
    assert_eq!(
        [
            sender.publish_event(unmatched.clone()).await.duplicate,
            sender.publish_event(unmatched).await.duplicate
        ],
        [false, true]
    );

    assert_eq!(sender.purge_deliveries(filter_by_id(&ids[0])).await, 1);
    assert_eq!(
        sender.get_delivery(&ids[1]).await.payload,
        "{}",
        "purging one delivery must not delete the shared payload"
    );
    assert_rejected(sender.get_endpoint("acme", "foreign").await, Code::NotFound, &["foreign"]);
    let mut list_request =
        v1::ListEndpointsRequest { tenant: "acme".into(), page_size: 3, page_token: String::new() };
    list_request.page_token = sender
        .endpoints
        .list_endpoints(list_request.clone())
        .await
        .unwrap()
        .into_inner()
        .next_page_token;
    let last_page = sender.endpoints.list_endpoints(list_request).await.unwrap().into_inner();
    assert_eq!(
        (last_page.endpoints.len(), &last_page.endpoints[0].id[..], &last_page.next_page_token[..]),
        (1, "near", "")
    );
}

#[tokio::test]
async fn each_attempt_uses_the_current_url_headers_and_secrets() {
    let mut sender = SenderFixture::start().await;
    let old_receiver = Receiver::with_status(500);
    let new_receiver = Receiver::with_status(500);
    let headers = BTreeMap::from([("x-key".into(), "hidden".into())]);
    let first_secret = sender
        .put_endpoint(v1::Endpoint {
            headers: headers.clone(),
            ..build_endpoint("a", &old_receiver.url)
        })
        .await
        .unwrap()
        .generated_secret;
    let id = &publish_events(&sender, 1).await[0];
    sender.wait_for_attempt(id, 1).await;

    let masked = sender.get_endpoint("acme", "a").await.unwrap();
    assert_eq!(
        (&masked.headers["x-key"][..], masked.signing.as_ref().unwrap().secrets.len()),
        ("***", 0)
    );
    assert_eq!(
        sender
            .put_endpoint(v1::Endpoint { url: new_receiver.url.clone(), headers, ..masked })
            .await
            .unwrap()
            .generated_secret,
        ""
    );
    let mut rotate_request =
        v1::RotateSecretRequest { tenant: "acme".into(), id: "a".into(), ..Default::default() };
    let second_secret = sender
        .endpoints
        .rotate_secret(rotate_request.clone())
        .await
        .unwrap()
        .into_inner()
        .generated_secret;
    sender.retry_now(id, 1).await.unwrap();
    sender.wait_for_attempt(id, 2).await;
    rotate_request.secret = SECRET.into();
    rotate_request.overlap = from_millis(0);
    sender.endpoints.rotate_secret(rotate_request).await.unwrap();
    sender.retry_now(id, 2).await.unwrap();

    let requests =
        [old_receiver.wait_for_requests(1).await, new_receiver.wait_for_requests(2).await].concat();
    let signed_by = requests.iter().map(|request| {
        [&first_secret[..], &second_secret, SECRET]
            .map(|secret| has_valid_signature(&build_signing("", secret), request))
    });
    assert_eq!(
        signed_by.collect::<Vec<_>>(),
        [[true, false, false], [true, true, false], [false, false, true]]
    );
    assert!(requests.iter().all(|request| request.get_header("x-key") == "hidden"));
}

#[tokio::test]
async fn invalid_endpoint_error_names_the_field() {
    let sender = SenderFixture::with_flags(&["--allow-net", "127.0.0.2/32"]).await;
    let receiver = Receiver::with_status(200);
    let build_valid_endpoint = || build_endpoint("a", "http://127.0.0.2:1/");
    for (invalid_endpoint, field) in [
        (build_endpoint("a", "gopher://x"), "url"),
        (build_endpoint("a", &receiver.url), "url"),
        (build_endpoint("a", &receiver.url.replace("127.0.0.1", "localhost")), "url"),
        (v1::Endpoint { tenant: String::new(), ..build_valid_endpoint() }, "tenant"),
        (
            v1::Endpoint {
                signing: Some(build_signing("", "not base64!")),
                ..build_valid_endpoint()
            },
            "signing.secrets[0]",
        ),
        (
            v1::Endpoint {
                headers: [("webhook-id".into(), "x".into())].into(),
                ..build_valid_endpoint()
            },
            "headers",
        ),
        (
            v1::Endpoint { policy: Some(build_policy(1, 0)), ..build_valid_endpoint() },
            "policy.max_attempts",
        ),
        (
            v1::Endpoint { event_types: vec!["*.paid".into()], ..build_valid_endpoint() },
            "event_types[0]",
        ),
        (v1::Endpoint { rate_limit: Some(-1.0), ..build_valid_endpoint() }, "rate_limit"),
    ] {
        assert_rejected(
            sender.put_endpoint(invalid_endpoint).await,
            Code::InvalidArgument,
            &[&format!("endpoint.{field}:")],
        );
    }
    assert_rejected(sender.get_endpoint("acme", "a").await, Code::NotFound, &[]);
}

#[tokio::test]
async fn secret_key_encrypts_secrets_on_disk_and_a_wrong_key_is_reported() {
    let storage = Storage::new_sled();
    let receiver = Receiver::with_status(200);
    let directory = tempfile::tempdir().unwrap();
    let [key, wrong_key] = ["the-right-key-file", "the-wrong-key-file"].map(|name| {
        std::fs::write(directory.path().join(name), name).unwrap();
        directory.path().join(name).to_str().unwrap().to_owned()
    });
    let mut sender =
        SenderFixture::with_storage(storage.clone(), &["--secret-key-file", &key]).await;
    let headers = [("x-key".into(), "Zq8credentialXv".into())].into();
    sender
        .put_endpoint(v1::Endpoint {
            headers,
            signing: Some(build_signing("", SECRET)),
            ..build_endpoint("a", &receiver.url)
        })
        .await
        .unwrap();
    sender.process.kill().await;
    let database_text = String::from_utf8_lossy(&storage.read_stored_bytes().await).into_owned();
    assert!(!database_text.contains("Zq8credentialXv") && !database_text.contains(&SECRET[6..20]));
    for (flags, expected) in
        [(&["--secret-key-file", &wrong_key][..], "different key"), (&[], "give its key")]
    {
        let error = Process::capture_startup_error(storage.build_command().args(flags)).await;
        assert!(error.contains(expected), "{error}");
    }
    sender.restart().await;
    publish_events(&sender, 1).await;
    assert!(has_valid_signature(
        &build_signing("", SECRET),
        &receiver.wait_for_requests(1).await[0]
    ));
}

#[tokio::test]
async fn cli_puts_lists_publishes_disables_and_rotates() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let run_command = async |line: &str| {
        let mut command = build_command("hookproof");
        command
            .env("HOOKPROOF_SENDER", sender.process.get_address("grpc"))
            .args(line.split(' '))
            .args(["--tenant", "acme"]);
        let output = command.output().await.unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };
    let created = run_command(&format!(
        "endpoint put {} --id billing --event-type invoice.* -H x-key:kept",
        receiver.url
    ))
    .await;
    let rotated = run_command("endpoint rotate billing").await;
    run_command("endpoint disable billing --reason upgrade").await;
    assert!(run_command("endpoint list").await.contains("disabled: upgrade"));
    run_command("endpoint enable billing").await;
    assert_eq!(
        get_outcome(
            &sender.wait_for_outcome(&run_command("publish invoice.paid -d {}").await).await
        ),
        DELIVERED
    );
    let request = &receiver.list_requests()[0];
    assert!(
        [created.lines().last().unwrap(), &rotated]
            .iter()
            .all(|secret| has_valid_signature(&build_signing("", secret), request))
    );
    assert_eq!(request.get_header("x-key"), "kept");
    run_command("endpoint delete billing").await;
    assert_eq!(run_command("endpoint list --format json").await, r#"{"endpoints":[]}"#);
}

#[tokio::test]
async fn masked_password_is_kept_for_the_same_host_and_rejected_for_another() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    // Masking percent-encodes this path, which makes the masked URL exceed the URL length limit.
    let url = format!("{}/{}", receiver.url.replace("://", "://user:pass@"), "é".repeat(2800));
    let masked = sender.put_endpoint(build_endpoint("a", &url)).await.unwrap().endpoint.unwrap();
    sender.wait_for_outcome(&publish_events(&sender, 1).await[0]).await;
    let with_masked_url =
        |url: String| v1::Endpoint { url: url.replace("://", "://user:***@"), ..masked.clone() };
    sender.put_endpoint(with_masked_url(format!("{}/moved", receiver.url))).await.unwrap();
    publish_events(&sender, 1).await;
    assert!(
        receiver
            .wait_for_requests(2)
            .await
            .iter()
            .all(|request| request.get_header("authorization") == "Basic dXNlcjpwYXNz")
    );
    assert_rejected(
        sender.put_endpoint(with_masked_url("http://127.0.0.1:1/".into())).await,
        Code::InvalidArgument,
        &["endpoint.url", "***"],
    );
}
