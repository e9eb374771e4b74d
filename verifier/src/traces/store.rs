//! The in-memory trace store, which evicts its oldest traces above its share of the budget.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use foldhash::HashMap;
use hookproof_proto::v1;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    ids::{ID_ATTRIBUTES, TraceId},
    waterfall::{build_response, list_missing_names, order_spans},
};
use crate::{
    error::RequestError,
    memory::{MemoryPool, MemoryReservation, MemoryTracker},
};

/// The trace that GetTrace returns, and 100 `other_trace_ids`.
const MAX_TRACES_PER_KEY: usize = 101;
/// Estimated overheads in memory, in addition to the encoded bytes.
const TRACE_BYTES: usize = 256;
const SPAN_BYTES: usize = 96;
const KEY_BYTES: usize = 224;

#[derive(Default)]
struct Trace {
    /// Encoded `v1::Span` messages, which need a third of the memory of decoded ones.
    spans: Vec<Bytes>,
    /// The delivery and event ids under which this trace is indexed.
    keys: Vec<Arc<str>>,
    reserved_bytes: usize,
}

struct TraceIndex {
    traces: HashMap<TraceId, Trace>,
    insertion_order: VecDeque<TraceId>,
    by_key: HashMap<Arc<str>, Vec<TraceId>>,
    reservation: MemoryReservation,
}

impl TraceIndex {
    fn insert_span(&mut self, trace_id: TraceId, span: &v1::Span) {
        let encoded = Bytes::from(span.encode_to_vec());
        let mut added_bytes = SPAN_BYTES + encoded.len();
        let trace = self.traces.entry(trace_id).or_default();
        if trace.spans.is_empty() {
            self.insertion_order.push_back(trace_id);
            added_bytes += TRACE_BYTES;
        }
        trace.spans.push(encoded);
        for key in ID_ATTRIBUTES.iter().filter_map(|name| span.attributes.get(*name)) {
            if self.by_key.get(key.as_str()).is_some_and(|trace_ids| trace_ids.contains(&trace_id))
            {
                continue;
            }
            let key = Arc::<str>::from(key.as_str());
            let trace_ids = self.by_key.entry(key.clone()).or_default();
            if trace_ids.len() == MAX_TRACES_PER_KEY {
                trace_ids.remove(0);
            }
            trace_ids.push(trace_id);
            added_bytes += KEY_BYTES + key.len();
            trace.keys.push(key);
        }
        trace.reserved_bytes += added_bytes;
        self.reservation.add_bytes(added_bytes);
    }

    fn evict_oldest_trace(&mut self) {
        let Some(trace_id) = self.insertion_order.pop_front() else { return };
        let trace = self.traces.remove(&trace_id).unwrap_or_default();
        self.reservation.release_bytes(trace.reserved_bytes);
        for key in trace.keys {
            let Some(trace_ids) = self.by_key.get_mut(&key) else { continue };
            trace_ids.retain(|other| *other != trace_id);
            if trace_ids.is_empty() {
                self.by_key.remove(&key);
            }
        }
    }

    /// Returns the traces of a trace, delivery or event id, oldest first.
    fn list_traces(&self, id: &str) -> Vec<(TraceId, &Trace)> {
        let get_trace = |trace_id: TraceId| Some((trace_id, self.traces.get(&trace_id)?));
        if let Some(trace) = TraceId::from_hex(id).and_then(get_trace) {
            return vec![trace];
        }
        self.by_key.get(id).into_iter().flatten().copied().filter_map(get_trace).collect()
    }
}

pub struct TraceStore {
    index: Mutex<TraceIndex>,
    max_bytes: usize,
    /// Signalled after each export.
    exports: watch::Sender<()>,
    shutdown: CancellationToken,
}

impl TraceStore {
    pub fn new(memory: &Arc<MemoryTracker>, shutdown: CancellationToken) -> Self {
        let index = TraceIndex {
            traces: HashMap::default(),
            insertion_order: VecDeque::new(),
            by_key: HashMap::default(),
            reservation: memory.create_reservation(MemoryPool::Traces),
        };
        Self {
            index: Mutex::new(index),
            max_bytes: memory.get_budget() / 4,
            exports: watch::Sender::new(()),
            shutdown,
        }
    }

    pub(super) fn insert_span(&self, trace_id: TraceId, span: &v1::Span) {
        let mut index = self.index.lock();
        index.insert_span(trace_id, span);
        while index.reservation.get_bytes() > self.max_bytes {
            index.evict_oldest_trace();
        }
    }

    pub(super) fn notify_readers(&self) {
        self.exports.send_replace(());
    }

    /// Returns the newest trace of `id` that has a span for each of `required_names`.
    pub async fn find_trace(
        &self,
        id: &str,
        required_names: &[String],
    ) -> Result<v1::GetTraceResponse, RequestError> {
        let candidates: Vec<_> = {
            let index = self.index.lock();
            let traces = index.list_traces(id).into_iter();
            traces.map(|(trace_id, trace)| (trace_id, trace.spans.clone())).collect()
        };
        let id = id.to_owned();
        let required_names = required_names.to_vec();
        // A trace can contain a whole batch of deliveries, and sorting it would stall the runtime.
        let task =
            tokio::task::spawn_blocking(move || select_trace(id, &candidates, &required_names));
        task.await.unwrap_or(Err(RequestError::ShuttingDown))
    }

    /// Repeats [`Self::find_trace`] whenever `id` gains spans, until it succeeds or `timeout` ends.
    pub async fn wait_for_trace(
        &self,
        id: &str,
        required_names: &[String],
        timeout: Duration,
    ) -> Result<v1::GetTraceResponse, RequestError> {
        let deadline = Instant::now() + timeout;
        let mut exports = self.exports.subscribe();
        loop {
            let span_count = self.count_spans(id);
            let result = self.find_trace(id, required_names).await;
            if result.is_ok() || Instant::now() >= deadline {
                return result;
            }
            let change = exports.wait_for(|()| self.count_spans(id) != span_count);
            if self.shutdown.run_until_cancelled(timeout_at(deadline, change)).await.is_none() {
                return Err(RequestError::ShuttingDown);
            }
        }
    }

    fn count_spans(&self, id: &str) -> usize {
        self.index.lock().list_traces(id).iter().map(|(_, trace)| trace.spans.len()).sum()
    }
}

/// If no candidate has all of `required_names`, the error describes the newest one.
fn select_trace(
    id: String,
    candidates: &[(TraceId, Vec<Bytes>)],
    required_names: &[String],
) -> Result<v1::GetTraceResponse, RequestError> {
    let mut newest_error = None;
    for (trace_id, encoded_spans) in candidates.iter().rev() {
        let spans = encoded_spans.iter().filter_map(|span| v1::Span::decode(span.clone()).ok());
        let spans = order_spans(spans.collect(), &id);
        let missing_names = list_missing_names(&spans, required_names);
        if missing_names.is_empty() {
            let other_ids = candidates.iter().map(|(id, _)| *id).filter(|id| id != trace_id);
            return Ok(build_response(*trace_id, spans, other_ids));
        }
        newest_error.get_or_insert_with(|| RequestError::SpansMissing {
            id: id.clone(),
            missing_names,
            present_names: spans.into_iter().map(|span| span.name).collect(),
        });
    }
    Err(newest_error.unwrap_or(RequestError::TraceNotFound { id }))
}
