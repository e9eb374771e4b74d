//! Lets concurrent calls share Submit requests.

use std::{
    collections::{HashSet, VecDeque},
    mem,
    sync::{Arc, Once},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hookproof_proto::{
    error::{RESPONSE_FULL_REASON, build_error_status, get_reason},
    limits::{KIB, MIB},
    v1,
};
use hookproof_runtime::Connection;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, oneshot, watch};
use tonic::{Code, Status};

/// With two, this process prepares one request while the sender commits the other.
const MAX_REQUESTS_IN_FLIGHT: usize = 2;
/// A request takes no item that would exceed either limit, except as its first.
const MAX_REQUEST_ITEMS: usize = 256;
const MAX_REQUEST_BYTES: usize = MIB;
/// Fewer calls are not worth two requests.
const MIN_ITEMS_TO_SPLIT: usize = 32;
/// The approximate memory of a queued call in addition to its encoded size.
const CALL_OVERHEAD_BYTES: usize = KIB;
/// A call that fails for one of these reasons is not repeated, so later calls need not wait for it.
const PERMANENT_REASONS: [&str; 3] = ["INVALID_FIELD", "LIMIT_EXCEEDED", "EVENT_CONFLICT"];

type Outcome = Result<v1::SubmitResult, Status>;

#[derive(Clone, Copy)]
pub struct QueueLimits {
    /// Applies to a call's time in the queue, and then to its request.
    pub timeout: Option<Duration>,
    pub max_queued_bytes: usize,
}

struct Call {
    target: v1::SubmitTarget,
    item: v1::SubmitItem,
    /// The encoded size of `target` and `item`.
    byte_count: usize,
    queued_at: Instant,
    responder: oneshot::Sender<Outcome>,
}

#[derive(Default)]
struct QueueState {
    calls: VecDeque<Call>,
    queued_bytes: usize,
    keys_in_flight: HashSet<String>,
    is_closed: bool,
}

/// What the callers share with the task that sends the requests.
struct Dispatcher {
    connection: Connection,
    limits: QueueLimits,
    state: Mutex<QueueState>,
    state_changed: Notify,
    has_stopped: watch::Sender<bool>,
}

/// A task sends the requests, so a caller that is cancelled does not affect the others. When the
/// queue is dropped, that task sends the remaining calls and ends.
pub struct SubmitQueue {
    dispatcher: Arc<Dispatcher>,
    start_task: Once,
}

impl SubmitQueue {
    pub fn new(connection: Connection, limits: QueueLimits) -> Self {
        let dispatcher = Dispatcher {
            connection,
            limits,
            state: Mutex::default(),
            state_changed: Notify::new(),
            has_stopped: watch::Sender::new(false),
        };
        Self { dispatcher: Arc::new(dispatcher), start_task: Once::new() }
    }

    pub fn get_connection(&self) -> &Connection {
        &self.dispatcher.connection
    }

    /// Returns once the item is durable. The first poll fixes its position in the order of calls.
    pub async fn submit_item(&self, target: v1::SubmitTarget, item: v1::SubmitItem) -> Outcome {
        let (responder, response) = oneshot::channel();
        let byte_count = target.encoded_len() + item.encoded_len();
        let call = Call { target, item, byte_count, queued_at: Instant::now(), responder };
        self.dispatcher.state.lock().append_call(call, self.dispatcher.limits.max_queued_bytes)?;
        self.wake_task();
        response.await.unwrap_or_else(|_| Err(Status::unavailable("the tokio runtime has stopped")))
    }

    /// Rejects new calls, and waits for the pending ones.
    pub async fn close(&self) {
        self.dispatcher.state.lock().is_closed = true;
        self.wake_task();
        let _ = self.dispatcher.has_stopped.subscribe().wait_for(|has_stopped| *has_stopped).await;
    }

    fn wake_task(&self) {
        self.start_task.call_once(|| drop(tokio::spawn(self.dispatcher.clone().run_loop())));
        self.dispatcher.state_changed.notify_one();
    }
}

impl Drop for SubmitQueue {
    fn drop(&mut self) {
        self.dispatcher.state.lock().is_closed = true;
        self.dispatcher.state_changed.notify_one();
    }
}

/// Fails the queued calls if the runtime drops the task, so that no caller waits forever.
struct StopGuard<'a>(&'a Dispatcher);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        *self.0.state.lock() = QueueState { is_closed: true, ..QueueState::default() };
        self.0.has_stopped.send_replace(true);
    }
}

