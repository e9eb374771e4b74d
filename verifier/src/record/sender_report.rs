//! What a sender reports about its own attempts and runs.

use std::time::{Duration, SystemTime};

use hookproof_proto::{
    retry_on::AttemptFailure,
    time,
    v1::{self, watch_deliveries_response::Event},
};

use super::ids::DeliveryId;

/// One event of the followed sender's log.
pub struct SenderEvent {
    pub delivery_id: DeliveryId,
    /// When it was committed, on the sender's clock.
    pub time: SystemTime,
    pub kind: Event,
}

/// One of the followed sender's deliveries of an event.
pub struct DeliveryIdentity {
    pub id: DeliveryId,
    /// On the sender's clock.
    pub accepted_at: Option<SystemTime>,
}

/// The end of a run.
#[derive(Debug)]
pub struct ReportedOutcome {
    pub outcome: v1::Outcome,
    pub source: OutcomeSource,
}

#[derive(Debug)]
pub enum OutcomeSource {
    /// `ReportOutcome`.
    Client,
    /// The followed sender, which committed it at `time`.
    Sender { delivery_id: DeliveryId, time: SystemTime },
    /// The followed sender no longer has the run. Of the outcome, only `run` is set.
    Lost { detected_at: SystemTime },
}

impl ReportedOutcome {
    pub fn is_from_followed_sender(&self) -> bool {
        !matches!(self.source, OutcomeSource::Client)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.source, OutcomeSource::Lost { .. })
    }

    pub fn is_of_delivery(&self, id: &DeliveryId) -> bool {
        matches!(&self.source, OutcomeSource::Sender { delivery_id, .. } if delivery_id == id)
    }

    /// Whether it is too old to belong to `delivery`.
    pub fn is_before(&self, delivery: &DeliveryIdentity) -> bool {
        match self.source {
            OutcomeSource::Client => false,
            OutcomeSource::Sender { time, .. } | OutcomeSource::Lost { detected_at: time } => {
                !self.is_of_delivery(&delivery.id) && Some(time) < delivery.accepted_at
            }
        }
    }

    /// A lost outcome names no delivery, so only its time can exclude `delivery`.
    pub fn may_belong_to(&self, delivery: &DeliveryIdentity) -> bool {
        self.is_of_delivery(&delivery.id) || (self.is_lost() && !self.is_before(delivery))
    }
}

pub fn to_system_time(timestamp: Option<prost_types::Timestamp>) -> Option<SystemTime> {
    SystemTime::try_from(timestamp?).ok()
}

/// The followed sender's record of one attempt.
#[derive(Debug)]
pub struct ReportedAttempt {
    pub delivery_id: DeliveryId,
    pub number: u32,
    pub run: u32,
    /// On the sender's clock.
    pub started_at: Option<SystemTime>,
    /// Whether it started before its inbox was created.
    pub predates_inbox: bool,
    /// Whether the sender reported a replay, and no attempt, just before it.
    pub follows_replay: bool,
    /// Whether `RetryNow` skipped the delay before it.
    pub hastened: bool,
    /// How long its endpoint's limits held it back after it was due.
    pub endpoint_wait: Duration,
    /// The delay after which the retry is due, if an endpoint's limits can postpone that retry.
    pub earliest_retry_delay: Option<Duration>,
    /// 0 if the sender received no response.
    pub status: u16,
    /// Why the sender received no response.
    pub failure: v1::Failure,
    /// The class of the result under a policy's `retry_on`, or `None` for a success.
    pub failure_class: Option<AttemptFailure>,
}

impl ReportedAttempt {
    pub fn new(delivery_id: DeliveryId, attempt: v1::Attempt) -> Self {
        let reply = attempt.reply.unwrap_or_default();
        Self {
            delivery_id,
            number: attempt.number,
            run: attempt.run,
            started_at: to_system_time(attempt.start_time),
            predates_inbox: false,
            follows_replay: false,
            hastened: attempt.hastened,
            endpoint_wait: time::from_proto_or_zero(attempt.endpoint_wait),
            earliest_retry_delay: attempt
                .earliest_retry_delay
                .and_then(|delay| delay.try_into().ok()),
            status: reply.status as u16,
            failure: reply.failure(),
            failure_class: AttemptFailure::from_reply(&reply),
        }
    }

    /// Whether it is the report of `attempt`, and not of a repetition by a restored store.
    pub fn is_same_attempt(&self, attempt: &v1::Attempt) -> bool {
        self.number == attempt.number
            && self.started_at == to_system_time(attempt.start_time)
            && attempt.reply.as_ref().is_none_or(|reply| reply.failure() == self.failure)
    }
}
