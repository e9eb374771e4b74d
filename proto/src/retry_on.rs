//! Which failures a policy retries.

use std::{fmt, str::FromStr};

use crate::{error::ValidationError, text::quote_text, v1};

const DEFAULT_RULES: [Rule; 5] = [
    Rule::Exactly(AttemptFailure::Status(408)),
    Rule::Exactly(AttemptFailure::Status(429)),
    Rule::Class(5),
    Rule::Exactly(AttemptFailure::Timeout),
    Rule::Exactly(AttemptFailure::Connection),
];

/// How an attempt failed, in the categories that a policy can distinguish.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AttemptFailure {
    Status(u16),
    Timeout,
    Connection,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Rule {
    Exactly(AttemptFailure),
    Class(u16),
    Any,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RetryOn {
    included: Vec<Rule>,
    excluded: Vec<Rule>,
}

pub fn is_success(status: u32) -> bool {
    (200..300).contains(&status)
}

impl AttemptFailure {
    /// Classifies a response status. Returns `None` for a success.
    pub fn from_status(status: u16) -> Option<Self> {
        (!is_success(status.into())).then_some(Self::Status(status))
    }

    /// Classifies an attempt's result as the sender records it. Returns `None` for a success.
    pub fn from_reply(reply: &v1::Reply) -> Option<Self> {
        match (reply.status, reply.failure()) {
            (0, v1::Failure::Timeout) => Some(Self::Timeout),
            (0, _) => Some(Self::Connection),
            (status, _) => Self::from_status(status as u16),
        }
    }
}

impl RetryOn {
    pub fn new(entries: &[String]) -> Result<Self, ValidationError> {
        let (mut included, mut excluded) = (Vec::new(), Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            let (rules, name) = match entry.trim().strip_prefix('!') {
                Some(name) => (&mut excluded, name),
                None => (&mut included, entry.as_str()),
            };
            let rule = name.parse().map_err(|problem| {
                ValidationError::new(
                    format!("retry_on[{index}]"),
                    format!("{} {problem}", quote_text(entry)),
                )
            })?;
            if !rules.contains(&rule) {
                rules.push(rule);
            }
        }
        if included.is_empty() {
            included = DEFAULT_RULES.into();
        }
        Ok(Self { included, excluded })
    }

    /// An exclusion takes precedence regardless of its position, and a success is never retried.
    pub fn is_retryable(&self, failure: AttemptFailure) -> bool {
        let matches_failure = |rule: &Rule| match (*rule, failure) {
            (_, AttemptFailure::Status(status)) if is_success(status.into()) => false,
            (Rule::Any, _) => true,
            (Rule::Class(class), AttemptFailure::Status(status)) => status / 100 == class,
            (rule, _) => rule == Rule::Exactly(failure),
        };
        self.included.iter().any(matches_failure) && !self.excluded.iter().any(matches_failure)
    }

    pub fn to_strings(&self) -> Vec<String> {
        let excluded = self.excluded.iter().map(|rule| format!("!{rule}"));
        self.included.iter().map(Rule::to_string).chain(excluded).collect()
    }
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(entry: &str) -> Result<Self, Self::Err> {
        let parse_digit = |byte: u8| u16::from(byte - b'0');
        match *entry.trim().to_ascii_lowercase().as_bytes() {
            [b'2', b'x', b'x'] | [b'2', b'0'..=b'9', b'0'..=b'9'] => {
                Err("is a success, which is never retried")
            }
            [class @ b'1'..=b'5', b'x', b'x'] => Ok(Self::Class(parse_digit(class))),
            [a @ b'1'..=b'5', b @ b'0'..=b'9', c @ b'0'..=b'9'] => Ok(Self::Exactly(
                AttemptFailure::Status(parse_digit(a) * 100 + parse_digit(b) * 10 + parse_digit(c)),
            )),
            ref name if name == b"timeout" => Ok(Self::Exactly(AttemptFailure::Timeout)),
            ref name if name == b"connection" => Ok(Self::Exactly(AttemptFailure::Connection)),
            ref name if name == b"any" => Ok(Self::Any),
            _ => Err("is not a status (503), a class (5xx), timeout, connection or any"),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(failure) => failure.fmt(f),
            Self::Class(class) => write!(f, "{class}xx"),
            Self::Any => f.write_str("any"),
        }
    }
}

impl fmt::Display for AttemptFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => status.fmt(f),
            Self::Timeout => f.write_str("timeout"),
            Self::Connection => f.write_str("connection"),
        }
    }
}
