//! An in-memory model of the repository, which shares no logic with it.

use std::{collections::BTreeMap, time::Duration};

use hookproof_proto::v1::State;

use crate::domain::{ids::DeliveryId, time::MonotonicTime};

pub const RETRY_DELAY: Duration = Duration::from_secs(1);
pub const MAX_ATTEMPTS: u32 = 3;
/// The status that represents an interrupted attempt.
pub const INTERRUPTED: u32 = 0;

#[derive(Debug, Clone, Default)]
pub struct ModelDelivery {
    pub event: u32,
    pub ordering_key: Option<u32>,
    pub state: State,
    /// The position of its current run in the order in which all runs started.
    pub sequence_number: u64,
    /// `None` if it is due immediately.
    pub due_at: Option<MonotonicTime>,
    pub attempt_count: u32,
    pub failure_count: u32,
    pub interruption_count: u32,
    pub cancel_requested: bool,
    pub skip_delay_after: Vec<u32>,
    /// One character per event: `a` (accepted), a digit (attempt), `o` (outcome) or `r` (replay).
    pub history: String,
}

#[derive(Clone, Default)]
pub struct Model {
    pub deliveries: BTreeMap<DeliveryId, ModelDelivery>,
    pub last_id: DeliveryId,
    last_sequence_number: u64,
}

impl ModelDelivery {
    pub fn is_pending(&self) -> bool {
        matches!(self.state, State::Scheduled | State::InFlight)
    }

    pub fn end_run(&mut self, state: State) {
        *self = Self {
            state,
            history: format!("{}o", self.history),
            event: self.event,
            ordering_key: self.ordering_key,
            attempt_count: self.attempt_count,
            ..Self::default()
        };
    }

    pub fn complete_attempt(&mut self, number: u32, status: u32, now: MonotonicTime) {
        if self.state != State::InFlight || self.attempt_count != number {
            return;
        }
        self.history += &(number % 10).to_string();
        self.interruption_count =
            if status == INTERRUPTED { self.interruption_count + 1 } else { 0 };
        let is_uncounted = (1..=5).contains(&self.interruption_count);
        self.failure_count += u32::from(!is_uncounted);
        if status == 200 {
            self.end_run(State::Delivered);
        } else if self.cancel_requested {
            self.end_run(State::Cancelled);
        } else if status == 400 || self.failure_count == MAX_ATTEMPTS {
            self.end_run(State::DeadLettered);
        } else {
            let skips_delay = is_uncounted || self.skip_delay_after.contains(&number);
            self.state = State::Scheduled;
            self.due_at = Some(if skips_delay { now } else { now + RETRY_DELAY });
        }
    }
}

impl Model {
    pub fn allocate_sequence_number(&mut self) -> u64 {
        self.last_sequence_number += 1;
        self.last_sequence_number
    }

    /// Claims every delivery that is due and first for its ordering key.
    pub fn claim_attempts(&mut self, now: MonotonicTime) -> Vec<(DeliveryId, u32)> {
        let pending: Vec<_> = self
            .deliveries
            .values()
            .filter(|delivery| delivery.is_pending())
            .map(|delivery| (delivery.ordering_key, delivery.sequence_number))
            .collect();
        let mut claimed = Vec::new();
        for (id, delivery) in &mut self.deliveries {
            let is_blocked = pending.iter().any(|(key, sequence_number)| {
                key.is_some()
                    && *key == delivery.ordering_key
                    && *sequence_number < delivery.sequence_number
            });
            if delivery.state == State::Scheduled && delivery.due_at <= Some(now) && !is_blocked {
                delivery.state = State::InFlight;
                delivery.attempt_count += 1;
                claimed.push((*id, delivery.attempt_count));
            }
        }
        claimed
    }
}
