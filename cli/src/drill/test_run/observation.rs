//! Reads the state of a test run's object, and compares it with expectations.
//!
//! Without a probe, every state is null and every expectation holds. Where a method takes
//! several `expectations`, any one of them must hold, and `problem` describes the failure.

use std::{collections::BTreeSet, fmt::Display, rc::Rc, time::Duration};

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{backoff::Backoff, object::TestRun};
use crate::drill::{
    database::effects::expectations::format_difference,
    error::CheckError,
    file::Expectation,
    request::Request,
    state::{PointerValues, find_changed_pointers, format_truncated},
};

const INITIAL_POLL_DELAY: Duration = Duration::from_millis(10);
/// For `wait_for_change`, which often polls until its timeout.
const INITIAL_CHANGE_POLL_DELAY: Duration = Duration::from_millis(40);
/// Long enough for a timestamp with a resolution of one second to change.
const VOLATILITY_INTERVAL: Duration = Duration::from_millis(1100);

const NOT_APPLIED_ADVICE: &str = "respond with 2xx only after the event is stored or applied. If \
    it is, compare expect with the probe result, or raise probe.timeout";

impl TestRun<'_> {
    /// Reads the current state. A failing probe is retried until the retry timeout.
    pub async fn read_state(&self) -> Result<Value, CheckError> {
        if let Some((database, model)) = self.session.database.zip(self.session.get_effect_model())
        {
            return Ok(database.read_state(model, &self.get_object_ids()).await?);
        }
        let Some(probe) = &self.session.probe else { return Ok(Value::Null) };
        let started_at = Instant::now();
        let mut backoff = Backoff::for_polling(INITIAL_POLL_DELAY);
        loop {
            let permit = self.session.acquire_connection_permit().await;
            let result = probe.read_state(&self.get_ids()).await;
            drop(permit);
            match result {
                Ok(state) => {
                    self.annotate_last_exchange(&state);
                    return Ok(state);
                }
                Err(error)
                    if self.session.has_timed_out(started_at, self.session.get_retry_timeout()) =>
                {
                    return Err(error.into());
                }
                Err(_) => backoff.wait_for_next_poll().await,
            }
        }
    }

    fn annotate_last_exchange(&self, state: &Value) {
        if let Some(index) = self.last_exchange_index.get() {
            let note =
                format!("then the probe showed {}", format_truncated(state, &self.drill.masker));
            self.context.exchange_log.borrow_mut().set_observation(index, note);
        }
    }

    /// Reads the state before the request under test. A command probe is slow, so it is not run
    /// for an object that no hook or request has modified, if the baseline started as null.
    pub async fn read_initial_state(&self) -> Result<Value, CheckError> {
        let prepared_events = &self.drill.events[..self.prepared_event_count.get()];
        let is_modified = prepared_events.iter().any(|event| event.before.is_some())
            || self.drill.hooks.setup.is_some()
            || self.last_exchange_index.get().is_some();
        if !is_modified && self.session.baseline.borrow().is_initial_state_null {
            return Ok(Value::Null);
        }
        self.read_state().await
    }

    /// Reads the state after the first `event_count` events were delivered. It must settle first,
    /// because an event with no `expect` was not waited for and may still be queued.
    pub async fn read_state_after(&self, event_count: usize) -> Result<Value, CheckError> {
        if event_count > 0 {
            self.read_settled_state().await
        } else {
            self.read_initial_state().await
        }
    }

    /// Reads the state after the receiver has had time to finish its pending work.
    pub async fn read_settled_state(&self) -> Result<Value, CheckError> {
        if self.drill.hooks.drain.is_some() {
            self.run_drain_hook().await?;
        } else if self.session.probe.is_some() {
            self.wait_for_backlog().await;
            sleep(self.session.get_settle_delay()).await;
        }
        self.read_state().await
    }

    /// Concurrent checks can queue more work than a worker completes within the settle delay.
    /// This therefore sends a marker, an event for another object, and waits until it is applied.
    /// One marker serves every test run that started to wait before it was sent.
    async fn wait_for_backlog(&self) {
        if self.context.is_exclusive() || !self.session.is_receiver_asynchronous() {
            return;
        }
        let requested_at = Instant::now();
        let mut last_marker_at = self.session.last_marker_at.lock().await;
        if *last_marker_at > requested_at {
            return;
        }
        *last_marker_at = Instant::now();
        // Errors are ignored: a receiver that loses the marker has a bug that a check will report.
        if let Ok(marker) =
            TestRun::create_object(self.context, Rc::default(), ", as a marker").await
        {
            let _ = marker.apply_events(0..self.session.get_primary_event_index() + 1).await;
        }
    }

    /// Waits for the `expect` of the event at `event_index`, after `request` was acknowledged.
    pub async fn wait_until_applied(
        &self,
        event_index: usize,
        request: &Request,
    ) -> Result<Value, CheckError> {
        let problem = format!("{} was acknowledged, but not applied as expected", request.label);
        self.wait_for_state(&[&self.drill.events[event_index].expect], problem)
            .await
            .map_err(|error| error.with_advice(NOT_APPLIED_ADVICE))
    }

    /// Polls until one of `expectations` holds, for at most `probe.timeout`.
    pub async fn wait_for_state(
        &self,
        expectations: &[&Expectation],
        problem: impl Display,
    ) -> Result<Value, CheckError> {
        if self.session.probe.is_none() {
            return Ok(Value::Null);
        }
        let started_at = Instant::now();
        let mut backoff = Backoff::for_polling(INITIAL_POLL_DELAY);
        let mut lag = Duration::ZERO;
        loop {
            // The timeout is tested before the poll, so that a stall of this process is always
            // followed by one more poll and cannot fail the receiver.
            let is_last_poll =
                self.session.has_timed_out(started_at, self.drill.probe_timing.timeout);
            let drain_result = self.run_drain_hook().await;
            let state = self.read_state().await?;
            let Err(failure) = self.expect_state(expectations, &state, &problem) else {
                drain_result?;
                self.session.record_progress();
                self.session.record_lag(lag);
                return Ok(state);
            };
            if is_last_poll {
                // During the baseline, a failing drain hook is more likely broken than blocked by
                // a bug in the receiver.
                if !self.session.has_baseline() {
                    drain_result?;
                }
                return Err(failure);
            }
            lag = started_at.elapsed();
            backoff.wait_for_next_poll().await;
        }
    }

    /// Waits until one of `expectations` holds, and requires that one still does after settling.
    pub async fn wait_for_stable_state(
        &self,
        expectations: &[&Expectation],
        problem: impl Display,
    ) -> Result<(), CheckError> {
        // A synchronous receiver has finished its work by now, so one read is usually enough.
        if !self.session.is_receiver_asynchronous()
            && self.expect_settled_state(expectations, &problem).await.is_ok()
        {
            return Ok(());
        }
        self.wait_for_state(expectations, &problem).await?;
        // With a drain hook, the state that `wait_for_state` read was already settled.
        if self.drill.hooks.drain.is_none() {
            self.expect_settled_state(expectations, problem).await?;
        }
        Ok(())
    }

    /// Reads the settled state once. Use it if `expectations` held before the last request.
    pub async fn expect_settled_state(
        &self,
        expectations: &[&Expectation],
        problem: impl Display,
    ) -> Result<Value, CheckError> {
        let state = self.read_settled_state().await?;
        self.expect_state(expectations, &state, problem)?;
        Ok(state)
    }

    /// Polls until a tracked value differs from `state_before`, or `timeout` elapses. Use it after
    /// a request whose effect is unknown.
    pub async fn wait_for_change(
        &self,
        state_before: &Value,
        timeout: Duration,
    ) -> Result<Value, CheckError> {
        let started_at = Instant::now();
        let mut backoff = Backoff::for_polling(INITIAL_CHANGE_POLL_DELAY);
        loop {
            let state = self.read_state().await?;
            let has_changed = !self.select_tracked_values(state_before).matches_state(&state);
            if has_changed || started_at.elapsed() >= timeout {
                return Ok(state);
            }
            backoff.wait_for_next_poll().await;
        }
    }

    /// Fails if the states differ at a tracked pointer.
    pub fn expect_tracked_values_unchanged(
        &self,
        before: &Value,
        after: &Value,
        problem: impl Display,
    ) -> Result<(), CheckError> {
        let tracked_values = self.select_tracked_values(before);
        if tracked_values.matches_state(after) {
            return Ok(());
        }
        Err(self.build_change_failure(&tracked_values, before, after, problem))
    }

    /// Fails if the states differ at any pointer that is not volatile. In a concurrent check,
    /// other checks may have caused a difference, so it is reported as `Interference`.
    pub async fn expect_all_values_unchanged(
        &self,
        before: &Value,
        after: &Value,
        problem: impl Display,
    ) -> Result<(), CheckError> {
        let changed_pointers = find_changed_pointers(before, after);
        if changed_pointers.is_empty() {
            return Ok(());
        }
        if !self.context.is_exclusive() {
            return Err(CheckError::Interference { pointers: changed_pointers });
        }
        let detect_volatile_pointers = async || -> Result<_, CheckError> {
            sleep(VOLATILITY_INTERVAL).await;
            Ok(find_changed_pointers(after, &self.read_state().await?))
        };
        let volatile_pointers =
            self.session.volatile_pointers.get_or_try_init(detect_volatile_pointers).await?;
        if changed_pointers.is_subset(volatile_pointers) {
            return Ok(());
        }
        let old_values =
            PointerValues::from_state(before, changed_pointers.difference(volatile_pointers));
        Err(self.build_change_failure(&old_values, before, after, problem))
    }

    /// Selects the values of `state` at the tracked pointers: those in any event's `expect` or
    /// `expect_reordered`.
    fn select_tracked_values(&self, state: &Value) -> PointerValues {
        let ids = self.get_ids();
        let mut pointers = BTreeSet::new();
        for event in &self.drill.events {
            for expectation in [&event.expect].into_iter().chain(&event.expect_reordered) {
                if !expectation.is_absence() {
                    pointers.extend(expectation.render(&ids).list_pointers().cloned());
                }
            }
        }
        PointerValues::from_state(state, &pointers)
    }

    pub fn is_satisfied(&self, expectation: &Expectation, state: &Value) -> bool {
        self.session.probe.is_none() || expectation.matches_state(&self.get_ids(), state)
    }

    fn expect_state(
        &self,
        expectations: &[&Expectation],
        state: &Value,
        problem: impl Display,
    ) -> Result<(), CheckError> {
        if expectations.iter().any(|expectation| self.is_satisfied(expectation, state)) {
            return Ok(());
        }
        let ids = self.get_ids();
        let alternatives: Vec<_> =
            expectations.iter().map(|expectation| expectation.render(&ids)).collect();
        if self.session.get_effect_model().is_some() {
            // The last alternative is the weakest, so what it lacks is certainly wrong.
            let [expected, observed] =
                format_difference(&alternatives[alternatives.len() - 1].0, state);
            return Err(CheckError::new_failure(problem, expected, observed));
        }
        let masker = &self.drill.masker;
        let expected: Vec<_> =
            alternatives.iter().map(|values| values.format_values(masker)).collect();
        let pointers: BTreeSet<_> =
            alternatives.iter().flat_map(PointerValues::list_pointers).collect();
        let observed = PointerValues::from_state(state, pointers).format_observed(state, masker);
        Err(CheckError::new_failure(problem, expected.join("; or "), observed))
    }

    /// Returns the failure that the pointers of `old_values` changed between `before` and `after`.
    fn build_change_failure(
        &self,
        old_values: &PointerValues,
        before: &Value,
        after: &Value,
        problem: impl Display,
    ) -> CheckError {
        if self.session.get_effect_model().is_some() {
            let [expected, observed] = format_difference(&old_values.0, after);
            return CheckError::new_failure(problem, expected, observed);
        }
        let masker = &self.drill.masker;
        let expected = format!("no change from {}", old_values.format_observed(before, masker));
        CheckError::new_failure(problem, expected, old_values.format_observed(after, masker))
    }
}
