//! The state machine of one delivery. The caller commits each new state together with the
//! events that the transition returns.
//!
//! ```text
//! Scheduled --claim_attempt--> InFlight --complete_attempt--> Delivered | DeadLettered | Cancelled
//!   ^   ^-------------------------' (retry)                             |
//!   '--------------------------------start_replay-----------------------'
//! ```
//!
//! `terminate_run` also takes a Scheduled delivery directly to DeadLettered or Cancelled.

use std::{mem, time::Duration};

use hookproof_proto::{
    Policy,
    retry_on::AttemptFailure,
    time,
    v1::{self, State},
};

use super::{
    ids::{DeduplicationKey, DeliveryId, LogPosition, OrderingGroupId, OwnerId, QueueId},
    retry::{AttemptResult, RunProgress, Termination},
    time::{ClockOffset, MonotonicTime, WallTime},
};

pub const ALL_STATES: [State; 5] =
    [State::Scheduled, State::InFlight, State::Delivered, State::DeadLettered, State::Cancelled];

/// The mutable part of a delivery.
#[derive(Debug, Clone, PartialEq)]
pub struct Delivery {
    pub queue: QueueId,
    pub deduplication_key: DeduplicationKey,
    pub accepted_at: MonotonicTime,
    /// The attempts claimed in all runs, which is also the number of the latest one.
    pub attempt_count: u32,
    /// Starts at 1, and each replay increments it.
    pub run: u32,
    pub state: DeliveryState,
    pub history: HistoryLinks,
    /// `None` if the delivery has no ordering key.
    pub ordering: Option<OrderingLinks>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum DeliveryState {
    Scheduled { schedule: Schedule, progress: RunProgress },
    InFlight { schedule: Schedule, progress: RunProgress, claim: Claim },
    Delivered { ended_at: MonotonicTime },
    DeadLettered { ended_at: MonotonicTime },
    Cancelled { ended_at: MonotonicTime },
}

/// The timing of the next or current attempt.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Schedule {
    pub due_at: MonotonicTime,
    /// `None` if no delay was planned before the attempt.
    pub delay_started_at: Option<MonotonicTime>,
    /// Whether RetryNow shortened the delay.
    pub hastened: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Claim {
    pub claimed_at: MonotonicTime,
    pub owner: OwnerId,
    /// Until when the endpoint's limits held the attempt back, if that was after it was due.
    pub limited_until: Option<MonotonicTime>,
    /// Whether the run is cancelled if the attempt fails.
    pub cancel_requested: bool,
}

/// The log positions of a delivery's events.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HistoryLinks {
    pub last_event: LogPosition,
    pub last_attempt: LogPosition,
    pub replays: Vec<LogPosition>,
}

impl HistoryLinks {
    /// Adds `shift` to each position that follows `start`.
    pub fn shift_positions(&mut self, start: LogPosition, shift: u64) {
        let Self { last_event, last_attempt, replays } = self;
        for position in replays.iter_mut().chain([last_event, last_attempt]) {
            position.0 += if *position > start { shift } else { 0 };
        }
    }
}

/// A node in the doubly linked list of an ordering group's pending deliveries.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OrderingLinks {
    pub group: OrderingGroupId,
    pub previous: Option<DeliveryId>,
    pub next: Option<DeliveryId>,
}

/// The events that [`Delivery::complete_attempt`] produces.
#[derive(Debug)]
pub struct CompletedAttempt {
    pub attempt: v1::Attempt,
    pub delay_started_at: Option<WallTime>,
    /// `None` if a retry is scheduled.
    pub outcome: Option<v1::Outcome>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SkipDelayError {
    #[error("it has ended, so there is no wait to skip; Replay starts it again")]
    Ended,
    #[error("attempt {0} is in flight; set after_attempt to {0} to skip the wait that follows it")]
    InFlight(u32),
    #[error("after_attempt is {requested}, but the next attempt is only number {next}")]
    TooFarAhead { requested: u32, next: u32 },
}

impl DeliveryState {
    pub fn new_run(now: MonotonicTime, not_before: Option<MonotonicTime>) -> Self {
        let not_before = not_before.filter(|time| *time > now);
        let schedule = Schedule {
            due_at: not_before.unwrap_or(now),
            delay_started_at: not_before.is_some().then_some(now),
            hastened: false,
        };
        Self::Scheduled { schedule, progress: RunProgress::default() }
    }

    pub fn to_proto(&self) -> State {
        match self {
            Self::Scheduled { .. } => State::Scheduled,
            Self::InFlight { .. } => State::InFlight,
            Self::Delivered { .. } => State::Delivered,
            Self::DeadLettered { .. } => State::DeadLettered,
            Self::Cancelled { .. } => State::Cancelled,
        }
    }

