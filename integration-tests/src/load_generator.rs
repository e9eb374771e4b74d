//! Generates load for crash tests, and checks afterwards that no acknowledged delivery was lost.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use hookproof_proto::v1::{self, Failure, State, watch_deliveries_response::Event};
use hookproof_runtime::dial::SenderClient;
use tokio::{sync::watch, task::JoinSet};

use crate::{
    receiver::{Receiver, build_response},
    sender::{SenderFixture, build_policy, build_request, filter_by_state},
    timing::with_timeout,
};

const PAYLOAD_SIZES: [usize; 8] = [0, 1, 100, 1000, 1000, 1000, 4096, 20_000];

/// Generates incompressible bytes that depend only on `seed_text` and `size`.
pub fn generate_payload(seed_text: &str, size: usize) -> Bytes {
    let seed =
        seed_text.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
    let mut payload = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut payload);
    payload.into()
}

/// Reads a count from the environment `variable`, with which a soak run overrides `default`.
pub fn read_env_count(variable: &str, default: usize) -> usize {
    match std::env::var(variable) {
        Ok(text) => text.parse().unwrap_or_else(|_| panic!("{variable}={text} is not a count")),
        Err(_) => default,
    }
}

/// The fields that a generated event id encodes, as `batch_number/batch_length/index/payload_size`.
struct EventIdFields {
    batch_number: usize,
    batch_length: usize,
    index: usize,
    payload_size: usize,
}

fn parse_event_id(event_id: &str) -> EventIdFields {
    let numbers: Vec<usize> = event_id.split('/').filter_map(|part| part.parse().ok()).collect();
    let [batch_number, batch_length, index, payload_size] = numbers[..] else {
        panic!("the load generator did not create the event id {event_id:?}")
    };
    EventIdFields { batch_number, batch_length, index, payload_size }
}

/// What the log records about the attempts of one event.
#[derive(Default)]
struct AttemptHistory {
    attempt_count: u32,
    last_status: u32,
    interrupted_count: usize,
}

/// Sends batches and records which were acknowledged. Its receiver fails the first attempt of
/// every third event.
pub struct LoadGenerator {
    receiver: Receiver,
    /// Maps each acknowledged event id to its delivery id.
    acknowledged: watch::Sender<HashMap<String, String>>,
    next_batch_number: AtomicUsize,
    /// The events that subscribers received, across all crashes.
    streamed_events: Mutex<Vec<v1::WatchDeliveriesResponse>>,
}

impl LoadGenerator {
    pub fn new() -> Arc<Self> {
        let receiver = Receiver::new(|request| async move {
            let index = parse_event_id(request.get_event_id()).index;
            let should_fail = request.get_attempt_number() == 1 && index % 3 == 1;
            build_response(if should_fail { 503 } else { 200 })
        });
        Arc::new(Self {
            receiver,
            acknowledged: watch::Sender::default(),
            next_batch_number: AtomicUsize::new(1),
            streamed_events: Mutex::default(),
        })
    }

    /// Sends one delivery for each of `payload_sizes`. Returns whether the batch was acknowledged.
    pub async fn send_batch(&self, client: &mut SenderClient, payload_sizes: &[usize]) -> bool {
        let batch_number = self.next_batch_number.fetch_add(1, Ordering::Relaxed);
        let build_delivery = |(index, size): (usize, &usize)| {
            let event_id = format!("{batch_number}/{}/{index}/{size}", payload_sizes.len());
            v1::EnqueueRequest {
                payload: generate_payload(&event_id, *size),
                event_id,
                ..build_request(&self.receiver.url, build_policy(5, 1000))
            }
        };
        let deliveries = payload_sizes.iter().enumerate().map(build_delivery).collect();
        let Ok(response) = client.enqueue_batch(v1::EnqueueBatchRequest { deliveries }).await
        else {
            return false;
        };
        self.acknowledged.send_modify(|acknowledged| {
            for delivery in response.into_inner().deliveries {
                acknowledged.insert(delivery.event_id, delivery.delivery_id);
            }
        });
        true
    }

    /// Sends up to `batch_count` random batches, and stops at the first that fails.
    pub async fn send_random_batches(
        self: Arc<Self>,
        mut client: SenderClient,
        seed: u64,
        batch_count: usize,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..batch_count {
            let payload_sizes: Vec<_> = (0..random.usize(1..8))
                .map(|_| PAYLOAD_SIZES[random.usize(..PAYLOAD_SIZES.len())])
                .collect();
            if !self.send_batch(&mut client, &payload_sizes).await {
                return;
            }
        }
    }

