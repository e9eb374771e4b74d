//! The calls that fill a fixture's store.

use std::time::{Duration, SystemTime};

use hookproof_integration_tests::{
    Receiver, SECRET, build_signing, from_millis,
    sender::*,
    store_fixture::{
        IN_FLIGHT_EVENT_ID, LARGE_PAYLOAD_PLACEHOLDER, ORIGIN, Recording, expand_payload,
    },
};
use hookproof_proto::v1::{self, Jitter, RetryAfter, RetryPolicy};
use http::Response;

const SECOND_SECRET: &str = "whsec_c2Vjb25kLXRlc3Qtc2VjcmV0LW9mLTI0";

/// The last path segment lists the status for each attempt, as in `/500,200`. The last repeats.
pub fn start_receiver() -> Receiver {
    Receiver::new(|request| async move {
        if request.get_event_id() == IN_FLIGHT_EVENT_ID {
            return std::future::pending().await;
        }
        let (_, statuses) = request.target.rsplit_once('/').expect("the target has a path");
        let status = statuses.split(',').take(request.get_attempt_number() as usize).last();
        let status = status.expect("the path lists a status");
        let mut response = Response::builder().status(status).header("x-receiver", "fixture");
        if status == "429" {
            response = response.header("retry-after", "7200");
        }
        response.body(format!("status {status}")).expect("the status is valid")
    })
}

/// Returns once the receiver holds an attempt that it will never answer.
pub async fn start_hanging_attempt(sender: &SenderFixture, receiver: &Receiver) {
    let request_count = receiver.list_requests().len();
    sender.enqueue(build_event(IN_FLIGHT_EVENT_ID, "200", build_policy(HOUR_MS, 1))).await;
    receiver.wait_for_requests(request_count + 1).await;
}

fn build_event(event_id: &str, statuses: &str, policy: RetryPolicy) -> v1::EnqueueRequest {
    v1::EnqueueRequest {
        event_id: event_id.into(),
        payload: format!(r#"{{"id":"{event_id}","note":"zoë"}}"#).into(),
        ..build_request(&format!("{ORIGIN}/{statuses}"), policy)
    }
}

/// Lists a policy of each shape, with its name. Each first delay is long enough to stay pending.
fn list_policies() -> Vec<(&'static str, RetryPolicy)> {
    let hours = |count: u64| from_millis(count * HOUR_MS);
    let exponential = RetryPolicy {
        max_attempts: Some(8),
        base_delay: hours(1),
        multiplier: Some(2.5),
        max_delay: hours(12),
        ..Default::default()
    };
    let schedule = RetryPolicy {
        schedule: [1, 2, 8].into_iter().filter_map(hours).collect(),
        ..Default::default()
    };
    let windows = vec![
        v1::Window { min: hours(1), max: hours(2) },
        v1::Window { min: hours(4), max: hours(6) },
    ];
    let with_jitter = |jitter: Jitter| RetryPolicy {
        jitter: jitter.into(),
        seed: Some(7),
        ..exponential.clone()
    };
    let every_option = RetryPolicy {
        jitter_ratio: Some(0.1),
        cap_after_jitter: true,
        retry_on: ["4xx", "5xx", "timeout", "!501"].map(String::from).into(),
        retry_after: RetryAfter::Replace.into(),
        max_retry_after: hours(3),
        attempt_timeout: from_millis(90_000),
        max_age: hours(72),
        time_scale: Some(2.0),
        ..exponential.clone()
    };
    vec![
        ("full-jitter", with_jitter(Jitter::Full)),
        ("equal-jitter", with_jitter(Jitter::Equal)),
        ("windows", RetryPolicy { windows, ..Default::default() }),
        ("ignore", RetryPolicy { retry_after: RetryAfter::Ignore.into(), ..schedule.clone() }),
        ("every-option", every_option),
        ("schedule", schedule),
        ("exponential", exponential),
        // The default first delay is 5 s, so only Retry-After keeps this one pending.
        ("default", RetryPolicy::default()),
    ]
}

fn list_signings() -> Vec<v1::Signing> {
    let custom = v1::CustomScheme {
        signature_header: "x-custom-signature".into(),
        signature_format: "v1={hex}".into(),
        signed_content: "{timestamp}.{body}".into(),
        timestamp_header: "x-custom-timestamp".into(),
        id_header: "x-custom-id".into(),
        ..Default::default()
    };
    let ed25519_key = format!("whsk_{}A=", "B".repeat(42));
    vec![
        v1::Signing { secrets: vec![SECRET.into(), SECOND_SECRET.into()], ..Default::default() },
        v1::Signing { tolerance: from_millis(600_000), ..build_signing("stripe", SECRET) },
        v1::Signing { custom: Some(custom), ..build_signing("custom", SECRET) },
        build_signing("standard-webhooks", &ed25519_key),
        build_signing("github", SECRET),
        build_signing("svix", SECRET),
        build_signing("slack", SECRET),
        build_signing("timestamped-hmac", SECRET),
    ]
}

/// Makes calls, and records the requests that the upgrade tests repeat, with their responses.
pub struct Workload<'a> {
    sender: &'a SenderFixture,
    recording: Recording,
}

