//! Runs seeded random operations on both daemons, and compares what subscribers receive with a
//! model. Each run ends with a status of its own, which identifies its outcome.

use std::collections::BTreeMap;

use fastrand::Rng;
use futures_util::{StreamExt, stream};
use hookproof_integration_tests::{from_millis, sender::*, with_timeout};
use hookproof_proto::{
    error::get_reason,
    v1::{self, watch_deliveries_response, watch_response},
};
use tonic::Code;

use crate::{cluster::*, fixture::*};

const STEP_COUNT: u32 = 60;
const EVENT_COUNT: usize = 4;
const INBOX_NAMES: [&str; 2] = ["even", "odd"];
const MARKER_PREFIX: &str = "marker-";

#[derive(Clone)]
struct ModelDelivery {
    id: String,
    run: u32,
    attempt_count: u32,
    /// The status that ended the current run, or `None` while it is pending.
    final_status: Option<u32>,
}

/// An inbox with an open Watch of all its events.
struct InboxSubscriber {
    inbox: Inbox,
    stream: EventStream,
    /// The event id and final status of each run that has ended since the last check.
    expected: Vec<(String, u32)>,
    /// Whether a restore has discarded a pending run since the last check.
    expects_gap: bool,
}

struct Simulation {
    rng: Rng,
    cluster: Cluster,
    deliveries: BTreeMap<usize, ModelDelivery>,
    backup: Option<(Storage, BTreeMap<usize, ModelDelivery>)>,
    subscribers: Vec<InboxSubscriber>,
    /// The cursor of a subscriber of the sender, and the final statuses that follow it.
    sender_cursor: String,
    sender_expected: Vec<u32>,
    /// Whether retention, a restore or a restart of the verifier has followed the last check.
    may_have_gap: bool,
    /// By event, whether the verifier may lack some of its records, which permits no verdict.
    may_lack_records: [bool; EVENT_COUNT],
    step: u32,
}

fn format_event_id(event: usize) -> String {
    format!("event-{event}")
}

impl InboxSubscriber {
    async fn create(cluster: &Cluster, name: &str) -> Self {
        let inbox = cluster.recreate_inbox(name, &[200]).await;
        let stream = inbox.watch_events("").await;
        Self { inbox, stream, expected: Vec::new(), expects_gap: false }
    }

    /// Reads up to the outcome of `marker`. Returns the outcomes, and the reasons of the errors.
    async fn read_outcomes(&mut self, marker: &str) -> (Vec<(String, u32)>, Vec<String>) {
        let (mut outcomes, mut reasons) = (Vec::new(), Vec::new());
        loop {
            let mut error = match self.stream.try_read_event().await {
                Ok(message) => {
                    let v1::WatchResponse { event_id, event, .. } = message.unwrap();
                    if let Some(watch_response::Event::Outcome(outcome)) = event {
                        if event_id == marker {
                            return (outcomes, reasons);
                        }
                        outcomes.push((event_id, outcome.last_status));
                    }
                    continue;
                }
                Err(error) => error,
            };
            self.stream = loop {
                assert_eq!(error.code(), Code::OutOfRange, "{error}");
                reasons.push(get_reason(&error).unwrap());
                match self.inbox.try_watch_events("", &parse_resume_cursor(&error)).await {
                    Ok(stream) => break stream,
                    Err(next_error) => error = next_error,
                }
            };
        }
    }
}

impl Simulation {
    async fn start(seed: u64) -> Self {
        let cluster = Cluster::start(&["--max-memory", "2MiB"]).await;
        let mut simulation = Self {
            rng: Rng::with_seed(seed),
            cluster,
            deliveries: BTreeMap::new(),
            backup: None,
            subscribers: Vec::new(),
            sender_cursor: String::new(),
            sender_expected: Vec::new(),
            may_have_gap: false,
            may_lack_records: [false; EVENT_COUNT],
            step: 0,
        };
        simulation.create_inboxes().await;
        simulation.check_sender_subscriber().await;
        simulation
    }

    async fn create_inboxes(&mut self) {
        self.subscribers.clear();
        for name in INBOX_NAMES {
            self.subscribers.push(InboxSubscriber::create(&self.cluster, name).await);
        }
    }

