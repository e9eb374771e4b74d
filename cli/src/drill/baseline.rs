//! What `accepts-valid` observed when it delivered each event once, in order.

use std::time::Duration;

use super::error::CheckError;

#[derive(Default)]
pub struct Baseline {
    /// One entry for each event that was applied. It is true if the event is observable: its
    /// `expect` did not hold before its delivery.
    pub observable_events: Vec<bool>,
    /// Why the event after those in `observable_events` was not applied.
    pub in_order_failure: Option<CheckError>,
    /// Whether the probe returned null for the object before its first event.
    pub is_initial_state_null: bool,
    /// Whether an `expect` has a number or a list, which may reveal a repeated effect.
    pub has_effect_count: bool,
    pub max_response_time: Duration,
}

impl Baseline {
    pub fn count_observable_events(&self) -> usize {
        self.observable_events.iter().filter(|is_observable| **is_observable).count()
    }

    pub fn has_observable_event(&self) -> bool {
        self.observable_events.contains(&true)
    }
}
