//! The evaluator: a pure function from a recorded run, a policy and a timing context to a
//! verdict. It never passes behaviour that it could not observe.

mod allowed_transitions;
mod attempt_checks;
mod attempt_result;
mod body;
mod context;
mod continuation;
#[cfg(test)]
mod endpoint_wait_tests;
mod evaluate;
mod format;
mod last_attempt;
mod options;
mod outcome;
mod payload;
#[cfg(test)]
mod policy_rule_tests;
mod recording;
mod report;
mod retry;
mod run;
mod run_age;
#[cfg(test)]
mod run_builder;
mod run_gap;
mod run_start;
mod termination;
#[cfg(test)]
mod tests;
mod timing;
mod verdict;

pub use self::{
    body::BodyDigest,
    evaluate::{compute_attempt_limit, evaluate_run, finalize_without_arrival},
    format::build_timeline,
    last_attempt::LastAttempt,
    options::{VerifyOptions, parse_final_state},
    recording::Recording,
    report::Report,
    run::Run,
    run_gap::RunGap,
    run_start::{RunStart, find_run_start},
    timing::TimingContext,
    verdict::{RetryDelay, Verdict, VerdictKind, WHOLE_RUN},
};