    /// Returns the name of the operation.
    async fn run_random_operation(&mut self) -> String {
        let event = self.rng.usize(..EVENT_COUNT);
        let name = match self.rng.u32(..40) {
            0..18 => self.make_attempt(event).await,
            18..23 => self.purge_delivery(event).await,
            23..26 => {
                self.cluster.disconnect_verifier();
                "disconnect"
            }
            26 => {
                self.cluster.connect_verifier();
                "connect"
            }
            27 => {
                self.cluster.restart_sender(self.cluster.sender.storage.clone(), &[]).await;
                "kill sender"
            }
            28 => {
                self.cluster.restart_verifier().await;
                self.create_inboxes().await;
                // It has no cursor until it connects, so a Purge before that discards an outcome.
                self.may_have_gap = true;
                self.may_lack_records.fill(true);
                "kill verifier"
            }
            29..33 => self.create_or_restore_backup().await,
            33 => {
                self.cluster.expire_deliveries().await;
                self.deliveries.retain(|_, delivery| !matches!(delivery.final_status, Some(..300)));
                self.may_have_gap = true;
                self.may_lack_records.fill(true);
                "retention"
            }
            34 => {
                let name = INBOX_NAMES[event % 2];
                self.subscribers[event % 2] = InboxSubscriber::create(&self.cluster, name).await;
                self.may_lack_records.fill(true);
                "recreate inbox"
            }
            35 => {
                self.cluster.evict_records().await;
                self.may_lack_records.fill(true);
                "evict"
            }
            _ => {
                self.check_subscribers().await;
                "check"
            }
        };
        format!("{name} {event}")
    }