    pub fn get_claim(&self) -> Option<Claim> {
        if let Self::InFlight { claim, .. } = self { Some(*claim) } else { None }
    }

    pub fn get_end_time(&self) -> Option<MonotonicTime> {
        match self {
            Self::Scheduled { .. } | Self::InFlight { .. } => None,
            Self::Delivered { ended_at }
            | Self::DeadLettered { ended_at }
            | Self::Cancelled { ended_at } => Some(*ended_at),
        }
    }
}

impl Delivery {
    pub fn new(
        queue: QueueId,
        deduplication_key: DeduplicationKey,
        group: Option<OrderingGroupId>,
        now: MonotonicTime,
        not_before: Option<MonotonicTime>,
    ) -> Self {
        Self {
            queue,
            deduplication_key,
            accepted_at: now,
            attempt_count: 0,
            run: 1,
            state: DeliveryState::new_run(now, not_before),
            history: HistoryLinks::default(),
            ordering: group.map(|group| OrderingLinks { group, previous: None, next: None }),
        }
    }

    /// Returns when the delivery can be claimed, if it is scheduled and first in its group.
    pub fn get_due_time(&self) -> Option<MonotonicTime> {
        let DeliveryState::Scheduled { schedule, .. } = &self.state else { return None };
        self.ordering.is_none_or(|links| links.previous.is_none()).then_some(schedule.due_at)
    }

    /// Whether attempt `number` is in flight. The result of any other attempt is stale.
    pub fn is_attempt_in_flight(&self, number: u32) -> bool {
        self.state.get_claim().is_some() && self.attempt_count == number
    }

    /// Starts an attempt and returns its number, or `None` if the delivery is not scheduled.
    /// The attempt is counted before it is sent, so its number is never reused after a crash.
    /// `limited_until` is when the limits of the delivery's endpoint last prevented an attempt.
    pub fn claim_attempt(
        &mut self,
        now: MonotonicTime,
        owner: OwnerId,
        limited_until: Option<MonotonicTime>,
    ) -> Option<u32> {
        let DeliveryState::Scheduled { schedule, progress } = &mut self.state else { return None };
        let mut progress = mem::take(progress);
        progress.attempt_count += 1;
        let limited_until = limited_until.min(Some(now)).filter(|time| *time > schedule.due_at);
        let claim = Claim { claimed_at: now, owner, limited_until, cancel_requested: false };
        self.state = DeliveryState::InFlight { schedule: *schedule, progress, claim };
        self.attempt_count += 1;
        Some(self.attempt_count)
    }

    /// Reverts `claim_attempt`, within the transaction that made the claim.
    pub fn revert_claim(&mut self) {
        let DeliveryState::InFlight { schedule, progress, .. } = &mut self.state else { return };
        let mut progress = mem::take(progress);
        progress.attempt_count -= 1;
        self.state = DeliveryState::Scheduled { schedule: *schedule, progress };
        self.attempt_count -= 1;
    }

    /// Applies the result of the attempt in flight. A stale `result` changes nothing and returns
    /// `None`. If the attempt failed, `termination` ends the run regardless of `policy`.
    pub fn complete_attempt(
        &mut self,
        result: AttemptResult,
        policy: &Policy,
        draw_jitter: impl FnOnce(u32) -> f64,
        mut termination: Option<Termination>,
        offset: ClockOffset,
    ) -> Option<CompletedAttempt> {
        let DeliveryState::InFlight { schedule, progress, claim } = &mut self.state else {
            return None;
        };
        if result.number != self.attempt_count {
            return None;
        }
        let (schedule, mut progress) = (*schedule, mem::take(progress));
        let endpoint_wait =
            claim.limited_until.map(|time| time.saturating_duration_since(schedule.due_at));
        if claim.cancel_requested {
            termination = Some(Termination::CANCEL_REQUESTED);
        }
        let skips_delay = progress.skip_delay_after.contains(&result.number);
        progress.skip_delay_after.retain(|number| *number > result.number);
        progress.last_status = result.reply.status;
        // A run's age starts with its first attempt, so `not_before` and queueing do not count.
        let aged_until =
            if progress.attempt_count == 1 { result.started_at } else { schedule.due_at };
        progress.age += result.ended_at.saturating_duration_since(aged_until);

        // `None` is a success, `Ok` the delay before a retry, and `Err` the end of a failed run.
        let decision = AttemptFailure::from_reply(&result.reply).map(|failure| match termination {
            Some(termination) => Err(termination),
            None => progress.plan_retry(failure, &result, policy, draw_jitter),
        });
        let (planned_delay, outcome) = match decision {
            None => (None, Some(self.end_run(&progress, None, result.ended_at))),
            Some(Err(termination)) => {
                (None, Some(self.end_run(&progress, Some(termination), result.ended_at)))
            }
            Some(Ok(delay)) => {
                let actual_delay =
                    if skips_delay { Duration::ZERO } else { policy.scale_delay(delay) };
                let schedule = Schedule {
                    due_at: result.ended_at + actual_delay,
                    delay_started_at: Some(result.ended_at),
                    hastened: skips_delay,
                };
                self.state = DeliveryState::Scheduled { schedule, progress };
                (Some(delay), None)
            }
        };
        let duration = result.ended_at.saturating_duration_since(result.started_at);
        let earliest_retry_delay = match &self.state {
            DeliveryState::Scheduled { schedule: retry, .. } if self.queue.is_endpoint() => {
                Some(retry.due_at.saturating_duration_since(result.ended_at))
            }
            _ => None,
        };
        let attempt = v1::Attempt {
            number: result.number,
            scheduled_time: Some(schedule.due_at.to_wall_time(offset).to_timestamp()),
            start_time: Some(result.started_at.to_wall_time(offset).to_timestamp()),
            duration: Some(time::to_proto(duration)),
            reply: Some(result.reply),
            planned_delay: planned_delay.map(time::to_proto),
            retry_after: result.retry_after.map(time::to_proto),
            run: self.run,
            hastened: schedule.hastened,
            endpoint_wait: endpoint_wait.map(time::to_proto),
            earliest_retry_delay: earliest_retry_delay.map(time::to_proto),
            endpoint_change: None,
        };
        let delay_started_at = schedule.delay_started_at.map(|time| time.to_wall_time(offset));
        Some(CompletedAttempt { attempt, delay_started_at, outcome })
    }

