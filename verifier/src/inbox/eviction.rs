//! Frees memory across all inboxes, oldest first: bodies, events, tombstones, fingerprints.

use std::{cmp::Reverse, collections::BinaryHeap, hint::black_box, sync::Arc};

use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    event::{Event, EventProgress},
    event_log::EventLog,
    state::Inbox,
};
use crate::{
    memory::{MemoryPool, MemoryTracker},
    record::LogPosition,
};

const PREFETCH_SLOT_COUNT: u64 = 128;

pub fn evict_to_budget(mut inboxes: Vec<Arc<Inbox>>, memory: &MemoryTracker) {
    let budget = memory.get_budget();
    let now = VirtualInstant::now();
    // The target is slightly below the budget, so that the next request does not evict again.
    let is_above_target = || memory.get_total_usage() > budget - budget / 128;
    let evict_bodies_down_to = |min_bytes| {
        evict_oldest_first(
            &inboxes,
            now,
            || is_above_target() && memory.get_pool_usage(MemoryPool::Bodies) > min_bytes,
            EventLog::get_oldest_body_time,
            EventLog::evict_oldest_body,
        );
    };
    // The newest bodies keep a quarter of the budget under sustained load, since clients read them.
    evict_bodies_down_to(budget / 4);
    evict_oldest_first(&inboxes, now, is_above_target, EventLog::get_oldest_slot_time, |log| {
        log.evict_oldest_slot(now);
    });
    evict_bodies_down_to(0);

    let has_excess_tombstones = || memory.get_pool_usage(MemoryPool::Tombstones) > budget / 8;
    // A tombstone also retains its event's script, which counts toward the setup pool.
    if has_excess_tombstones() || memory.get_pool_usage(MemoryPool::Setup) > budget / 4 {
        inboxes
            .sort_by_cached_key(|inbox| Reverse(inbox.log.lock().tombstones.get_reserved_bytes()));
        for inbox in &inboxes {
            inbox.log.lock().drop_older_tombstones();
            if !has_excess_tombstones() {
                break;
            }
        }
    }
    discard_excess_fingerprints(&inboxes, memory);
}

/// Discards from the inbox with the most fingerprints, so that the other inboxes keep theirs.
fn discard_excess_fingerprints(inboxes: &[Arc<Inbox>], memory: &MemoryTracker) {
    while memory.get_pool_usage(MemoryPool::Fingerprints) > memory.get_budget() / 16
        && let Some(inbox) = inboxes
            .iter()
            .max_by_key(|inbox| inbox.log.lock().tombstones.dropped_ids.get_reserved_bytes())
    {
        // The usage can belong to a deleted inbox that a request still references.
        if !inbox.log.lock().tombstones.dropped_ids.discard_oldest_batch() {
            break;
        }
    }
}

/// Calls `evict_oldest` on the log with the oldest record, as long as `is_needed` returns true.
fn evict_oldest_first(
    inboxes: &[Arc<Inbox>],
    now: VirtualInstant,
    is_needed: impl Fn() -> bool,
    get_oldest_time: impl Fn(&EventLog) -> Option<VirtualInstant>,
    evict_oldest: impl Fn(&mut EventLog),
) {
    // An event that is in use gets a new slot with the time `now`, and must not be visited again.
    let build_queue_item = |log: &EventLog, inbox_index: usize| {
        let oldest_time = get_oldest_time(log).filter(|time| *time < now)?;
        Some(Reverse((oldest_time, inbox_index)))
    };
    let mut queue: BinaryHeap<_> = (0..inboxes.len())
        .take_while(|_| is_needed())
        .filter_map(|inbox_index| build_queue_item(&inboxes[inbox_index].log.lock(), inbox_index))
        .collect();
    while is_needed()
        && let Some(Reverse((_, inbox_index))) = queue.pop()
    {
        let mut log = inboxes[inbox_index].log.lock();
        evict_oldest(&mut log);
        queue.extend(build_queue_item(&log, inbox_index));
    }
}