    /// Causes the event's next attempt by Enqueue, Replay or RetryNow, and waits for its result.
    async fn make_attempt(&mut self, event: usize) -> &'static str {
        let event_id = format_event_id(event);
        let sender = &self.cluster.sender;
        let subscriber = &mut self.subscribers[event % 2];
        let is_first_attempt =
            self.deliveries.get(&event).is_none_or(|delivery| delivery.final_status.is_some());
        let status = match self.rng.u32(..3) {
            0 if is_first_attempt => 503,
            1 => 210 + self.step,
            _ => 430 + self.step,
        };
        subscriber.inbox.set_script(&event_id, [build_status_step(status)]).await;
        let name = match self.deliveries.get_mut(&event) {
            None => {
                let id = self.cluster.enqueue_event(&subscriber.inbox, &event_id).await;
                let delivery = ModelDelivery { id, run: 1, attempt_count: 0, final_status: None };
                self.deliveries.insert(event, delivery);
                "enqueue"
            }
            Some(delivery) if is_first_attempt => {
                assert_eq!(sender.replay_deliveries(filter_by_id(&delivery.id), "").await, 1);
                delivery.run += 1;
                "replay"
            }
            Some(delivery) => {
                sender.retry_now(&delivery.id, delivery.attempt_count).await.unwrap();
                "retry"
            }
        };
        let delivery = self.deliveries.get_mut(&event).unwrap();
        delivery.attempt_count += 1;
        delivery.final_status = (status != 503).then_some(status);
        if delivery.final_status.is_some() {
            let outcome = sender.wait_for_outcome(&delivery.id).await.outcome.unwrap();
            assert_eq!((outcome.run, outcome.last_status), (delivery.run, status));
            subscriber.expected.push((event_id, status));
            self.sender_expected.push(status);
        } else {
            sender.wait_for_attempt(&delivery.id, delivery.attempt_count).await;
        }
        name
    }

    async fn purge_delivery(&mut self, event: usize) -> &'static str {
        let filter = filter_by_event_id(&format_event_id(event));
        let has_ended =
            self.deliveries.get(&event).is_some_and(|delivery| delivery.final_status.is_some());
        assert_eq!(self.cluster.sender.purge_deliveries(filter).await, u64::from(has_ended));
        if has_ended {
            self.deliveries.remove(&event);
            // The next delivery's request can arrive before the verifier has read this outcome.
            self.may_lack_records[event] = true;
        }
        "purge"
    }

    async fn create_or_restore_backup(&mut self) -> &'static str {
        let Some((storage, deliveries)) = self.backup.take() else {
            self.backup = Some((self.cluster.copy_store().await, self.deliveries.clone()));
            return "backup";
        };
        self.cluster.restart_sender(storage, &[]).await;
        for (event, delivery) in &self.deliveries {
            let is_lost = delivery.final_status.is_none() && !deliveries.contains_key(event);
            let subscriber = &mut self.subscribers[event % 2];
            subscriber.expects_gap |= is_lost && !self.may_lack_records[*event];
        }
        self.deliveries = deliveries;
        self.may_have_gap = true;
        self.may_lack_records.fill(true);
        "restore"
    }

    async fn check_subscribers(&mut self) {
        self.cluster.wait_until_synchronized().await;
        let marker = format!("{MARKER_PREFIX}{}", self.step);
        for subscriber in &mut self.subscribers {
            self.cluster.enqueue_event(&subscriber.inbox, &marker).await;
            let (outcomes, reasons) = subscriber.read_outcomes(&marker).await;
            let expected = std::mem::take(&mut subscriber.expected);
            let context = format!("received {outcomes:?} and {reasons:?}; expected {expected:?}");
            let mut remaining = expected.iter();
            let is_subsequence =
                outcomes.iter().all(|outcome| remaining.any(|expected| expected == outcome));
            assert!(is_subsequence, "an outcome is repeated or misattributed: {context}");
            let has_gap = std::mem::take(&mut subscriber.expects_gap) || outcomes != expected;
            assert!(!has_gap || !reasons.is_empty(), "a gap has no error: {context}");
            assert!(self.may_have_gap || reasons.is_empty(), "an error has no cause: {context}");
        }
        self.check_sender_subscriber().await;
        self.check_verdicts().await;
        self.may_have_gap = false;
    }

    async fn check_sender_subscriber(&mut self) {
        let expected = std::mem::take(&mut self.sender_expected);
        let mut client = self.cluster.sender.client.clone();
        let after_cursor = self.sender_cursor.clone();
        let request = v1::WatchDeliveriesRequest { report_caught_up: true, ..Default::default() };
        let resume_request = v1::WatchDeliveriesRequest { after_cursor, ..request.clone() };
        let (response, expected) = match client.watch_deliveries(resume_request).await {
            Ok(response) => (response, expected),
            Err(error) => {
                assert!(self.may_have_gap && error.code() == Code::OutOfRange, "{error}");
                let request = v1::WatchDeliveriesRequest { live_only: true, ..request };
                (client.watch_deliveries(request).await.unwrap(), Vec::new())
            }
        };
        let mut stream = response.into_inner();
        let mut statuses = Vec::new();
        self.sender_cursor = loop {
            let message = with_timeout("the next event", stream.message()).await.unwrap().unwrap();
            match message.event.unwrap() {
                watch_deliveries_response::Event::Checkpoint(_) => break message.cursor,
                watch_deliveries_response::Event::Outcome(outcome)
                    if outcome.last_status != 200 =>
                {
                    statuses.push(outcome.last_status);
                }
                _ => {}
            }
        };
        assert_eq!(statuses, expected);
    }

    /// The sender is correct, so no verdict has a finding, and a pass is of the model's run.
    async fn check_verdicts(&self) {
        for (event, delivery) in &self.deliveries {
            let Some(status) = delivery.final_status else { continue };
            let inbox = &self.subscribers[event % 2].inbox;
            let request = inbox.build_verify_request(&format_event_id(*event), None);
            let request =
                v1::VerifyRequest { run: delivery.run, timeout: from_millis(50), ..request };
            let may_lack_records = self.may_lack_records[*event];
            match inbox.try_verify(request).await {
                Ok(verdict) if verdict.passed => {
                    assert_eq!(verdict.outcome.unwrap().last_status, status, "{}", verdict.report);
                }
                Ok(verdict) => {
                    assert!(verdict.inconclusive && may_lack_records, "{}", verdict.report)
                }
                Err(error) => {
                    let names_gap = error.code() == Code::OutOfRange
                        || error.message().contains("before the inbox was created");
                    assert!(names_gap && may_lack_records, "{error}");
                }
            }
        }
    }
}

async fn run_simulation(seed: u64) {
    let mut simulation = Simulation::start(seed).await;
    while simulation.step < STEP_COUNT {
        let operation = simulation.run_random_operation().await;
        println!("seed {seed}, step {}: {operation}", simulation.step);
        simulation.step += 1;
    }
    simulation.check_subscribers().await;
}

#[tokio::test]
async fn subscribers_receive_each_outcome_once_or_an_error_through_random_failures() {
    let read_variable =
        |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first_seed = read_variable("SIMULATION_FIRST_SEED", 0);
    let seeds = first_seed..first_seed + read_variable("SIMULATION_SEEDS", 3);
    stream::iter(seeds).for_each_concurrent(3, run_simulation).await;
}
