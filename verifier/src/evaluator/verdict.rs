//! The result of an evaluation.

use std::time::Duration;

use hookproof_proto::{FindingRule, policy::Window, time, v1};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::last_attempt::LastAttempt;

/// The attempt number of a finding that applies to the run as a whole.
pub const WHOLE_RUN: u32 = 0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VerdictKind {
    Passed,
    Failed,
    Inconclusive,
}

impl VerdictKind {
    pub const ALL: [Self; 3] = [Self::Passed, Self::Failed, Self::Inconclusive];

    /// Returns the value of the `verdict` metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Inconclusive => "inconclusive",
        }
    }
}

/// Why the delay before a retry was not evaluated.
#[derive(Debug, Clone, Copy)]
pub enum Excuse {
    PreviousInterrupted,
    PreviousUnreported,
    EndpointWaitUnreported,
    Hastened,
    Unobserved,
}

impl Excuse {
    fn as_str(self) -> &'static str {
        match self {
            Self::PreviousInterrupted => "repeats an interrupted attempt",
            Self::PreviousUnreported => "the sender has not reported the previous attempt yet",
            Self::EndpointWaitUnreported => "the sender has not reported its endpoint's wait yet",
            Self::Hastened => "hastened by RetryNow",
            Self::Unobserved => "its start or end was not observed",
        }
    }
}

/// The time that is added to the late tolerance, by cause.
#[derive(Debug, Clone, Copy, Default)]
pub struct ExtraTolerance {
    pub verifier_stall: Duration,
    pub sender_outage: Duration,
    pub endpoint_wait: Duration,
}

impl ExtraTolerance {
    pub fn get_total(self) -> Duration {
        self.verifier_stall + self.sender_outage + self.endpoint_wait
    }
}

/// The delay before one retry, in real time: after `time_scale`.
#[derive(Debug, Clone, Default)]
pub struct RetryDelay {
    /// The number of the attempt that follows the delay.
    pub attempt: u32,
    pub allowed: Option<Window>,
    pub observed: Option<Duration>,
    pub extra_tolerance: ExtraTolerance,
    pub excuse: Option<Excuse>,
}

impl RetryDelay {
    pub fn to_proto(&self) -> v1::Wait {
        let widened = self.extra_tolerance.get_total();
        v1::Wait {
            attempt: self.attempt,
            allowed: self.allowed.map(Window::to_proto),
            observed: self.observed.map(time::to_proto),
            widened: (!widened.is_zero()).then(|| time::to_proto(widened)),
            excuse: self.excuse.map_or("", Excuse::as_str).into(),
        }
    }
}

/// Why a run with no findings has not passed yet.
#[derive(Debug, Clone)]
pub struct Pending {
    /// When the verdict can change even if nothing more is recorded.
    pub reevaluate_at: Option<VirtualInstant>,
    pub reason: String,
}

#[derive(Debug, Clone, Default)]
pub struct Verdict {
    pub findings: Vec<v1::Finding>,
    /// One for each attempt after the first, then one for a retry that is still due.
    pub delays: Vec<RetryDelay>,
    pub pending: Option<Pending>,
    /// Whether records of the run may be missing, so that no wait can make the verdict conclusive.
    pub has_missing_records: bool,
    pub last_attempt: Option<LastAttempt>,
    /// Further lines for the report, such as the diagnosis of an event that never arrived.
    pub notes: Vec<String>,
}

impl Verdict {
    pub fn get_kind(&self) -> VerdictKind {
        if !self.findings.is_empty() {
            VerdictKind::Failed
        } else if self.pending.is_some() {
            VerdictKind::Inconclusive
        } else {
            VerdictKind::Passed
        }
    }

    pub fn estimate_size(&self) -> usize {
        let messages = self.findings.iter().map(|finding| &finding.message).chain(&self.notes);
        size_of::<Self>()
            + size_of_val(&self.findings[..])
            + size_of_val(&self.delays[..])
            + messages.map(String::len).sum::<usize>()
    }

    pub fn is_conclusive(&self) -> bool {
        self.get_kind() != VerdictKind::Inconclusive
    }

    pub fn is_passed(&self) -> bool {
        self.get_kind() == VerdictKind::Passed
    }

    pub fn add_finding(&mut self, rule: FindingRule, attempt: u32, message: String) {
        self.findings.push(v1::Finding::new(rule, attempt, message));
    }

    /// Has no effect if the verdict is already pending, so the first reason is reported.
    pub fn mark_pending(
        &mut self,
        reevaluate_at: Option<VirtualInstant>,
        reason: impl Into<String>,
    ) {
        self.pending.get_or_insert_with(|| Pending { reevaluate_at, reason: reason.into() });
    }
}
