//! Decides whether the next request continues an attempt. Such a request has no wait, and does not
//! count toward `max_attempts`.

use hookproof_proto::{retry_on::AttemptFailure, v1::Failure};

use super::{
    context::{Continuation, EvaluatedAttempt},
    options::VerifyOptions,
    run::CorrelatedAttempt,
};
use crate::record::RedirectTarget;

/// Every HTTP client limits the redirects of one request, and common limits start at this number.
const MIN_REDIRECT_LIMIT: u32 = 5;

/// The continuations that the current attempt has had.
#[derive(Default)]
pub struct ContinuationTracker {
    redirect_count: u32,
    has_instant_retry: bool,
}

impl ContinuationTracker {
    /// Returns the continuation that the policy requires after `request`, or `None` if `request`
    /// ends its attempt.
    pub fn advance_past_request(
        &mut self,
        request: &EvaluatedAttempt,
        next: Option<&CorrelatedAttempt>,
        options: &VerifyOptions,
    ) -> Option<Continuation> {
        if options.policy.follow_redirects
            && let Some(target) = self.find_redirect(request, next)
        {
            self.redirect_count += 1;
            return Some(Continuation::Redirect(target));
        }
        self.redirect_count = 0;
        self.has_instant_retry = options.policy.instant_retry_on_reset
            && !self.has_instant_retry
            && is_connection_lost(request, next, options);
        self.has_instant_retry.then_some(Continuation::InstantRetry)
    }

    fn find_redirect(
        &self,
        request: &EvaluatedAttempt,
        next: Option<&CorrelatedAttempt>,
    ) -> Option<RedirectTarget> {
        let target = request.attempt.get_response()?.redirect?;
        // The sender may not have received a response that came near its timeout, or was cut off.
        let is_required = self.redirect_count < MIN_REDIRECT_LIMIT
            && request.result.get_unambiguous_failure().is_some();
        (is_required || next.is_some_and(|next| is_request_to(next, target))).then_some(target)
    }
}

pub fn is_request_to(attempt: &CorrelatedAttempt, target: RedirectTarget) -> bool {
    let received = attempt.received.as_ref();
    received.is_some_and(|received| RedirectTarget::from_request(&received.request) == target)
}

fn is_connection_lost(
    request: &EvaluatedAttempt,
    next: Option<&CorrelatedAttempt>,
    options: &VerifyOptions,
) -> bool {
    const CONNECTION_LOSS: Option<AttemptFailure> = Some(AttemptFailure::Connection);
    let EvaluatedAttempt { attempt, result, allowed, .. } = request;
    if let Some(reported) = &attempt.reported {
        return reported.failure_class == CONNECTION_LOSS
            && !matches!(reported.failure, Failure::Blocked | Failure::Interrupted);
    }
    if result.get_unambiguous_failure() == CONNECTION_LOSS {
        return true;
    }
    // A sender can classify a body that was cut off in several ways. It saw a lost connection if
    // its next request is too early for an ordinary retry.
    let next_arrival = next.and_then(CorrelatedAttempt::get_arrival_time);
    result.interpretations.contains(&CONNECTION_LOSS)
        && next_arrival.zip(result.end_interval.as_ref()).is_some_and(|(arrived_at, end)| {
            allowed.retry_window.is_none_or(|window| {
                arrived_at + options.early_tolerance < end.start + options.scale_window(window).min
            })
        })
}
