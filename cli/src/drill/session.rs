//! The state that all checks of one drill share.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use bytes::Bytes;
use hookproof_proto::{signing::RequestChanges, time, v1};
use http::HeaderMap;
use tokio::{
    sync::{Mutex, OnceCell, Semaphore, SemaphorePermit},
    time::Instant,
};

use super::{
    baseline::Baseline,
    breakpoint::ActiveBreakpoint,
    client::ReceiverClient,
    database::{Database, effects::model::EffectModel},
    error::{CheckError, InfrastructureError},
    file::{Drill, Ids},
    probe::Probe,
    request::Request,
};
use crate::process::{
    clock::VirtualClock,
    managed::{ManagedProcess, ProcessError},
};

/// The smallest listen backlog in common use, Python's, holds six connections.
const MAX_CONNECTIONS: u32 = 6;
/// A slow receiver gets up to this many more, while its response time stays near the baseline.
const MAX_EXTRA_CONNECTIONS: usize = 42;
const SLOW_RESPONSE_TIME: Duration = Duration::from_millis(100);
const MAX_CONCURRENT_DRAINS: usize = 4;
const MIN_RETRY_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for a request that is paused at a breakpoint to outlast a restart.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Session<'a> {
    pub drill: &'a Drill,
    pub probe: Option<Probe<'a>>,
    pub active_breakpoint: &'a ActiveBreakpoint,
    pub baseline: RefCell<Baseline>,
    /// When the latest marker event was sent. A marker detects the end of the receiver's queue.
    pub last_marker_at: Mutex<Instant>,
    /// The pointers whose values change without any request, such as clocks. Detected on first use.
    pub volatile_pointers: OnceCell<BTreeSet<String>>,
    /// Whether a second effect would be visible. Determined on first use.
    pub effect_evidence: OnceCell<Result<(), CheckError>>,
    /// How often `hooks.restart` ran with no sign that the receiver stopped.
    pub unobserved_restart_count: Cell<usize>,
    /// Present if the file has a `[receiver]` table.
    pub receiver_process: Option<&'a ManagedProcess>,
    /// Present if `receiver.clock` is `"virtual"`.
    pub clock: Option<&'a VirtualClock>,
    /// Present if the file has a `[database]` table.
    pub database: Option<&'a Database>,
    extra_connection_count: Cell<usize>,
    client: ReceiverClient,
    connection_permits: Semaphore,
    /// Separate from `connection_permits`, because a drain may wait for a request that needs one.
    drain_permits: Semaphore,
    /// When any test run last got the response or the state that it was waiting for.
    last_progress_at: Cell<Instant>,
    baseline_lag: Cell<Duration>,
    is_receiver_asynchronous: Cell<bool>,
}

impl<'a> Session<'a> {
    pub async fn new(
        drill: &'a Drill,
        active_breakpoint: &'a ActiveBreakpoint,
        receiver_process: Option<&'a ManagedProcess>,
        clock: Option<&'a VirtualClock>,
        database: Option<&'a Database>,
    ) -> anyhow::Result<Self> {
        let client = ReceiverClient::new(drill).await?;
        let probe = match &drill.probe {
            Some(source) => Some(Probe::new(source, drill.ca_file.as_deref())?),
            None => None,
        };
        Ok(Self {
            drill,
            probe,
            active_breakpoint,
            baseline: RefCell::default(),
            last_marker_at: Mutex::new(Instant::now()),
            volatile_pointers: OnceCell::new(),
            effect_evidence: OnceCell::new(),
            unobserved_restart_count: Cell::new(0),
            receiver_process,
            clock,
            database,
            extra_connection_count: Cell::new(0),
            client,
            connection_permits: Semaphore::new(MAX_CONNECTIONS as usize),
            drain_permits: Semaphore::new(MAX_CONCURRENT_DRAINS),
            last_progress_at: Cell::new(Instant::now()),
            baseline_lag: Cell::default(),
            is_receiver_asynchronous: Cell::new(drill.hooks.drain.is_some()),
        })
    }

    /// Sends `shots` simultaneously, and returns each result with its encoded request, in the same
    /// order. Several shots with no `start_delay` take `MAX_CONNECTIONS` permits, so that little
    /// disturbs their race.
    pub async fn send_shots(
        &self,
        ids: &Ids,
        secrets: &[String],
        shots: Vec<v1::Shot>,
        query: Option<&str>,
    ) -> Result<Vec<(v1::fire_response::Result, Bytes)>, InfrastructureError> {
        let is_staggered = shots.iter().any(|shot| shot.start_delay.is_some());
        let permit_count = if shots.len() > 1 && !is_staggered {
            MAX_CONNECTIONS
        } else {
            MAX_CONNECTIONS.min(shots.len() as u32)
        };
        let permits = self.connection_permits.acquire_many(permit_count).await;
        let request = self.build_fire_request(ids, secrets, shots, query);
        let (response, encoded_requests) =
            self.client.fire(request).await.map_err(InfrastructureError::InvalidRequest)?;
        if is_staggered && let Ok(permits) = permits {
            self.adjust_connection_limit(&response.results, permits);
        }
        Ok(response.results.into_iter().zip(encoded_requests).collect())
    }

