//! Reads deliveries for clients.

use foldhash::HashMap;
use hookproof_proto::{limits::MAX_RESPONSE_BYTES, v1};
use prost::Message;

use super::{
    error::{RequestError, Result},
    handle::Repository,
};
use crate::{
    domain::{
        delivery_state::{Delivery, DeliveryState},
        event_log::{LogEvent, LogEventKind},
        ids::{DeliveryId, LogPosition},
        metadata::StoreMetadata,
    },
    store::{
        self,
        format::{DeliverySpec, decode_config},
    },
};

/// GetDelivery returns only this many of a delivery's most recent attempts.
const MAX_LISTED_ATTEMPTS: usize = 100;
const LIST_BATCH_SIZE: usize = 128;

impl Repository {
    pub fn get_delivery(&mut self, name: &str, include_payload: bool) -> Result<v1::Delivery> {
        let to_not_found = || RequestError::DeliveryNotFound { name: name.into() };
        let metadata = self.store.get_metadata()?;
        let id = metadata.parse_delivery_name(name).ok_or_else(to_not_found)?;
        let (_, delivery) = self.store.get_deliveries(&[id])?.pop().ok_or_else(to_not_found)?;
        let (_, spec) = self.get_specs(&[id])?.pop().ok_or_else(to_not_found)?;
        let history = &delivery.history;
        // Each replay adds an outcome event and a replay event between two attempts.
        let limit = MAX_LISTED_ATTEMPTS + 2 * history.replays.len() + 1;
        let recent =
            self.store.list_event_chains(&[history.last_event], LogPosition::START, limit)?;
        let events = self.store.get_events(&[&recent[..], &history.replays].concat())?;
        let mut message = build_delivery_message(&metadata, id, &delivery, &spec, &events, &recent);
        if include_payload {
            if spec.is_damaged {
                return Err(RequestError::PayloadLost { name: name.into() }.into());
            }
            message.payload = self.get_payload(&spec)?.ok_or_else(to_not_found)?;
        }
        Ok(message)
    }

    /// Returns as many of the deliveries as fit in `remaining_bytes`, which it decreases, and the
    /// id of the first that did not fit. The first delivery of a response always fits.
    pub fn list_deliveries(
        &mut self,
        ids: &[DeliveryId],
        remaining_bytes: &mut usize,
    ) -> Result<(Vec<v1::Delivery>, Option<DeliveryId>)> {
        let metadata = self.store.get_metadata()?;
        let mut messages = Vec::with_capacity(ids.len());
        for ids in ids.chunks(LIST_BATCH_SIZE) {
            let deliveries = self.store.get_deliveries(ids)?;
            let specs: HashMap<_, _> = self.get_specs(ids)?.into_iter().collect();
            let mut positions = Vec::new();
            for (_, Delivery { history, .. }) in &deliveries {
                positions.extend([history.last_event, history.last_attempt]);
                positions.extend(&history.replays);
            }
            let events = self.store.get_events(&positions)?;
            for (id, delivery) in deliveries {
                let Some(spec) = specs.get(&id) else { continue };
                let recent = [delivery.history.last_attempt];
                let message =
                    build_delivery_message(&metadata, id, &delivery, spec, &events, &recent);
                let size = message.encoded_len();
                if size > *remaining_bytes && *remaining_bytes < MAX_RESPONSE_BYTES {
                    return Ok((messages, Some(id)));
                }
                *remaining_bytes = remaining_bytes.saturating_sub(size);
                messages.push(message);
            }
        }
        Ok((messages, None))
    }

    /// Returns the position of every stored event in the chains that end at `last_events`.
    pub(super) fn list_all_events(
        &mut self,
        last_events: &[LogPosition],
    ) -> store::Result<Vec<LogPosition>> {
        self.store.list_event_chains(last_events, LogPosition::START, usize::MAX)
    }
}

/// Updates the message of a pending delivery with its next event. The run's outcome is final, so
/// later events have no effect.
pub fn apply_event(message: &mut v1::Delivery, kind: LogEventKind) {
    if message.outcome.is_some() {
        return;
    }
    match kind {
        // On PostgreSQL, `message` can have been read after another sender committed the event.
        LogEventKind::Attempt { attempt, .. }
            if message.attempts.last().is_none_or(|last| last.number < attempt.number) =>
        {
            message.attempts.push(attempt);
            message.attempts.drain(..message.attempts.len().saturating_sub(MAX_LISTED_ATTEMPTS));
        }
        LogEventKind::Outcome(outcome) => {
            message.state = outcome.state;
            message.next_attempt_time = None;
            message.outcome = Some(outcome);
        }
        _ => {}
    }
}

/// `events` is sorted by position. The message lists the attempts among `recent_positions`.
fn build_delivery_message(
    metadata: &StoreMetadata,
    id: DeliveryId,
    delivery: &Delivery,
    spec: &DeliverySpec,
    events: &[(LogPosition, LogEvent)],
    recent_positions: &[LogPosition],
) -> v1::Delivery {
    let find_event = |position: &LogPosition| {
        let index = events.binary_search_by_key(position, |(position, _)| *position).ok()?;
        Some(&events[index].1.kind)
    };
    let mut message = v1::Delivery {
        id: metadata.format_delivery_name(id),
        event_id: spec.event_id.clone(),
        url: spec.redacted_url.clone(),
        state: delivery.state.to_proto().into(),
        run: delivery.run,
        accept_time: Some(spec.get_accept_time().to_timestamp()),
        policy: decode_config(&spec.config).unwrap_or_default().policy,
        labels: spec.labels.clone(),
        payload_size: spec.get_payload_size() as u64,
        trace_id: spec.trace.as_ref().map(|trace| hex::encode(&trace.trace_id)).unwrap_or_default(),
        ..Default::default()
    };
    if let DeliveryState::Scheduled { schedule, .. } = &delivery.state {
        let due_at = schedule.due_at.to_wall_time(metadata.clock_offset);
        message.next_attempt_time = Some(due_at.to_timestamp());
    }
    if let Some(LogEventKind::Outcome(outcome)) = find_event(&delivery.history.last_event) {
        message.outcome = Some(outcome.clone());
    }
    for kind in recent_positions.iter().filter_map(find_event) {
        if let LogEventKind::Attempt { attempt, .. } = kind {
            message.attempts.push(attempt.clone());
        }
    }
    message.attempts.drain(..message.attempts.len().saturating_sub(MAX_LISTED_ATTEMPTS));
    for kind in delivery.history.replays.iter().filter_map(find_event) {
        if let LogEventKind::Replayed(record) = kind {
            message.replays.push(record.clone());
        }
    }
    message
}
