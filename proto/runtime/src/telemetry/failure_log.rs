//! Logs the start of each period in which one signal cannot be exported.

use std::{
    fmt::Display,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use tracing::{
    Dispatch,
    dispatcher::{self, WeakDispatch},
};

#[derive(Default)]
pub(super) struct FailureLog {
    /// It is weak because the subscriber owns the span exporter, which owns this log.
    dispatch: OnceLock<WeakDispatch>,
    is_failing: AtomicBool,
}

impl FailureLog {
    /// Until this is called, nothing is logged. Export threads have no subscriber of their own.
    pub fn set_dispatch(&self, dispatch: &Dispatch) {
        let _ = self.dispatch.set(dispatch.downgrade());
    }

    pub fn record_success(&self) {
        self.is_failing.store(false, Ordering::Relaxed);
    }

    /// Logs only the first failure after a success. `signal` is `spans` or `metrics`.
    pub fn record_failure(&self, signal: &str, cause: &dyn Display) {
        if !self.is_failing.swap(true, Ordering::Relaxed)
            && let Some(dispatch) = self.dispatch.get().and_then(WeakDispatch::upgrade)
        {
            dispatcher::with_default(&dispatch, || {
                tracing::error!(
                    %cause,
                    "cannot export to the collector, so {signal} may be lost; check the \
                     OTEL_EXPORTER_OTLP_* variables"
                );
            });
        }
    }
}
