//! Builders for the API's messages.

use std::time::Duration;

use bytes::Bytes;
use hookproof_proto::{time::to_proto, v1};

/// A retry policy. Unset fields have the defaults that [`v1::RetryPolicy`] documents.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Retry(pub v1::RetryPolicy);

impl Retry {
    /// Creates a policy with `max_attempts` attempts, including the first.
    pub fn attempts(max_attempts: u32) -> Self {
        Self::default().max_attempts(max_attempts)
    }

    /// Starts from a provider's documented policy, such as `"svix"`. Other methods override its
    /// fields. The daemon that receives the policy rejects an unknown `name`.
    ///
    /// ```
    /// # use hookproof::{Hookproof, Retry};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> hookproof::Result {
    /// let hookproof = Hookproof::start().await?;
    /// let inbox = hookproof.inbox([400]).await?;
    /// // Unlike the default policy, this preset retries a 400.
    /// let retry = Retry::preset("slack").max_attempts(2);
    /// let delivery = hookproof.send(&inbox, "{}").retry(retry).await?;
    /// assert_eq!(delivery.ended().await?.attempts.len(), 2);
    /// # Ok(())
    /// # }
    /// ```
    pub fn preset(name: impl Into<String>) -> Self {
        Self(v1::RetryPolicy { preset: Some(name.into()), ..Default::default() })
    }

    /// Creates a policy with one retry after each of `waits`.
    pub fn schedule(waits: impl IntoIterator<Item = Duration>) -> Self {
        Self(v1::RetryPolicy {
            schedule: waits.into_iter().map(to_proto).collect(),
            ..Default::default()
        })
    }

    /// Sets the number of attempts, including the first.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self(v1::RetryPolicy { max_attempts: Some(max_attempts), ..self.0 })
    }

    /// Sets the first wait, and the factor by which each later wait grows.
    pub fn backoff(self, base_delay: Duration, multiplier: f64) -> Self {
        Self(v1::RetryPolicy {
            base_delay: Some(to_proto(base_delay)),
            multiplier: Some(multiplier),
            ..self.0
        })
    }

    /// Removes the limit on attempts. Hookproof's sender then requires [`Self::max_age`].
    pub fn unlimited_attempts(self) -> Self {
        Self(v1::RetryPolicy { max_attempts: None, unlimited_attempts: true, ..self.0 })
    }

    /// Ends a run `max_age` after its first attempt, as `mode` defines.
    pub fn max_age(self, max_age: Duration, mode: v1::MaxAgeMode) -> Self {
        Self(v1::RetryPolicy {
            max_age: Some(to_proto(max_age)),
            max_age_mode: mode.into(),
            ..self.0
        })
    }

    /// Sets the wait after failed attempt n to `base_delay * n^exponent + delay_offset`.
    pub fn polynomial(self, base_delay: Duration, exponent: f64, delay_offset: Duration) -> Self {
        Self(v1::RetryPolicy {
            base_delay: Some(to_proto(base_delay)),
            exponent: Some(exponent),
            delay_offset: Some(to_proto(delay_offset)),
            ..self.0
        })
    }

    /// Makes [`Self::polynomial`] raise n - 1 to its exponent, in place of n.
    pub fn count_from_zero(self) -> Self {
        Self(v1::RetryPolicy { count_from_zero: true, ..self.0 })
    }

    /// Sets the maximum wait.
    pub fn max_delay(self, max_delay: Duration) -> Self {
        Self(v1::RetryPolicy { max_delay: Some(to_proto(max_delay)), ..self.0 })
    }

    /// Randomises each wait by up to `ratio` in either direction: 0.2 is 20%.
    pub fn jitter_ratio(self, ratio: f64) -> Self {
        Self(v1::RetryPolicy { jitter_ratio: Some(ratio), ..self.0 })
    }

    /// Sets the kind of jitter.
    pub fn jitter(self, kind: v1::Jitter) -> Self {
        Self(v1::RetryPolicy { jitter: kind.into(), ..self.0 })
    }

    /// Adds up to `amount` to each wait.
    pub fn jitter_amount(self, amount: Duration) -> Self {
        Self(v1::RetryPolicy { jitter_amount: Some(to_proto(amount)), ..self.0 })
    }

    /// Multiplies [`Self::jitter_amount`] by the number of the failed attempt.
    pub fn jitter_amount_grows(self) -> Self {
        Self(v1::RetryPolicy { jitter_amount_grows: true, ..self.0 })
    }

    /// Sets the effect of a Retry-After header.
    pub fn retry_after(self, mode: v1::RetryAfter) -> Self {
        Self(v1::RetryPolicy { retry_after: mode.into(), ..self.0 })
    }

    /// Applies Retry-After on these statuses only.
    pub fn retry_after_on(self, statuses: impl IntoIterator<Item = u16>) -> Self {
        Self(v1::RetryPolicy {
            retry_after_on: statuses.into_iter().map(u32::from).collect(),
            ..self.0
        })
    }

    /// Applies jitter to Retry-After too.
    pub fn retry_after_jitter(self) -> Self {
        Self(v1::RetryPolicy { retry_after_jitter: true, ..self.0 })
    }

    /// Repeats an attempt once, immediately and uncounted, after a lost connection.
    pub fn instant_retry_on_reset(self) -> Self {
        Self(v1::RetryPolicy { instant_retry_on_reset: true, ..self.0 })
    }

    /// Declares that the sender under test follows redirects. Hookproof's sender refuses this.
    pub fn follow_redirects(self) -> Self {
        Self(v1::RetryPolicy { follow_redirects: true, ..self.0 })
    }

    /// Sets the failures that are retried, such as `["429", "5xx", "timeout"]`.
    pub fn retry_on(self, failures: impl IntoIterator<Item = impl ToString>) -> Self {
        Self(v1::RetryPolicy {
            retry_on: failures.into_iter().map(|failure| failure.to_string()).collect(),
            ..self.0
        })
    }

    /// Sets the timeout of each attempt.
    pub fn attempt_timeout(self, timeout: Duration) -> Self {
        Self(v1::RetryPolicy { attempt_timeout: Some(to_proto(timeout)), ..self.0 })
    }

    /// Divides every wait by `scale`, so that a schedule of days runs in seconds.
    pub fn time_scale(self, scale: f64) -> Self {
        Self(v1::RetryPolicy { time_scale: Some(scale), ..self.0 })
    }
}