impl<'a> Workload<'a> {
    pub async fn populate_store(sender: &'a SenderFixture) -> Recording {
        let mut workload = Self { sender, recording: Recording::default() };
        workload.add_ended_deliveries().await;
        workload.add_endpoints_and_publish().await;
        workload.add_deferred_deliveries().await;
        workload.add_scheduled_retries().await;
        workload.add_replayed_deliveries().await;
        workload.add_purged_delivery().await;
        workload.recording
    }

    async fn enqueue(&mut self, request: v1::EnqueueRequest) -> String {
        self.recording.add_message("enqueue_request", &request);
        let request = v1::EnqueueRequest { payload: expand_payload(&request.payload), ..request };
        let response = self.sender.client.clone().enqueue(request).await;
        let response = response.expect("Enqueue succeeds").into_inner();
        self.recording.add_message("enqueue_response", &response);
        response.delivery_id
    }

    async fn enqueue_and_wait(&mut self, request: v1::EnqueueRequest) -> String {
        let delivery_id = self.enqueue(request).await;
        self.sender.wait_for_outcome(&delivery_id).await.id
    }

    async fn add_ended_deliveries(&mut self) {
        let expiring = RetryPolicy { max_age: from_millis(1000), ..build_policy(HOUR_MS, 5) };
        for request in [
            v1::EnqueueRequest {
                policy: None,
                ..build_event("no-policy", "200", build_policy(1, 1))
            },
            v1::EnqueueRequest {
                payload: Default::default(),
                labels: [("team".into(), "payments".into())].into(),
                ..build_event("empty-payload", "500,503,201", build_policy(1, 3))
            },
            build_event("exhausted", "500", build_policy(1, 2)),
            build_event("not-retryable", "400", build_policy(1, 2)),
            build_event("expired", "500", expiring),
            v1::EnqueueRequest {
                url: "http://127.0.0.2:0/200".into(),
                ..build_event("blocked", "200", build_policy(1, 1))
            },
        ] {
            self.enqueue_and_wait(request).await;
        }
        let hastened =
            self.enqueue(build_event("hastened", "500,200", build_policy(HOUR_MS, 2))).await;
        self.sender.retry_now(&hastened, 1).await.expect("RetryNow succeeds");
        self.sender.wait_for_outcome(&hastened).await;

        let cancelled =
            self.enqueue(build_event("cancelled", "500", build_policy(HOUR_MS, 2))).await;
        self.sender.wait_for_attempt(&cancelled, 1).await;
        self.sender.cancel_deliveries(filter_by_id(&cancelled)).await;
    }

    async fn add_deferred_deliveries(&mut self) {
        let not_before = Some((SystemTime::now() + Duration::from_hours(24)).into());
        let build_deferred = |event_id| v1::EnqueueRequest {
            not_before,
            signing: Some(build_signing("", SECRET)),
            ..build_event(event_id, "200", build_policy(HOUR_MS, 3))
        };
        let binary = v1::EnqueueRequest {
            payload: (0..=255).collect::<Vec<u8>>().into(),
            headers: [("Content-Type".into(), "application/octet-stream".into())].into(),
            url: format!("{ORIGIN}/200?key=value").replace("://", "://user:pass@"),
            ..build_deferred("binary")
        };
        let large = v1::EnqueueRequest {
            payload: LARGE_PAYLOAD_PLACEHOLDER.into(),
            ..build_deferred("large")
        };
        self.enqueue(binary).await;
        self.enqueue(large).await;
    }

    async fn add_scheduled_retries(&mut self) {
        for ((name, policy), signing) in list_policies().into_iter().zip(list_signings()) {
            let request = v1::EnqueueRequest {
                signing: Some(signing),
                headers: [
                    ("X-Api-Key".into(), "credential".into()),
                    ("x-shape".into(), name.into()),
                ]
                .into(),
                labels: [("team".into(), "payments".into()), ("shape".into(), name.into())].into(),
                ..build_event(&format!("policy-{name}"), "429", policy)
            };
            let delivery_id = self.enqueue(request).await;
            self.sender.wait_for_attempt(&delivery_id, 1).await;
        }
        // The first of these waits for a retry, and the others wait for their predecessors.
        for event_id in ["ordered-1", "ordered-2", "ordered-3"] {
            let request = build_event(event_id, "500", build_policy(HOUR_MS, 3));
            let delivery_id = self
                .enqueue(v1::EnqueueRequest { ordering_key: "order-7".into(), ..request })
                .await;
            if event_id == "ordered-1" {
                self.sender.wait_for_attempt(&delivery_id, 1).await;
            }
        }
    }