    /// Starts a subscriber and eight producers, and returns once a random number of further
    /// deliveries has been acknowledged. The returned tasks end when the sender exits.
    pub async fn start_load(
        self: &Arc<Self>,
        client: &SenderClient,
        random: &mut fastrand::Rng,
    ) -> JoinSet<()> {
        let target_count = self.count_acknowledged() + random.usize(1..300);
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().record_events(client.clone()));
        for _ in 0..8 {
            tasks.spawn(self.clone().send_random_batches(client.clone(), random.u64(..), 300));
        }
        self.wait_for_acknowledged(target_count).await;
        tasks
    }

    /// Records the log from the cursor where the previous call stopped, until the stream fails.
    pub async fn record_events(self: Arc<Self>, mut client: SenderClient) {
        let last_cursor = self.lock_streamed_events().last().map(|event| event.cursor.clone());
        let request = v1::WatchDeliveriesRequest {
            after_cursor: last_cursor.unwrap_or_default(),
            ..Default::default()
        };
        let mut stream = match client.watch_deliveries(request).await {
            Ok(response) => response.into_inner(),
            Err(status) => {
                assert_ne!(status.code(), tonic::Code::OutOfRange, "streamed events were lost");
                return;
            }
        };
        while let Ok(Some(event)) = stream.message().await {
            let is_checkpoint = event.delivery_id.is_empty();
            if !is_checkpoint {
                self.lock_streamed_events().push(event);
            }
        }
    }

    fn lock_streamed_events(&self) -> std::sync::MutexGuard<'_, Vec<v1::WatchDeliveriesResponse>> {
        self.streamed_events.lock().expect("the mutex is not poisoned")
    }

    pub fn count_acknowledged(&self) -> usize {
        self.acknowledged.borrow().len()
    }

    pub async fn wait_for_acknowledged(&self, count: usize) {
        let mut acknowledged = self.acknowledged.subscribe();
        let reached = acknowledged.wait_for(|acknowledged| acknowledged.len() >= count);
        let description = format!("{count} acknowledgements");
        with_timeout(&description, reached).await.expect("the channel is open");
    }

    /// Waits for every delivery to end, then checks the store, the log and the receiver against
    /// each other. Returns the number of deliveries.
    pub async fn assert_nothing_lost(&self, sender: &SenderFixture) -> usize {
        assert!(!sender.process.read_log().contains("damaged"), "a crash was taken for damage");
        let stored = sender.list_deliveries(None).await;
        let log = sender.watch_deliveries(None, "").await.read_until_outcomes(stored.len()).await;
        let delivered = sender.list_deliveries(filter_by_state(State::Delivered)).await;
        assert_eq!(delivered.len(), stored.len(), "some deliveries were not delivered");

        self.assert_store_is_complete(&stored);
        assert!(
            log.starts_with(&self.lock_streamed_events()),
            "the log differs from the events that subscribers received"
        );
        let histories = validate_log(&log);
        self.assert_requests_match_log(&histories);

        let interrupted: usize = histories.values().map(|history| history.interrupted_count).sum();
        println!("{} deliveries, {interrupted} interrupted attempts, none lost", stored.len());
        stored.len()
    }

    fn assert_store_is_complete(&self, stored: &[v1::Delivery]) {
        let delivery_ids: HashMap<_, _> =
            stored.iter().map(|delivery| (&delivery.event_id, &delivery.id)).collect();
        assert_eq!(delivery_ids.len(), stored.len(), "an event was stored twice");
        for (event_id, delivery_id) in self.acknowledged.borrow().iter() {
            let stored_id = delivery_ids.get(event_id);
            assert_eq!(stored_id, Some(&delivery_id), "acknowledged event {event_id} was lost");
        }

        let mut stored_counts: HashMap<_, usize> = HashMap::new();
        for event_id in delivery_ids.keys() {
            let fields = parse_event_id(event_id);
            *stored_counts.entry((fields.batch_number, fields.batch_length)).or_default() += 1;
        }
        for ((batch_number, batch_length), stored_count) in stored_counts {
            assert_eq!(stored_count, batch_length, "batch {batch_number} was stored partially");
        }
    }

    fn assert_requests_match_log(&self, histories: &HashMap<&str, AttemptHistory>) {
        let mut received = HashSet::new();
        for request in self.receiver.list_requests() {
            let event_id = request.get_event_id();
            let attempt_number = request.get_attempt_number();
            let expected_body = generate_payload(event_id, parse_event_id(event_id).payload_size);
            assert!(request.body == expected_body, "the payload of {event_id} changed");
            assert!(
                histories
                    .get(event_id)
                    .is_some_and(|history| attempt_number <= history.attempt_count),
                "attempt {attempt_number} of {event_id} was sent without a durable claim"
            );
            let is_new = received.insert((event_id.to_owned(), attempt_number));
            assert!(is_new, "attempt number {attempt_number} of {event_id} was reused");
        }
        for (event_id, history) in histories {
            assert!(
                received.contains(&(event_id.to_string(), history.attempt_count)),
                "the successful attempt of {event_id} never reached the receiver"
            );
        }
    }
}

/// Asserts that each event has one acceptance, consecutive attempts that stop at the first 200,
/// and then one outcome. Returns the history of each event id.
fn validate_log(log: &[v1::WatchDeliveriesResponse]) -> HashMap<&str, AttemptHistory> {
    let mut histories: HashMap<&str, AttemptHistory> = HashMap::new();
    let mut ended = HashSet::new();
    for entry in log {
        let event_id = entry.event_id.as_str();
        assert!(!ended.contains(event_id), "{event_id} has a log entry after its outcome");
        match (entry.event.as_ref().expect("event is set"), histories.get_mut(event_id)) {
            (Event::Accepted(_), None) => {
                histories.insert(event_id, AttemptHistory::default());
            }
            (Event::Attempt(attempt), Some(history)) => {
                assert_ne!(history.last_status, 200, "{event_id} was sent again after a success");
                let reply = attempt.reply.as_ref().expect("reply is set");
                history.attempt_count += 1;
                history.last_status = reply.status;
                history.interrupted_count += usize::from(reply.failure() == Failure::Interrupted);
                assert_eq!(attempt.number, history.attempt_count, "{event_id} skips an attempt");
            }
            (Event::Outcome(_), Some(AttemptHistory { last_status: 200, .. })) => {
                ended.insert(event_id);
            }
            _ => panic!("the log entry is out of order: {entry:?}"),
        }
    }
    histories
}
