//! Classifies the receiver's responses. Status 0 means that a request got no response.

use std::{
    fmt::{self, Display},
    time::Duration,
};

use hookproof_proto::{
    retry_after, time,
    v1::{self, Failure},
};
use hookproof_runtime::virtual_time::get_wall_time;

use super::{
    error::CheckError,
    file::DeliveryRules,
    profile::{Redelivery, find_profile},
    request::Request,
};

const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);
const RECEIVER_DOWN_ADVICE: &str = "the receiver went down with this request in flight; look in \
    its log for an uncaught error. A request of an interrupted check may be the cause, which \
    --only or receiver.start would show";
const SUCCESS_STATUS_ADVICE: &str = "respond with the expected status. If your provider accepts \
    this one, add it to provider.success";

pub fn is_client_error(status: u32) -> bool {
    (400..500).contains(&status)
}

/// Whether the receiver examined the request and rejected it. A 429 is sent before examination.
pub fn is_rejection(status: u32) -> bool {
    is_client_error(status) && status != 429
}

/// Whether the failure is transient, so that the same request may succeed later.
pub fn is_retryable(status: u32) -> bool {
    matches!(status, 0 | 408 | 409 | 425 | 429 | 500..)
}

pub struct Response {
    pub reply: v1::Reply,
    pub duration: Duration,
    /// Whether a later attempt of the same request could not connect.
    pub is_receiver_down: bool,
    /// The index of its request in the check's `ExchangeLog`.
    pub exchange_index: Option<usize>,
    rules: DeliveryRules,
}

impl From<v1::fire_response::Result> for Response {
    fn from(result: v1::fire_response::Result) -> Self {
        Self {
            reply: result.reply.unwrap_or_default(),
            duration: time::from_proto_or_zero(result.duration),
            is_receiver_down: false,
            exchange_index: None,
            rules: find_profile("").into(),
        }
    }
}

impl Response {
    /// Replaces the generic rules with those of the file's provider.
    #[must_use]
    pub fn with_rules(self, rules: &DeliveryRules) -> Self {
        Self { rules: rules.clone(), ..self }
    }

    /// Whether the provider counts the delivery as successful.
    pub fn is_acknowledged(&self) -> bool {
        self.rules.success.contains_status(self.get_status())
    }

    /// Whether the provider would deliver the event again by itself.
    pub fn causes_redelivery(&self) -> bool {
        let status = self.get_status();
        let is_covered = match self.rules.redelivery {
            Redelivery::Never => false,
            Redelivery::TransientFailure => is_retryable(status),
            Redelivery::AnyFailure => true,
        };
        let has_no_retry_header = self.rules.no_retry_header.as_ref().is_some_and(|name| {
            self.reply.headers.iter().any(|header| header.name.eq_ignore_ascii_case(name))
        });
        is_covered
            && !self.is_acknowledged()
            && !has_no_retry_header
            && !self.rules.no_retry_statuses.contains_status(status)
    }

    pub fn get_status(&self) -> u32 {
        self.reply.status
    }

    /// Returns the Retry-After delay, at most `MAX_RETRY_AFTER`, or zero if there is none.
    pub fn get_retry_after(&self) -> Duration {
        let delay = retry_after::parse_headers(&self.reply.headers, get_wall_time());
        delay.unwrap_or_default().min(MAX_RETRY_AFTER)
    }

    /// Fails unless this response acknowledges `request`.
    pub fn expect_success(&self, request: &Request) -> Result<(), CheckError> {
        if self.is_acknowledged() {
            return Ok(());
        }
        let success = &self.rules.success;
        let is_other_2xx = (200..300).contains(&self.get_status());
        let expected = match self.rules.redelivery {
            _ if is_other_2xx => {
                format!("{success}; the provider counts any other status as a failure")
            }
            _ if self.causes_redelivery() => format!("{success}, at the latest on a redelivery"),
            Redelivery::TransientFailure if !is_retryable(self.get_status()) => {
                format!("{success}, or 409, 429 or 5xx to request a redelivery")
            }
            _ => format!("{success}; the provider does not redeliver after this response"),
        };
        let failure = self.to_failure(request, expected);
        Err(if is_other_2xx { failure.with_advice(SUCCESS_STATUS_ADVICE) } else { failure })
    }

    /// Returns the failure that `request` got this response instead of `expected`.
    pub fn to_failure(&self, request: &Request, expected: impl Display) -> CheckError {
        let problem = match self.get_status() {
            0 => format!("{} got no response", request.label),
            status => format!("{} was answered {status}", request.label),
        };
        let failure =
            CheckError::new_failure(problem, expected, self).with_exchange(self.exchange_index);
        if self.is_receiver_down { failure.with_advice(RECEIVER_DOWN_ADVICE) } else { failure }
    }
}

/// Writes the status, or why there is none.
impl Display for Response {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.get_status(), self.reply.failure()) {
            (0, Failure::Unspecified) => formatter.write_str("response not read"),
            (0, Failure::Connect) => formatter.write_str("no connection"),
            (0, Failure::Timeout) => formatter.write_str("no response within the timeout"),
            (0, _) => formatter.write_str("connection closed with no response"),
            (status, _) => status.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_classified_as_rejection_retryable_or_both() {
        for (status, expected) in [
            (0, (false, true)),
            (200, (false, false)),
            (302, (false, false)),
            (401, (true, false)),
            (409, (true, true)),
            (429, (false, true)),
            (500, (false, true)),
        ] {
            assert_eq!((is_rejection(status), is_retryable(status)), expected, "{status}");
        }
    }

    #[test]
    fn retry_after_is_capped_and_defaults_to_zero() {
        for (value, expected_seconds) in [("2", 2), ("3600", 30), ("soon", 0)] {
            let headers = vec![v1::Header {
                name: "retry-after".into(),
                value: value.into(),
                ..Default::default()
            }];
            let reply = Some(v1::Reply { headers, ..Default::default() });
            let response = Response::from(v1::fire_response::Result { reply, duration: None });
            assert_eq!(response.get_retry_after(), Duration::from_secs(expected_seconds));
        }
    }
}
