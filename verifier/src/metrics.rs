//! The verifier's metrics. The hot path only increments atomics, which exporters read on demand.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use hookproof_proto::v1::SignatureCheck;
use opentelemetry::{KeyValue, metrics::Meter};

use crate::{
    evaluator::VerdictKind, inbox::InboxRegistry, memory::MemoryPool, record::Disposition,
};

#[derive(Default)]
pub struct Metrics {
    scripted_requests: AtomicU64,
    rejected_requests: AtomicU64,
    unmatched_requests: AtomicU64,
    unrouted_requests: AtomicU64,
    missing_signatures: AtomicU64,
    malformed_signatures: AtomicU64,
    mismatched_signatures: AtomicU64,
    out_of_tolerance_signatures: AtomicU64,
    verdicts: [AtomicU64; VerdictKind::ALL.len()],
}

impl Metrics {
    pub fn count_request(&self, disposition: Disposition, signature: SignatureCheck) {
        let requests = match disposition {
            Disposition::Scripted => &self.scripted_requests,
            Disposition::Rejected => &self.rejected_requests,
            Disposition::Unmatched => &self.unmatched_requests,
        };
        requests.fetch_add(1, Relaxed);
        let signature_failures = match signature {
            SignatureCheck::Unspecified | SignatureCheck::Valid => return,
            SignatureCheck::Missing => &self.missing_signatures,
            SignatureCheck::Malformed => &self.malformed_signatures,
            SignatureCheck::Mismatch => &self.mismatched_signatures,
            SignatureCheck::OutsideTolerance => &self.out_of_tolerance_signatures,
        };
        signature_failures.fetch_add(1, Relaxed);
    }

    /// Counts a request whose path belongs to no inbox.
    pub fn count_unrouted_request(&self) {
        self.unrouted_requests.fetch_add(1, Relaxed);
    }

    pub fn count_verdict(&self, kind: VerdictKind) {
        self.verdicts[kind as usize].fetch_add(1, Relaxed);
    }
}

/// An exported counter with one label. `list_series` pairs each label value with its count.
struct LabelledCounter<const N: usize> {
    name: &'static str,
    description: &'static str,
    label: &'static str,
    list_series: fn(&Metrics) -> [(&'static str, &AtomicU64); N],
}

pub fn register_metrics(meter: &Meter, metrics: &Arc<Metrics>, inboxes: &Arc<InboxRegistry>) {
    let requests = LabelledCounter {
        name: "hookproof.verifier.requests",
        description: "Requests to the webhook port",
        label: "result",
        list_series: |metrics| {
            [
                ("scripted", &metrics.scripted_requests),
                ("refused", &metrics.rejected_requests),
                ("unmatched", &metrics.unmatched_requests),
                ("no_inbox", &metrics.unrouted_requests),
            ]
        },
    };
    let signature_failures = LabelledCounter {
        name: "hookproof.verifier.signature.failures",
        description: "Requests with a bad signature",
        label: "reason",
        list_series: |metrics| {
            [
                ("missing", &metrics.missing_signatures),
                ("malformed", &metrics.malformed_signatures),
                ("mismatch", &metrics.mismatched_signatures),
                ("outside_tolerance", &metrics.out_of_tolerance_signatures),
            ]
        },
    };
    let verdicts = LabelledCounter {
        name: "hookproof.verifier.verdicts",
        description: "Verdicts that Verify returned",
        label: "verdict",
        list_series: |metrics| {
            VerdictKind::ALL.map(|kind| (kind.as_str(), &metrics.verdicts[kind as usize]))
        },
    };
    register_counter(meter, metrics.clone(), requests);
    register_counter(meter, metrics.clone(), signature_failures);
    register_counter(meter, metrics.clone(), verdicts);
    register_gauges(meter, inboxes.clone());
}

fn register_counter<const N: usize>(
    meter: &Meter,
    metrics: Arc<Metrics>,
    counter: LabelledCounter<N>,
) {
    meter
        .u64_observable_counter(counter.name)
        .with_description(counter.description)
        .with_callback(move |observer| {
            for (label_value, count) in (counter.list_series)(&metrics) {
                observer.observe(count.load(Relaxed), &[KeyValue::new(counter.label, label_value)]);
            }
        })
        .build();
}

fn register_gauges(meter: &Meter, inboxes: Arc<InboxRegistry>) {
    let memory = inboxes.memory.clone();
    meter
        .u64_observable_gauge("hookproof.verifier.inboxes")
        .with_description("Inboxes")
        .with_callback(move |observer| observer.observe(inboxes.count_inboxes() as u64, &[]))
        .build();
    meter
        .u64_observable_gauge("hookproof.verifier.memory")
        .with_unit("By")
        .with_description("Memory that counts against --max-memory")
        .with_callback(move |observer| {
            for pool in MemoryPool::ALL {
                let label = KeyValue::new("pool", pool.as_str());
                observer.observe(memory.get_pool_usage(pool) as u64, &[label]);
            }
        })
        .build();
}
