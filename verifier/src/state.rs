//! The state that all of the daemon's ports share.

use std::sync::Arc;

use hookproof_runtime::stall_intervals::StallIntervals;
use hookproof_runtime::virtual_time::VirtualInstant;
use parking_lot::Mutex;

use crate::{
    evaluator::TimingContext, inbox::InboxRegistry, metrics::Metrics,
    sender_watcher::SenderWatcher, traces::TraceStore,
};

pub struct VerifierState {
    pub inboxes: Arc<InboxRegistry>,
    pub traces: TraceStore,
    /// `None` without `--sender`.
    pub sender_watcher: Option<Arc<SenderWatcher>>,
    pub stalls: Mutex<StallIntervals>,
    pub metrics: Arc<Metrics>,
}

impl VerifierState {
    pub fn capture_timing(&self) -> TimingContext {
        TimingContext {
            now: VirtualInstant::now(),
            stalls: self.stalls.lock().clone(),
            outages: self
                .sender_watcher
                .as_deref()
                .map(SenderWatcher::get_outages)
                .unwrap_or_default(),
        }
    }
}
