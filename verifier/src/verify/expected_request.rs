//! Applies `VerifyRequest.expect_request` to each attempt of a run, once.

use hookproof_proto::{FindingRule, v1};

use crate::{
    evaluator::Run,
    matching::{MatchResult, RequestMatcher},
    record::LogPosition,
};

pub struct ExpectedRequest {
    matcher: RequestMatcher,
    /// The attempts that satisfied `matcher`. An attempt's position identifies it.
    matched_positions: foldhash::HashSet<LogPosition>,
}

pub enum RequestViolation {
    Mismatch(v1::Finding),
    BodyEvicted,
}

impl ExpectedRequest {
    pub fn new(matcher: RequestMatcher) -> Self {
        Self { matcher, matched_positions: Default::default() }
    }

    /// Returns the first violation among the attempts of `run` that used a step.
    pub fn find_violation(&mut self, run: &Run) -> Option<RequestViolation> {
        for attempt in &run.attempts {
            let Some(received) = &attempt.received else { continue };
            if !received.is_scripted()
                || received.is_redirected_get
                || self.matched_positions.contains(&received.position)
            {
                continue;
            }
            match self.matcher.match_request(&received.request) {
                MatchResult::Matched => self.matched_positions.insert(received.position),
                MatchResult::BodyEvicted => return Some(RequestViolation::BodyEvicted),
                MatchResult::Mismatched(differences) => {
                    let number = attempt.number;
                    let message = format!(
                        "attempt {number} is not the expected request: {}{}",
                        self.matcher.describe_request(&received.request),
                        differences.format_list()
                    );
                    let finding = v1::Finding::new(FindingRule::RequestMismatch, number, message);
                    return Some(RequestViolation::Mismatch(finding));
                }
            };
        }
        None
    }
}
