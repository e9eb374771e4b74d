//! The events that `infer` causes, and the scripted responses to each.

use std::time::Duration;

use hookproof_proto::{policy::Window, time, v1};

/// An event that is still retried after this many failures gets 200, which ends its run.
pub const MAX_FAILURES: u32 = 100;
/// In order of preference as the failure of baseline events.
pub const STATUSES: [u16; 40] = [
    503, 429, 500, 502, 504, 408, 413, 501, 505, 506, 507, 508, 510, 511, 520, 521, 522, 524, 529,
    599, 400, 401, 402, 403, 404, 405, 406, 409, 410, 418, 422, 423, 425, 451, 499, 301, 302, 303,
    307, 308,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Status(u16),
    Reset,
    Close,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    /// Every attempt fails. These events measure the waits and the attempt count.
    Exhaustion(Failure),
    /// Like `Exhaustion` with 503, but the first response is delayed. A limit on the event's age
    /// then allows fewer attempts.
    DelayedExhaustion(Duration),
    /// The first attempt fails. A connection fails twice, because some clients repeat one lost
    /// request outside their retry loop.
    Recovery(Failure),
    /// The first attempt gets no response for this long, and then 200.
    Hang(Duration),
    RetryAfter(RetryAfterProbe),
}

/// Attempts fail with `status`, and the response to `failed_attempt` has a Retry-After.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RetryAfterProbe {
    pub purpose: RetryAfterPurpose,
    pub status: u16,
    pub failed_attempt: u32,
    pub delay: Duration,
    /// The range of `max_retry_after`, if an earlier probe measured it only coarsely.
    pub limit_window: Option<Window>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryAfterPurpose {
    AboveBackoff,
    BelowBackoff,
    Date,
    /// A delay that exceeds a small `max_retry_after`.
    Limit,
}

impl Failure {
    fn to_step(self) -> v1::Step {
        match self {
            Self::Status(status) => v1::Step { status: status.into(), ..Default::default() },
            Self::Reset => v1::Step { fault: v1::Fault::Reset.into(), ..Default::default() },
            Self::Close => v1::Step { fault: v1::Fault::Close.into(), ..Default::default() },
        }
    }
}

impl Probe {
    pub fn build_script(self) -> Vec<v1::Step> {
        let unavailable = Failure::Status(503).to_step();
        let success = Failure::Status(200).to_step();
        let mut script = match self {
            Self::Exhaustion(failure) => {
                vec![v1::Step { times: MAX_FAILURES, ..failure.to_step() }]
            }
            Self::DelayedExhaustion(delay) => vec![
                v1::Step { delay: Some(time::to_proto(delay)), ..unavailable.clone() },
                v1::Step { times: MAX_FAILURES - 1, ..unavailable },
            ],
            Self::Recovery(failure @ Failure::Status(_)) => vec![failure.to_step()],
            Self::Recovery(failure) => vec![failure.to_step(); 2],
            Self::Hang(delay) => {
                // The retry shows the timeout without the start-up of the sender's HTTP client.
                vec![v1::Step { delay: Some(time::to_proto(delay)), times: 2, ..success.clone() }]
            }
            Self::RetryAfter(probe) => {
                let failure = Failure::Status(probe.status).to_step();
                let mut steps = vec![failure.clone(); probe.failed_attempt as usize - 1];
                steps.push(v1::Step {
                    retry_after: Some(time::to_proto(probe.delay)),
                    retry_after_as_date: probe.purpose == RetryAfterPurpose::Date,
                    ..failure
                });
                steps
            }
        };
        script.push(success);
        script
    }
}