impl Dispatcher {
    async fn run_loop(self: Arc<Self>) {
        let _guard = StopGuard(&self);
        let mut requests = FuturesUnordered::new();
        loop {
            // The callers that are already runnable add their calls first.
            tokio::task::yield_now().await;
            {
                let mut state = self.state.lock();
                while requests.len() < MAX_REQUESTS_IN_FLIGHT
                    && let Some(calls) = state.take_next_calls(requests.is_empty())
                {
                    requests.push(self.execute_calls(calls));
                }
                if state.is_closed && requests.is_empty() {
                    return;
                }
            }
            let has_capacity = requests.len() < MAX_REQUESTS_IN_FLIGHT;
            tokio::select! {
                Some(outcomes) = requests.next() => {
                    self.state.lock().settle_calls(outcomes, self.limits.timeout);
                }
                () = self.state_changed.notified(), if has_capacity => {}
            }
        }
    }

    /// Makes as many consecutive requests as the sender's limits require.
    async fn execute_calls(&self, calls: Vec<Call>) -> Vec<(Call, Outcome)> {
        let mut outcomes = Vec::with_capacity(calls.len());
        let mut max_count = calls.len();
        while outcomes.len() < calls.len() {
            let remaining = &calls[outcomes.len()..];
            match self.send_request(&remaining[..max_count.min(remaining.len())]).await {
                Ok(results) => outcomes.extend(results.into_iter().map_while(convert_result)),
                Err(status) if get_reason(&status).as_deref() != Some("LIMIT_EXCEEDED") => {
                    outcomes.resize(calls.len(), Err(status));
                }
                Err(status) if max_count == 1 => outcomes.push(Err(status)),
                Err(_) => max_count = max_count.div_ceil(2),
            }
        }
        calls.into_iter().zip(outcomes).collect()
    }

    async fn send_request(&self, calls: &[Call]) -> Result<Vec<v1::SubmitResult>, Status> {
        let mut request = v1::SubmitRequest::default();
        for Call { target, item, .. } in calls {
            let index = request.targets.iter().rposition(|other| other == target);
            let target_index = index.unwrap_or(request.targets.len()) as u32;
            request.targets.extend(index.is_none().then(|| target.clone()));
            request.items.push(v1::SubmitItem { target_index, ..item.clone() });
        }
        let mut client = self.connection.producer();
        let response = match self.limits.timeout {
            None => client.submit(request).await,
            Some(timeout) => {
                tokio::time::timeout(timeout, client.submit(request)).await.map_err(|_| {
                    Status::deadline_exceeded(format!("no response within {timeout:?}"))
                })?
            }
        };
        let results = response?.into_inner().results;
        if results.len() != calls.len() {
            let (result_count, item_count) = (results.len(), calls.len());
            let message =
                format!("the sender returned {result_count} results for {item_count} items");
            return Err(Status::internal(message));
        }
        Ok(results)
    }
}

/// Returns `None` if the sender did not execute the item.
fn convert_result(mut result: v1::SubmitResult) -> Option<Outcome> {
    match result.error.take() {
        None => Some(Ok(result)),
        Some(error) if error.reason == RESPONSE_FULL_REASON => None,
        Some(error) => Some(Err(error.into())),
    }
}

impl QueueState {
    fn append_call(&mut self, call: Call, max_queued_bytes: usize) -> Result<(), Status> {
        if self.is_closed {
            let message = "not sent: the client is closed";
            return Err(build_error_status(Code::FailedPrecondition, "CLIENT_CLOSED", message));
        }
        if self.queued_bytes >= max_queued_bytes {
            let message = format!(
                "not sent: {} calls are queued, which reaches max_queued_bytes \
                 ({max_queued_bytes}); await earlier calls, or raise that limit",
                self.calls.len()
            );
            return Err(build_error_status(Code::ResourceExhausted, "QUEUE_FULL", message));
        }
        self.queued_bytes += call.byte_count + CALL_OVERHEAD_BYTES;
        self.calls.push_back(call);
        Ok(())
    }

    /// Two requests can be committed in either order, so they never share an ordering key.
    fn take_next_calls(&mut self, is_idle: bool) -> Option<Vec<Call>> {
        let length = self.calls.len();
        let should_split = is_idle && length >= MIN_ITEMS_TO_SPLIT;
        let max_count = if should_split { length.div_ceil(2) } else { length };
        let (mut calls, mut request_bytes) = (Vec::new(), 0);
        while calls.len() < max_count.min(MAX_REQUEST_ITEMS)
            && let Some(call) = self.calls.pop_front_if(|call| {
                (calls.is_empty() || request_bytes + call.byte_count <= MAX_REQUEST_BYTES)
                    && !self.keys_in_flight.contains(&call.item.ordering_key)
            })
        {
            request_bytes += call.byte_count;
            calls.push(call);
        }
        self.queued_bytes -= request_bytes + calls.len() * CALL_OVERHEAD_BYTES;
        let keys = calls.iter().map(|call| &call.item.ordering_key);
        self.keys_in_flight.extend(keys.filter(|key| !key.is_empty()).cloned());
        (!calls.is_empty()).then_some(calls)
    }

