//! Senders on one PostgreSQL schema, whose transactions a test starts and commits one at a time.

use std::time::{Duration, Instant};

use bytes::Bytes;
use hookproof_proto::{time, v1};

use super::{build_config, create_schema, execute_sql};
use crate::{
    domain::{
        ids::{AttemptId, DeduplicationKey, QueueId, Scope},
        scheduler::Scheduler,
        time::WallTime,
    },
    parsed_config::ParsedConfig,
    repository::{
        attempt::{AttemptCompletion, ClaimedAttempt, SendResult},
        backfill::Backfill,
        batch::BatchOperation,
        bulk::{BulkAction, BulkOperation},
        enqueue::{NewDelivery, NewEvent},
        filter::Filter,
        handle::Repository,
        prefetch::Lookup,
        publish::NewPublish,
        published_events::{EventCursor, EventRange},
        transaction::Transaction,
    },
    store::{
        encryption::Cipher,
        format::DeliverySpec,
        postgres::{PostgresConfig, PostgresStore},
    },
};

const ENDPOINT_ID: &str = "endpoint";
const ENDPOINT_URL: &str = "http://receiver.test/";

/// One write of a group. Each tenant has at most one endpoint.
#[derive(Clone)]
pub enum Step {
    Enqueue(NewDelivery),
    Publish(NewPublish),
    PutEndpoint(Box<v1::Endpoint>),
    DeleteEndpoint {
        tenant: String,
    },
    Backfill {
        tenant: String,
    },
    /// Applies the action to the deliveries of `event_id`, or to all if that is empty.
    Bulk {
        action: BulkAction,
        event_id: String,
    },
    /// Polls every queue that is stored or that the transaction has added to.
    Claim,
    /// Completes the attempts that this sender has claimed.
    Complete {
        status: u32,
    },
    Interrupt,
}

fn build_event(scope: Scope, event_id: &str, ordering_key: &str) -> NewEvent {
    let payload = Bytes::from_static(b"{}");
    NewEvent {
        spec: DeliverySpec::new(event_id.into(), WallTime::UNIX_EPOCH, payload.len()),
        payload,
        deduplication_key: DeduplicationKey::new(event_id, scope),
        ordering_key: ordering_key.into(),
    }
}

impl Step {
    pub fn enqueue_event(event_id: &str, ordering_key: &str) -> Self {
        let ParsedConfig { queue, scope, ref canonical_bytes, .. } = *build_config();
        let mut event = build_event(scope, event_id, ordering_key);
        event.spec.config = canonical_bytes.clone();
        Self::Enqueue(NewDelivery { event, queue, scope, not_before: None })
    }

    pub fn publish_event(tenant: &str, event_id: &str, ordering_key: &str) -> Self {
        Self::Publish(NewPublish {
            tenant: tenant.into(),
            event_type: "invoice.paid".into(),
            event: build_event(Scope::from_tenant(tenant), event_id, ordering_key),
            max_deliveries: 10,
        })
    }

    pub fn put_endpoint(tenant: &str, configure: impl FnOnce(&mut v1::Endpoint)) -> Self {
        let mut endpoint = Box::new(v1::Endpoint {
            tenant: tenant.into(),
            id: ENDPOINT_ID.into(),
            url: ENDPOINT_URL.into(),
            disable_after: Some(time::to_proto(Duration::from_hours(1))),
            ..Default::default()
        });
        configure(&mut endpoint);
        Self::PutEndpoint(endpoint)
    }

    fn build_lookup(&self) -> Option<Lookup> {
        match self {
            Self::Enqueue(request) => Some(Lookup::from_delivery(request)),
            Self::Publish(request) => Some(Lookup::from_publish(request)),
            Self::PutEndpoint(endpoint) => {
                Some(Lookup::Endpoint(QueueId::from_endpoint(&endpoint.tenant, &endpoint.id)))
            }
            _ => None,
        }
    }
}

pub struct TestSender {
    pub repository: Repository,
    config: PostgresConfig,
    scheduler: Scheduler,
    attempts: Vec<ClaimedAttempt>,
}