    /// Ends the run of a scheduled delivery. In any other state, returns `None`.
    pub fn terminate_run(
        &mut self,
        termination: Termination,
        now: MonotonicTime,
    ) -> Option<v1::Outcome> {
        let DeliveryState::Scheduled { progress, .. } = &mut self.state else { return None };
        let progress = mem::take(progress);
        Some(self.end_run(&progress, Some(termination), now))
    }

    /// Cancels the run if the attempt in flight fails. Returns whether this changed the delivery.
    pub fn request_cancellation(&mut self) -> bool {
        let DeliveryState::InFlight { claim, .. } = &mut self.state else { return false };
        !mem::replace(&mut claim.cancel_requested, true)
    }

    /// Starts the next run of an ended delivery. Returns `false` if it has not ended.
    pub fn start_replay(&mut self, now: MonotonicTime) -> bool {
        if self.state.get_end_time().is_none() {
            return false;
        }
        self.state = DeliveryState::new_run(now, None);
        self.run += 1;
        true
    }

    /// Skips the delay that follows `after_attempt`, or the current delay if that is `None`.
    /// Naming a delay that has already passed is not an error, so the call is idempotent.
    pub fn skip_delay(
        &mut self,
        after_attempt: Option<u32>,
        now: MonotonicTime,
    ) -> Result<(), SkipDelayError> {
        let (latest, next) = (self.attempt_count, self.attempt_count + 1);
        match (&mut self.state, after_attempt) {
            (_, Some(requested)) if requested > next => {
                return Err(SkipDelayError::TooFarAhead { requested, next });
            }
            (_, Some(requested)) if requested < latest => {}
            (DeliveryState::Scheduled { schedule, .. }, _) if after_attempt != Some(next) => {
                if now < schedule.due_at {
                    schedule.due_at = now;
                    schedule.hastened = true;
                }
            }
            (
                DeliveryState::Scheduled { progress, .. }
                | DeliveryState::InFlight { progress, .. },
                Some(requested),
            ) => {
                if !progress.skip_delay_after.contains(&requested) {
                    progress.skip_delay_after.push(requested);
                }
            }
            (DeliveryState::InFlight { .. }, None) => return Err(SkipDelayError::InFlight(latest)),
            // Only the ended states remain.
            (_, None) => return Err(SkipDelayError::Ended),
            (_, Some(_)) => {}
        }
        Ok(())
    }

    /// Ends the run, as delivered if `termination` is `None`.
    fn end_run(
        &mut self,
        progress: &RunProgress,
        termination: Option<Termination>,
        ended_at: MonotonicTime,
    ) -> v1::Outcome {
        let mut outcome = v1::Outcome {
            attempts: progress.attempt_count,
            last_status: progress.last_status,
            run: self.run,
            ..Default::default()
        };
        self.state = match termination {
            None => DeliveryState::Delivered { ended_at },
            Some(Termination::Cancelled { detail }) => {
                outcome.detail = detail.into();
                DeliveryState::Cancelled { ended_at }
            }
            Some(Termination::DeadLettered { reason, detail }) => {
                outcome.set_reason(reason);
                outcome.detail = detail;
                DeliveryState::DeadLettered { ended_at }
            }
        };
        outcome.set_state(self.state.to_proto());
        outcome
    }
}