    /// Returns the headers and the changes with which `send_shots` would sign `request`.
    pub fn sign_request(
        &self,
        ids: &Ids,
        request: &Request,
    ) -> Result<(HeaderMap, RequestChanges), InfrastructureError> {
        let shots = vec![request.shot.clone()];
        let request =
            self.build_fire_request(ids, &request.secrets, shots, request.query.as_deref());
        let result = self.client.raw_client.sign_shots(request);
        Ok(result.map_err(InfrastructureError::InvalidRequest)?.remove(0))
    }

    fn build_fire_request(
        &self,
        ids: &Ids,
        secrets: &[String],
        shots: Vec<v1::Shot>,
        query: Option<&str>,
    ) -> v1::FireRequest {
        let timeout = MIN_REQUEST_TIMEOUT.max(self.drill.ack_deadline.unwrap_or_default() * 2);
        let mut url = self.drill.url.render(ids);
        if let Some(query) = query {
            let separator = if url.contains('?') { "&" } else { "?" };
            url.extend([separator, query.trim_start_matches('?')]);
        }
        v1::FireRequest {
            url,
            signing: Some(v1::Signing { secrets: secrets.into(), ..self.drill.signing.clone() }),
            together: shots.len() > 1,
            shots,
            timeout: Some(time::to_proto(timeout.min(time::MAX_DURATION))),
        }
    }

    /// Raises the limit by the number of `permits` if a slow receiver produced `results` without
    /// queueing, and otherwise lowers it. A sweep then takes a few response times, not dozens.
    fn adjust_connection_limit(
        &self,
        results: &[v1::fire_response::Result],
        mut permits: SemaphorePermit<'_>,
    ) {
        let idle_time = self.baseline.borrow().max_response_time;
        let has_queued = results
            .iter()
            .any(|result| time::from_proto_or_zero(result.duration) > idle_time.mul_f64(1.5));
        let extra_count = self.extra_connection_count.get();
        if has_queued {
            let removed_count = permits.num_permits().min(extra_count);
            if let Some(removed_permits) = permits.split(removed_count) {
                removed_permits.forget();
                self.extra_connection_count.set(extra_count - removed_count);
            }
        } else if idle_time >= SLOW_RESPONSE_TIME {
            let added_count = permits.num_permits().min(MAX_EXTRA_CONNECTIONS - extra_count);
            self.connection_permits.add_permits(added_count);
            self.extra_connection_count.set(extra_count + added_count);
        }
    }

    /// Hooks and probes need a permit too, because they usually connect to the receiver.
    pub async fn acquire_connection_permit(&self) -> SemaphorePermit<'_> {
        self.connection_permits.acquire().await.expect("the semaphore is never closed")
    }

    pub async fn acquire_drain_permit(&self) -> SemaphorePermit<'_> {
        self.drain_permits.acquire().await.expect("the semaphore is never closed")
    }

    /// Returns `None` unless the states are inferred from the database.
    pub fn get_effect_model(&self) -> Option<&'a EffectModel> {
        self.database?.model.get()
    }

    pub fn record_progress(&self) {
        self.last_progress_at.set(Instant::now());
    }

    /// Whether `timeout` has elapsed both since `started_at` and since the last progress of any
    /// test run. A backlog that the drill itself has created is thus not reported as a lost event.
    /// Every wait also times out once `receiver.start` has exited.
    pub fn has_timed_out(&self, started_at: Instant, timeout: Duration) -> bool {
        started_at.max(self.last_progress_at.get()).elapsed() >= timeout
            || self.describe_receiver_exit().is_some()
    }

    /// Returns the status and the last output of `receiver.start`, if it has exited by itself.
    pub fn describe_receiver_exit(&self) -> Option<String> {
        match self.receiver_process?.check_alive() {
            Err(ProcessError::Exited { key, status, output }) => {
                Some(format!("{key} exited ({status}){output}"))
            }
            _ => None,
        }
    }

    /// Records the `lag` from an acknowledgement to the last poll that lacked the expected state.
    pub fn record_lag(&self, lag: Duration) {
        if !lag.is_zero() {
            self.is_receiver_asynchronous.set(true);
        }
        if !self.has_baseline() {
            self.baseline_lag.update(|max_lag| max_lag.max(lag));
        }
    }

    /// Returns the maximum lag during the baseline, when the receiver had no other load.
    pub fn get_baseline_lag(&self) -> Duration {
        self.baseline_lag.get()
    }

    /// Whether the file has a drain hook, or any state has appeared after its acknowledgement.
    pub fn is_receiver_asynchronous(&self) -> bool {
        self.is_receiver_asynchronous.get()
    }

    /// Returns how long to wait for effects that may follow an acknowledgement.
    pub fn get_settle_delay(&self) -> Duration {
        self.drill.probe_timing.settle + self.get_baseline_lag()
    }

    /// Returns how long a failing request or probe is retried.
    pub fn get_retry_timeout(&self) -> Duration {
        self.drill.probe_timing.timeout.max(MIN_RETRY_TIMEOUT)
    }

    pub fn has_baseline(&self) -> bool {
        self.count_applied_events() > 0
    }

    /// Returns how many events, from the first, were applied in the baseline.
    pub fn count_applied_events(&self) -> usize {
        self.baseline.borrow().observable_events.len()
    }

    /// Returns the index of the first observable event, or 0 if there is none. Checks that need
    /// only one event use this primary event.
    pub fn get_primary_event_index(&self) -> usize {
        let baseline = self.baseline.borrow();
        baseline.observable_events.iter().position(|is_observable| *is_observable).unwrap_or(0)
    }
}