/// Returns `None` unless `TEST_DATABASE_URL` is set.
pub fn open_senders<const N: usize>() -> Option<[TestSender; N]> {
    let config = create_schema(&std::env::var("TEST_DATABASE_URL").ok()?);
    Some([(); N].map(|()| {
        let store = Box::new(PostgresStore::open(config.clone()).unwrap());
        let repository = Repository::open(store, Cipher::default()).unwrap();
        TestSender {
            repository,
            config: config.clone(),
            scheduler: Scheduler::new(1 << 20, 1 << 10),
            attempts: Vec::new(),
        }
    }))
}

fn build_completion(attempt: &ClaimedAttempt, status: u32) -> AttemptCompletion {
    let (now, reply) = (Instant::now(), v1::Reply { status, ..Default::default() });
    AttemptCompletion {
        id: attempt.id,
        number: attempt.number,
        slot: attempt.slot,
        spec: attempt.spec.clone(),
        policy: build_config().policy.clone(),
        url_scope: Some(Scope::from_url(ENDPOINT_URL)),
        result: SendResult { started: now, ended: now, reply, retry_after: None },
    }
}

impl TestSender {
    pub fn execute_sql(&self, sql: &str) {
        execute_sql(&self.config, sql);
    }

    pub fn count_attempts(&self) -> usize {
        self.attempts.len()
    }

    /// Makes the next `Step::Claim` poll the stored queues.
    pub fn scan_queues(&mut self) {
        for (queue, due_at) in self.repository.store.run_recovery_scan().unwrap().queues {
            self.scheduler.schedule_wakeup(queue, due_at);
        }
    }

    pub fn commit_steps(&mut self, steps: &[Step]) {
        self.run_steps(steps).commit().unwrap();
    }

    /// Runs `steps` as the engine would, and returns the transaction before its commit.
    pub fn run_steps(&mut self, steps: &[Step]) -> Transaction<'_> {
        let Self { repository, scheduler, attempts, .. } = self;
        let completions =
            Vec::from_iter(attempts.iter().map(|attempt| build_completion(attempt, 0)));
        let is_completing = matches!(steps.first(), Some(Step::Complete { .. }));
        let completions = if is_completing { &completions[..] } else { &[] };
        let lookups = Vec::from_iter(steps.iter().filter_map(Step::build_lookup));
        let writes = Vec::from_iter(lookups.chunks(1));
        let mut transaction = repository.begin_group(completions, &writes).unwrap();
        for step in steps.iter().cloned() {
            let result = match step {
                Step::Enqueue(request) => transaction.enqueue_deliveries(vec![request]).map(drop),
                Step::Publish(request) => transaction.publish_event(request).map(drop),
                Step::PutEndpoint(endpoint) => transaction.put_endpoint(*endpoint).map(drop),
                Step::DeleteEndpoint { tenant } => {
                    transaction.delete_endpoint(&tenant, ENDPOINT_ID).map(drop)
                }
                Step::Backfill { tenant } => {
                    let after = EventCursor::from_time(WallTime::MIN);
                    let range = EventRange { tenant, after, before: WallTime::MAX };
                    Backfill::new(ENDPOINT_ID.into(), range).run_batch(&mut transaction).map(drop)
                }
                Step::Bulk { action, event_id } => {
                    let filter = Filter { event_id, ..Filter::default() };
                    transaction.run_bulk_batch(BulkOperation::new(action, filter)).map(drop)
                }
                Step::Claim => {
                    let mut claimed = Vec::new();
                    let result = transaction.claim_attempts(scheduler, &mut claimed);
                    attempts.extend(claimed);
                    result.map(drop).map_err(Into::into)
                }
                Step::Complete { status } => {
                    let completions = Vec::from_iter(attempts.drain(..).map(|attempt| {
                        scheduler.release_slot(attempt.slot, None);
                        build_completion(&attempt, status)
                    }));
                    transaction.complete_attempts(&completions).map_err(Into::into)
                }
                Step::Interrupt => {
                    let abandoned = Vec::from_iter(attempts.drain(..).map(|attempt| {
                        scheduler.release_slot(attempt.slot, None);
                        AttemptId { delivery: attempt.id, number: attempt.number }
                    }));
                    transaction.interrupt_attempts(&abandoned).map_err(Into::into)
                }
            };
            result.unwrap();
        }
        transaction
    }
}