impl From<Retry> for v1::RetryPolicy {
    fn from(retry: Retry) -> Self {
        retry.0
    }
}

/// An inbox's response to one attempt. A status or [`v1::Fault`] converts into one.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Step(pub v1::Step);

impl Step {
    /// Responds with `status`.
    pub fn status(status: u16) -> Self {
        Self(v1::Step { status: status.into(), ..Default::default() })
    }

    /// Forwards the request to the inbox's real receiver, and returns that receiver's response.
    pub fn forward() -> Self {
        Self(v1::Step { forward: true, ..Default::default() })
    }

    /// Injects `fault` into the response.
    pub fn fault(self, fault: v1::Fault) -> Self {
        Self(v1::Step { fault: fault.into(), ..self.0 })
    }

    /// Sends Retry-After in seconds.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self(v1::Step { retry_after: Some(to_proto(wait)), ..self.0 })
    }

    /// Sends Retry-After as an HTTP date that is `wait` from now.
    pub fn retry_after_date(self, wait: Duration) -> Self {
        Self(v1::Step { retry_after_as_date: true, ..self.retry_after(wait).0 })
    }

    /// Delays the response.
    pub fn delay(self, delay: Duration) -> Self {
        Self(v1::Step { delay: Some(to_proto(delay)), ..self.0 })
    }

    /// Holds the request until `Inbox::release` is called with `name`.
    pub fn barrier(self, name: impl Into<String>) -> Self {
        Self(v1::Step { barrier: name.into(), ..self.0 })
    }

    /// Uses this step for `times` consecutive attempts.
    pub fn times(self, times: u32) -> Self {
        Self(v1::Step { times, ..self.0 })
    }
}

impl From<u16> for Step {
    fn from(status: u16) -> Self {
        Self::status(status)
    }
}

impl From<v1::Fault> for Step {
    fn from(fault: v1::Fault) -> Self {
        Self::default().fault(fault)
    }
}

impl From<v1::Step> for Step {
    fn from(step: v1::Step) -> Self {
        Self(step)
    }
}

pub(super) fn build_script(steps: impl IntoIterator<Item = impl Into<Step>>) -> Vec<v1::Step> {
    steps.into_iter().map(|step| step.into().0).collect()
}

/// Builds the signing for a `scheme` such as `"stripe"`, with one `secret`.
pub fn signing(scheme: &str, secret: &str) -> v1::Signing {
    v1::Signing { scheme: scheme.into(), secrets: vec![secret.into()], ..Default::default() }
}

/// Builds a valid request for `Hookproof::fire`. Set its other fields to make it invalid.
pub fn shot(event_id: &str, payload: impl Into<Bytes>) -> v1::Shot {
    v1::Shot { event_id: event_id.into(), payload: payload.into(), ..Default::default() }
}