    async fn add_replayed_deliveries(&mut self) {
        // The second replay fails again, so repeating its request id would visibly replay it twice.
        for (event_id, statuses) in [("replayed", "400,200"), ("replayed-and-failed", "400")] {
            let delivery_id =
                self.enqueue_and_wait(build_event(event_id, statuses, build_policy(1, 1))).await;
            let request = v1::ReplayRequest {
                filter: filter_by_event_id(event_id),
                operator: "on-call".into(),
                reason: "the receiver was fixed".into(),
                request_id: format!("request-{event_id}"),
            };
            self.recording.add_message("replay_request", &request);
            let response = self.sender.client.clone().replay(request).await;
            self.recording
                .add_message("replay_response", response.expect("Replay succeeds").get_ref());
            self.sender.wait_for_outcome(&delivery_id).await;
        }
    }

    /// Purges the delivery with the highest id, which a later version must not assign again.
    async fn add_purged_delivery(&mut self) {
        let request = build_event("purged", "200", build_policy(1, 1));
        let delivery = self.sender.enqueue_and_wait(request).await;
        self.sender.purge_deliveries(filter_by_id(&delivery.id)).await;
        self.recording.add_message("purged", &delivery);
    }

    async fn publish_event(&mut self, request: v1::PublishRequest) -> Vec<String> {
        self.recording.add_message("publish_request", &request);
        let response = self.sender.publish_event(request).await;
        self.recording.add_message("publish_response", &response);
        response.delivery_ids
    }

    async fn add_endpoints_and_publish(&mut self) {
        let build_endpoint = |id: &str, statuses: &str, event_type: &str| v1::Endpoint {
            tenant: "acme".into(),
            id: id.into(),
            url: format!("{ORIGIN}/{id}/{statuses}"),
            event_types: vec![event_type.into()],
            headers: [("x-api-key".into(), format!("credential-{id}"))].into(),
            policy: Some(build_policy(HOUR_MS, 3)),
            signing: Some(build_signing("", SECRET)),
            ..Default::default()
        };
        let mut endpoints = [
            v1::Endpoint {
                max_in_flight: Some(2),
                disable_after: from_millis(48 * HOUR_MS),
                ..build_endpoint("rotated", "500", "invoice.*")
            },
            v1::Endpoint {
                rate_limit: Some(50.0),
                ..build_endpoint("limited", "200", "invoice.paid")
            },
            v1::Endpoint { policy: None, ..build_endpoint("gone", "410", "invoice.paid") },
            v1::Endpoint {
                disabled: true,
                disabled_reason: "maintenance".into(),
                ..build_endpoint("disabled", "200", "invoice.paid")
            },
            v1::Endpoint {
                tenant: "globex".into(),
                event_types: Vec::new(),
                signing: Some(build_signing("stripe", SECOND_SECRET)),
                ..build_endpoint("all-types", "500", "")
            },
        ];
        for endpoint in &endpoints {
            self.sender.put_endpoint(endpoint.clone()).await.expect("PutEndpoint succeeds");
        }
        for (tenant, event_type, event_id) in [
            ("acme", "invoice.paid", "fan-out"),
            ("acme", "invoice.voided", "one-endpoint"),
            ("acme", "user.created", "no-endpoint"),
            ("globex", "user.created", "other-tenant"),
        ] {
            let request = v1::PublishRequest {
                tenant: tenant.into(),
                event_type: event_type.into(),
                event_id: event_id.into(),
                payload: format!(r#"{{"type":"{event_type}"}}"#).into(),
                ordering_key: if tenant == "globex" { "user-1".into() } else { String::new() },
                labels: [("team".into(), "payments".into())].into(),
            };
            for delivery_id in self.publish_event(request).await {
                if self.sender.get_delivery(&delivery_id).await.labels["endpoint"] != "disabled" {
                    self.sender.wait_for_attempt(&delivery_id, 1).await;
                }
            }
        }

        let rotation = v1::RotateSecretRequest {
            tenant: "acme".into(),
            id: "rotated".into(),
            secret: SECOND_SECRET.into(),
            overlap: None,
        };
        self.sender.endpoints.clone().rotate_secret(rotation).await.expect("RotateSecret succeeds");
        // During the overlap, both secrets sign.
        endpoints[0].signing.as_mut().expect("it is set above").secrets.push(SECOND_SECRET.into());
        for endpoint in &endpoints {
            self.recording.add_message("unmasked_endpoint", endpoint);
        }
    }
}
