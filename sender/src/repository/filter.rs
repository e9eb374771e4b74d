//! A validated filter over deliveries.

use std::collections::BTreeMap;

use hookproof_proto::{
    ValidationError,
    headers::mask_password,
    v1::{self, State},
};

use crate::{
    domain::{delivery_state::ALL_STATES, ids::QueueId, time::WallTime},
    store::format::DeliverySpec,
};

// The labels that Publish adds to each delivery.
pub const TENANT_LABEL: &str = "tenant";
pub const ENDPOINT_LABEL: &str = "endpoint";
pub const EVENT_TYPE_LABEL: &str = "event_type";

/// An empty field matches every delivery, except that `states` lists each state that matches.
#[derive(Debug, Clone, PartialEq)]
pub struct Filter {
    pub delivery_names: Vec<String>,
    pub event_id: String,
    pub states: Vec<State>,
    pub url_prefix: String,
    pub labels: BTreeMap<String, String>,
    /// Both bounds are exclusive.
    pub accepted_after: WallTime,
    pub accepted_before: WallTime,
    pub queue: Option<QueueId>,
}

impl Default for Filter {
    fn default() -> Self {
        Self::new(v1::DeliveryFilter::default()).expect("an empty filter is valid")
    }
}

fn parse_state(number: i32) -> Result<State, ValidationError> {
    match State::try_from(number) {
        Ok(State::Unspecified) | Err(_) => {
            Err(ValidationError::new("filter.states", format!("{number} is not a state")))
        }
        Ok(state) => Ok(state),
    }
}

impl Filter {
    pub fn new(filter: v1::DeliveryFilter) -> Result<Self, ValidationError> {
        let requested: Vec<_> =
            filter.states.into_iter().map(parse_state).collect::<Result<_, _>>()?;
        let is_requested = |state: &State| requested.is_empty() || requested.contains(state);
        Ok(Self {
            delivery_names: filter.delivery_ids,
            event_id: filter.event_id,
            states: ALL_STATES.into_iter().filter(is_requested).collect(),
            url_prefix: mask_password(&filter.url_prefix),
            labels: filter.labels,
            accepted_after: filter.accepted_after.map_or(WallTime::MIN, WallTime::from_timestamp),
            accepted_before: filter.accepted_before.map_or(WallTime::MAX, WallTime::from_timestamp),
            queue: None,
        })
    }

    /// Whether an index yields its candidates directly, without a scan.
    pub fn is_indexed(&self) -> bool {
        !self.delivery_names.is_empty() || !self.event_id.is_empty()
    }

    /// Whether it has a condition that the search index can evaluate.
    pub fn has_search_conditions(&self) -> bool {
        !self.url_prefix.is_empty()
            || !self.labels.is_empty()
            || self.accepted_after != WallTime::MIN
            || self.accepted_before != WallTime::MAX
    }

    pub fn matches_spec(&self, spec: &DeliverySpec) -> bool {
        (self.event_id.is_empty() || self.event_id == spec.event_id)
            && spec.redacted_url.starts_with(&self.url_prefix)
            && self.labels.iter().all(|(name, value)| spec.labels.get(name) == Some(value))
            && self.accepted_after < spec.get_accept_time()
            && spec.get_accept_time() < self.accepted_before
    }
}
