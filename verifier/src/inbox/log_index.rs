//! Orders the entries of all events in an inbox, and notifies subscribers of new ones.

use std::collections::VecDeque;

use foldhash::HashMap;
use hookproof_proto::v1::Fault;
use hookproof_runtime::virtual_time::VirtualInstant;
use tokio::sync::watch;

use super::event::{Event, estimate_entry_size};
use crate::{
    memory::MemoryReservation,
    record::{EventId, LogEntry, LogPosition, RecordedResponse},
};

/// The estimated size of a slot in memory, including the queue's spare capacity.
const SLOT_BYTES: usize = 2 * size_of::<LogSlot>();

/// Wakes subscribers. Its value is the `gap_time` of the latest [`LogIndex::report_gap`].
type Channel = watch::Sender<Option<VirtualInstant>>;

/// The event to which a log position belongs. The entry itself is in that event's history.
pub struct LogSlot {
    pub event_id: EventId,
    pub recorded_at: VirtualInstant,
}

pub struct LogIndex {
    evicted_through: LogPosition,
    /// The events that were evicted as a whole, and have not been recorded again since.
    pub(super) evicted_event_count: u64,
    slots: VecDeque<LogSlot>,
    /// The positions of the sender gaps, in ascending order. Each has a slot with no entry.
    gap_positions: Vec<LogPosition>,
    /// One channel for each event with subscribers, so that they wake only for their own event.
    event_channels: HashMap<String, Channel>,
    all_events_channel: Channel,
    /// Covers the slots and every event's `reserved_bytes`.
    pub(super) reservation: MemoryReservation,
}

impl LogIndex {
    pub(super) fn new(reservation: MemoryReservation) -> Self {
        Self {
            evicted_through: LogPosition::START,
            evicted_event_count: 0,
            slots: VecDeque::new(),
            gap_positions: Vec::new(),
            event_channels: HashMap::default(),
            all_events_channel: Channel::default(),
            reservation,
        }
    }

    /// Returns the position of the last evicted slot.
    pub fn get_evicted_through(&self) -> LogPosition {
        self.evicted_through
    }

    pub fn count_evicted_events(&self) -> u64 {
        self.evicted_event_count
    }

    pub fn get_last_position(&self) -> LogPosition {
        self.evicted_through + self.slots.len() as u64
    }

    pub fn get_slot(&self, position: LogPosition) -> Option<&LogSlot> {
        self.slots.get(position.count_since(self.evicted_through + 1)? as usize)
    }

    /// Appends a slot with no entry, which postpones the eviction of `event`.
    pub(super) fn touch_event(&mut self, event: &mut Event, now: VirtualInstant) {
        self.slots.push_back(LogSlot { event_id: event.id.clone(), recorded_at: now });
        self.reservation.add_bytes(SLOT_BYTES);
        event.last_position = self.get_last_position();
    }

    pub(super) fn reserve_bytes(&mut self, event: &mut Event, bytes: usize) {
        event.reserved_bytes += bytes;
        self.reservation.add_bytes(bytes);
    }

    pub(super) fn release_bytes(&mut self, event: &mut Event, bytes: usize) {
        event.reserved_bytes -= bytes;
        self.reservation.release_bytes(bytes);
    }

    pub(super) fn append_entry(&mut self, event: &mut Event, entry: LogEntry, now: VirtualInstant) {
        self.touch_event(event, now);
        self.reserve_bytes(event, estimate_entry_size(&entry));
        event.history.entries.push_back((event.last_position, entry));
        if !self.event_channels.is_empty()
            && let Some(channel) = self.event_channels.get(&*event.id)
        {
            notify_subscribers(channel);
        }
        notify_subscribers(&self.all_events_channel);
    }

    /// Marks an open attempt as complete, and appends the entry for that.
    pub(super) fn complete_attempt(
        &mut self,
        event: &mut Event,
        attempt_index: u64,
        now: VirtualInstant,
        is_abandoned: bool,
    ) {
        let Some(attempt) = event.history.get_attempt_mut(attempt_index) else { return };
        if attempt.is_complete {
            return;
        }
        let fault = if attempt.has_hang_fault { Fault::Hang } else { Fault::Unspecified };
        let response = attempt
            .response
            .get_or_insert_with(|| RecordedResponse { fault, ..RecordedResponse::new(0, now) });
        response.is_abandoned |= is_abandoned;
        response.finished_at = now;
        attempt.is_complete = true;
        event.open_attempt_count -= 1;
        self.append_entry(event, LogEntry::AttemptCompleted { attempt_index }, now);
    }

    /// Removes the oldest slot, and returns its position and its event's id.
    pub(super) fn pop_oldest_slot(&mut self) -> Option<(LogPosition, EventId)> {
        let slot = self.slots.pop_front()?;
        self.evicted_through = self.evicted_through + 1;
        self.reservation.release_bytes(SLOT_BYTES);
        Some((self.evicted_through, slot.event_id))
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.slots.shrink_to_fit();
    }

    /// An empty `event_id` subscribes to all events.
    pub(super) fn add_subscriber(
        &mut self,
        event_id: &str,
    ) -> watch::Receiver<Option<VirtualInstant>> {
        match event_id {
            "" => self.all_events_channel.subscribe(),
            event_id => self.event_channels.entry(event_id.into()).or_default().subscribe(),
        }
    }

    pub fn has_subscriber(&self, event_id: &str) -> bool {
        self.event_channels.contains_key(event_id)
    }

    /// Appends a sender gap, so that a stream which reads across it later is notified too.
    pub(super) fn append_gap(&mut self, now: VirtualInstant) {
        self.slots.push_back(LogSlot { event_id: "".into(), recorded_at: now });
        self.reservation.add_bytes(SLOT_BYTES);
        self.gap_positions.push(self.get_last_position());
        notify_subscribers(&self.all_events_channel);
    }

    /// Returns the positions of the sender gaps after `after`.
    pub fn list_gaps_after(&self, after: LogPosition) -> &[LogPosition] {
        &self.gap_positions[self.gap_positions.partition_point(|position| *position <= after)..]
    }

    /// Notifies the subscriptions to an event id that `is_affected`, if they were opened before
    /// `gap_time`, that they may have missed an outcome.
    pub fn report_gap(&self, gap_time: VirtualInstant, is_affected: impl Fn(&str) -> bool) {
        for (event_id, channel) in &self.event_channels {
            if is_affected(event_id) {
                channel.send_replace(Some(gap_time));
            }
        }
    }

    pub(super) fn remove_unused_channel(&mut self, event_id: &str) {
        if self.event_channels.get(event_id).is_some_and(watch::Sender::is_closed) {
            self.event_channels.remove(event_id);
        }
    }
}

fn notify_subscribers(channel: &Channel) {
    if channel.receiver_count() > 0 {
        channel.send_modify(|_| {});
    }
}