impl EventLog {
    fn get_oldest_body_position(&self) -> LogPosition {
        self.bodies_evicted_through.max(self.index.get_evicted_through()) + 1
    }

    fn get_oldest_body_time(&self) -> Option<VirtualInstant> {
        if self.body_reservation.get_bytes() == 0 {
            return None;
        }
        Some(self.index.get_slot(self.get_oldest_body_position())?.recorded_at)
    }

    fn evict_oldest_body(&mut self) {
        let position = self.get_oldest_body_position();
        let Some(slot) = self.index.get_slot(position) else { return };
        self.bodies_evicted_through = position;
        if let Some(event) = self.events.get_mut(&slot.event_id) {
            self.body_reservation.release_bytes(event.evict_body(position));
        }
        self.prefetch_events(position);
    }

    fn get_oldest_slot_time(&self) -> Option<VirtualInstant> {
        Some(self.index.get_slot(self.index.get_evicted_through() + 1)?.recorded_at)
    }

    /// An event is evicted with its last slot, unless it has an open attempt or a subscriber.
    fn evict_oldest_slot(&mut self, now: VirtualInstant) {
        let Some((position, event_id)) = self.index.pop_oldest_slot() else { return };
        self.prefetch_events(position);
        let Some(event) = self.events.get_mut(&event_id) else { return };
        if position > self.bodies_evicted_through {
            self.body_reservation.release_bytes(event.evict_body(position));
        }
        if event.last_position > position {
            let freed_bytes = event.evict_excess_entries(position);
            if freed_bytes > 0 {
                self.index.reservation.release_bytes(freed_bytes);
            }
        } else if event.open_attempt_count > 0 || self.index.has_subscriber(&event_id) {
            self.index.touch_event(event, now);
        } else if let Some(event) = self.events.remove(&event_id) {
            self.replace_with_tombstone(*event);
        }
    }

    fn replace_with_tombstone(&mut self, event: Event) {
        self.index.reservation.release_bytes(event.reserved_bytes);
        if let Some(alias) = &event.alias {
            self.aliases.remove(alias);
        }
        let evicted_through =
            event.history.get_last_entry_position().unwrap_or(event.progress.evicted_through);
        self.index.evicted_event_count += u64::from(evicted_through > LogPosition::START);
        self.tombstones
            .insert_progress(&event.id, EventProgress { evicted_through, ..event.progress });
        // An inbox that has become idle must not retain the capacity of its peak load.
        if self.events.len() < self.events.capacity() / 8 {
            self.events.shrink_to_fit();
            self.aliases.shrink_to_fit();
            self.index.shrink_to_fit();
        }
    }

    fn drop_older_tombstones(&mut self) {
        self.tombstones.drop_older_generation(&self.default_script);
    }

    /// Loads the events of the next slots into the CPU cache. Independent loads overlap, whereas
    /// eviction would wait for each cache miss in turn.
    fn prefetch_events(&self, position: LogPosition) {
        if !position.is_multiple_of(PREFETCH_SLOT_COUNT) {
            return;
        }
        let mut event_ids = Vec::with_capacity(PREFETCH_SLOT_COUNT as usize);
        for position in position.iter_through(position + PREFETCH_SLOT_COUNT) {
            if let Some(slot) = self.index.get_slot(position) {
                black_box(slot.event_id.bytes().next());
                event_ids.push(&slot.event_id);
            }
        }
        let events: Vec<_> = event_ids.into_iter().filter_map(|id| self.events.get(id)).collect();
        for event in events {
            let first_attempt = event.history.attempts.front();
            black_box((
                first_attempt
                    .map(|attempt| (attempt.position, attempt.request.body.first().copied())),
                event.history.entries.front().map(|(position, _)| *position),
                event.last_position,
            ));
        }
    }
}
