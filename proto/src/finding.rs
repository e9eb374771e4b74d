//! The rules that a `Finding` can name.

use std::fmt;

use crate::v1;

/// Defines each variant together with its name, so that the two directions cannot diverge.
macro_rules! define_rules {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The typed form of `Finding.rule`. The names are part of the API.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum FindingRule {
            $($(#[$doc])* $variant,)*
        }

        impl FindingRule {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

define_rules! {
    /// No request arrived for the event.
    NoAttempt = "no-attempt",
    /// A retry arrived before its window.
    RetryEarly = "retry-early",
    /// A retry arrived after its window.
    RetryLate = "retry-late",
    /// A retry that the policy requires did not arrive.
    RetryMissing = "retry-missing",
    /// A retry arrived that the policy does not allow.
    RetryUnexpected = "retry-unexpected",
    /// A retry arrived before the time in `Retry-After`.
    RetryAfterIgnored = "retry-after-ignored",
    /// The sender closed an attempt before `attempt_timeout`.
    TimeoutEarly = "timeout-early",
    /// The sender kept an attempt open after `attempt_timeout`.
    TimeoutLate = "timeout-late",
    /// The sender followed a redirect.
    RedirectFollowed = "redirect-followed",
    /// A retry's body differs from the first attempt's.
    PayloadChanged = "payload-changed",
    /// The body differs from `expect_body`.
    PayloadMismatch = "payload-mismatch",
    /// An attempt does not satisfy `expect_request`.
    RequestMismatch = "request-mismatch",
    /// The delivery's policy differs from `expect_policy`.
    PolicyMismatch = "policy-mismatch",
    /// An attempt failed the inbox's signature check.
    SignatureInvalid = "signature-invalid",
    /// The attempt count differs from `expect_attempts`.
    AttemptsMismatch = "attempts-mismatch",
    /// The outcome contradicts the attempts or `expect_state`.
    OutcomeMismatch = "outcome-mismatch",
    /// One run has more than one outcome.
    OutcomeRepeated = "outcome-repeated",
}

impl fmt::Display for FindingRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl v1::Finding {
    pub fn new(rule: FindingRule, attempt: u32, message: String) -> Self {
        Self { rule: rule.as_str().into(), attempt, message }
    }

    /// Returns `None` for a rule that only a newer verifier defines.
    pub fn parse_rule(&self) -> Option<FindingRule> {
        FindingRule::from_name(&self.rule)
    }
}