    fn settle_calls(&mut self, outcomes: Vec<(Call, Outcome)>, timeout: Option<Duration>) {
        let mut failed_keys = HashSet::new();
        for (Call { item, responder, .. }, outcome) in outcomes {
            self.keys_in_flight.remove(&item.ordering_key);
            if let Err(status) = &outcome
                && !item.ordering_key.is_empty()
                && !PERMANENT_REASONS.contains(&get_reason(status).unwrap_or_default().as_str())
            {
                failed_keys.insert(item.ordering_key);
            }
            let _ = responder.send(outcome);
        }
        self.reject_stale_calls(failed_keys, timeout.unwrap_or(Duration::MAX));
    }

    /// Rejects the calls that have timed out, and those that would overtake a failed call.
    fn reject_stale_calls(&mut self, mut failed_keys: HashSet<String>, timeout: Duration) {
        let has_timed_out = |call: &Call| call.queued_at.elapsed() > timeout;
        if failed_keys.is_empty() && !self.calls.front().is_some_and(has_timed_out) {
            return;
        }
        for call in mem::take(&mut self.calls) {
            let key = &call.item.ordering_key;
            let status = if has_timed_out(&call) {
                failed_keys.insert(key.clone());
                Status::deadline_exceeded(format!(
                    "not sent: the call was queued for its whole timeout of {timeout:?}"
                ))
            } else if !key.is_empty() && failed_keys.contains(key) {
                let message =
                    "not sent: an earlier call with this ordering_key failed; repeat both in order";
                build_error_status(Code::Aborted, "EARLIER_CALL_FAILED", message)
            } else {
                self.calls.push_back(call);
                continue;
            };
            self.queued_bytes -= call.byte_count + CALL_OVERHEAD_BYTES;
            let _ = call.responder.send(Err(status));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn append_call(state: &mut QueueState, key: &str, size: usize) -> oneshot::Receiver<Outcome> {
        let (responder, response) = oneshot::channel();
        let item = v1::SubmitItem { ordering_key: key.into(), ..Default::default() };
        let (target, queued_at) = (Default::default(), Instant::now());
        let call = Call { target, item, byte_count: size, queued_at, responder };
        state.append_call(call, usize::MAX).unwrap();
        response
    }

    fn settle_request(state: &mut QueueState, calls: Vec<Call>, outcome: &Outcome) {
        state.settle_calls(calls.into_iter().map(|call| (call, outcome.clone())).collect(), None);
    }

    #[test]
    fn only_a_failure_that_can_be_repeated_fails_the_queued_calls_with_its_key() {
        let invalid = build_error_status(Code::InvalidArgument, "INVALID_FIELD", "");
        for (status, expected_code) in
            [(Status::unavailable(""), Some(Code::Aborted)), (invalid, None)]
        {
            let mut state = QueueState::default();
            let _responses = ["a", ""].map(|key| append_call(&mut state, key, 1));
            let request = state.take_next_calls(true).unwrap();
            let responses = ["a", "b", ""].map(|key| append_call(&mut state, key, 1));
            settle_request(&mut state, request, &Err(status));
            let codes = responses.map(|mut response| Some(response.try_recv().ok()?.err()?.code()));
            assert_eq!(codes, [expected_code, None, None]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn requests_are_bounded_share_no_key_and_leave_no_state(
            calls in vec(
                (prop_oneof![20 => Just(""), 1 => Just("a"), 1 => Just("b")], prop_oneof![200 => 0..KIB, 1 => 0..2 * MIB]),
                1..1000,
            ),
        ) {
            let mut state = QueueState::default();
            calls.iter().for_each(|(key, size)| drop(append_call(&mut state, key, *size)));
            let (mut requests, mut sent_sizes) = (VecDeque::<Vec<Call>>::new(), Vec::new());
            while sent_sizes.len() < calls.len() || !requests.is_empty() {
                while requests.len() < 2 && let Some(request) = state.take_next_calls(requests.is_empty()) {
                    let sizes: Vec<_> = request.iter().map(|call| call.byte_count).collect();
                    prop_assert!(sizes.len() <= MAX_REQUEST_ITEMS);
                    prop_assert!(sizes.len() == 1 || sizes.iter().sum::<usize>() <= MAX_REQUEST_BYTES);
                    let keys: HashSet<_> = requests.iter().flatten().map(|call| &call.item.ordering_key).collect();
                    prop_assert!(request.iter().map(|call| &call.item.ordering_key).all(|key| key.is_empty() || !keys.contains(key)));
                    sent_sizes.extend(sizes);
                    requests.push_back(request);
                }
                settle_request(&mut state, requests.pop_front().unwrap(), &Ok(Default::default()));
            }
            prop_assert_eq!(sent_sizes, calls.iter().map(|(_, size)| *size).collect::<Vec<_>>());
            prop_assert_eq!((state.queued_bytes, state.keys_in_flight.len()), (0, 0));
        }
    }
}
