//! Why a check did not pass.

use std::{collections::BTreeSet, fmt::Display, time::Duration};

use hookproof_proto::{ValidationError, text::escape_controls, time, v1};

use super::{database::effects::reader::DatabaseError, probe::ProbeError};
use crate::{
    process::{managed::ProcessError, shell::CommandError},
    report::{Sequence, StatementTrace},
};

/// `Ok` describes what a check that passed has observed.
pub type CheckResult = Result<String, CheckError>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum CheckError {
    #[error("{}", .0.problem)]
    Failed(Box<Finding>),
    #[error("{}", .0.problem)]
    Warned(Box<Finding>),
    /// A precondition is not met, or the check cannot distinguish its bug from correct behaviour.
    #[error("{0}")]
    Skipped(String),
    /// Concurrent checks may have caused a state change, so the check must be rerun exclusively.
    #[error("the probe result changed at {} while other checks ran", format_pointers(pointers))]
    Interference { pointers: BTreeSet<String> },
    #[error("could not run: {0}")]
    Infrastructure(#[from] InfrastructureError),
}

/// An error that stops the drill, and that no check can attribute to a bug in the receiver.
#[derive(Debug, Clone, thiserror::Error)]
pub enum InfrastructureError {
    #[error(transparent)]
    Hook(CommandError),
    #[error(transparent)]
    Probe(ProbeError),
    #[error("cannot send: {0}")]
    InvalidRequest(ValidationError),
    #[error("cannot reach the receiver at {origin}: {detail}")]
    Unreachable { origin: String, detail: String },
    #[error("{0}\nstart the receiver in the background, with a final &")]
    RestartHookTimedOut(CommandError),
    #[error("the receiver is still down {} after its restart", time::format(*timeout))]
    NotReadyAfterRestart { timeout: Duration },
    #[error("while checks ran concurrently, {0}\nno check caused that when it ran alone")]
    UnreproducedExit(String),
    /// The virtual clock cannot advance, or does not reach some part of the receiver.
    #[error("{0}")]
    Clock(String),
    #[error(transparent)]
    Process(ProcessError),
}

/// Incorrect behaviour of the receiver, with the steps that reproduce it.
#[derive(Debug, Clone, Default)]
pub struct Finding {
    pub problem: String,
    pub object_id: String,
    pub steps: Vec<String>,
    /// The requests of `steps`. They are copied, because another check may report the finding.
    pub sequence: Sequence,
    /// Set if one response is the whole problem. Otherwise the request of every step is marked.
    pub exchange_index: Option<usize>,
    /// The SQL statements of the last requests.
    pub statements: Option<StatementTrace>,
    pub expected: String,
    pub observed: String,
    /// The response to the last request for the object.
    pub last_reply: Option<v1::Reply>,
    /// Replaces the default advice of the check.
    pub advice: Option<&'static str>,
    /// Whether `receiver.start` exited while no other check was running.
    pub has_caused_exit: bool,
}

impl CheckError {
    pub fn new_failure(
        problem: impl Display,
        expected: impl Display,
        observed: impl Display,
    ) -> Self {
        Self::Failed(Box::new(Finding {
            problem: problem.to_string(),
            expected: expected.to_string(),
            observed: observed.to_string(),
            ..Default::default()
        }))
    }

    pub fn new_skip(reason: impl Into<String>) -> Self {
        Self::Skipped(reason.into())
    }

    pub fn get_finding_mut(&mut self) -> Option<&mut Finding> {
        match self {
            Self::Failed(finding) | Self::Warned(finding) => Some(finding),
            Self::Skipped(_) | Self::Interference { .. } | Self::Infrastructure(_) => None,
        }
    }

    #[must_use]
    pub fn with_advice(mut self, advice: &'static str) -> Self {
        if let Some(finding) = self.get_finding_mut() {
            finding.advice = Some(advice);
        }
        self
    }

    /// Names the one request whose response is the problem.
    #[must_use]
    pub fn with_exchange(mut self, exchange_index: Option<usize>) -> Self {
        if let Some(finding) = self.get_finding_mut() {
            finding.exchange_index = exchange_index;
        }
        self
    }

    /// Like `with_advice`, but keeps any advice that the finding already has.
    #[must_use]
    pub fn with_default_advice(mut self, advice: &'static str) -> Self {
        if let Some(finding) = self.get_finding_mut() {
            finding.advice.get_or_insert(advice);
        }
        self
    }

    /// Converts a failure to a warning, and appends `reason` to its problem.
    #[must_use]
    pub fn downgrade_to_warning(self, reason: impl Display) -> Self {
        let Self::Failed(mut finding) = self else { return self };
        finding.problem = format!("{}; {reason}", finding.problem);
        Self::Warned(finding)
    }

    /// Selects the error to report: the most severe, and among those the one with fewest steps.
    pub fn select_most_relevant(errors: impl IntoIterator<Item = Self>) -> Option<Self> {
        errors.into_iter().min_by_key(|error| match error {
            Self::Failed(finding) => (0, finding.steps.len()),
            Self::Infrastructure(_) => (1, 0),
            Self::Interference { .. } => (2, 0),
            Self::Warned(finding) => (3, finding.steps.len()),
            Self::Skipped(_) => (4, 0),
        })
    }
}

impl From<CommandError> for CheckError {
    fn from(error: CommandError) -> Self {
        InfrastructureError::Hook(error).into()
    }
}

impl From<ProcessError> for InfrastructureError {
    fn from(error: ProcessError) -> Self {
        Self::Process(error)
    }
}

impl From<DatabaseError> for CheckError {
    fn from(error: DatabaseError) -> Self {
        ProbeError::Database(error).into()
    }
}

impl From<ProbeError> for CheckError {
    fn from(error: ProbeError) -> Self {
        InfrastructureError::Probe(error).into()
    }
}

impl Finding {
    /// Returns 0 if the last request got no response.
    pub fn get_last_status(&self) -> u32 {
        self.last_reply.as_ref().map_or(0, |reply| reply.status)
    }
}

fn format_pointers(pointers: &BTreeSet<String>) -> String {
    pointers.iter().map(|pointer| escape_controls(pointer)).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_failure(problem: &str, step_count: usize) -> CheckError {
        let mut error = CheckError::new_failure(problem, "4xx", "200");
        let finding = error.get_finding_mut().unwrap();
        finding.object_id = "a1".into();
        finding.steps = vec!["event 1 -> 200".into(); step_count];
        error
    }

    #[test]
    fn the_most_severe_error_with_the_fewest_steps_is_selected() {
        let ordered_errors = [
            build_failure("short", 2),
            build_failure("long", 3),
            InfrastructureError::NotReadyAfterRestart { timeout: Duration::from_secs(1) }.into(),
            CheckError::Interference { pointers: ["/count".into()].into() },
            build_failure("shortest", 1).downgrade_to_warning("it is harmless"),
            CheckError::new_skip("needs a hook"),
        ];
        for (index, expected) in ordered_errors.iter().enumerate() {
            let candidates = ordered_errors[index..].iter().rev().cloned();
            let selected = CheckError::select_most_relevant(candidates).unwrap();
            assert_eq!(selected.to_string(), expected.to_string());
        }
    }
}
