//! Compares the fields that a request sets with the policy of the followed sender's delivery.

use std::time::Duration;

use hookproof_proto::{
    FindingRule, Policy, ValidationError,
    retry_on::{AttemptFailure, RetryOn},
    time, to_json, v1,
};
use serde_json::Value;

use crate::evaluator::WHOLE_RUN;

/// The fields that say nothing about the number of attempts or the waits between them.
const SUPPLEMENTARY_FIELDS: [&str; 6] = [
    "retry_on",
    "retry_after",
    "max_retry_after",
    "retry_after_on",
    "retry_after_jitter",
    "attempt_timeout",
];

const MAX_COMPARED_ATTEMPTS: u32 = 100;
const ROUNDING_MARGIN: Duration = Duration::from_millis(1);

/// A policy of which only the set fields matter.
pub struct ExpectedPolicy(v1::RetryPolicy);

/// Whether `policy` sets some fields, and only supplementary ones. Its author cannot mean the
/// default schedule, which lasts for over a day.
pub fn is_partial_policy(policy: &v1::RetryPolicy) -> bool {
    let fields = to_fields(policy);
    !fields.is_empty() && fields.keys().all(|name| SUPPLEMENTARY_FIELDS.contains(&name.as_str()))
}

impl ExpectedPolicy {
    /// The fields are not validated as a whole, because one can depend on an omitted one.
    pub fn new(policy: &v1::RetryPolicy) -> Result<Self, ValidationError> {
        let has_preset = policy.preset.is_some();
        let mut policy = policy.expand_preset()?.into_owned();
        // A preset's schedule implies its number of attempts.
        if has_preset && !policy.unlimited_attempts && !policy.schedule.is_empty() {
            policy.max_attempts.get_or_insert(policy.schedule.len() as u32 + 1);
        }
        RetryOn::new(&policy.retry_on)?;
        policy.retry_after_on.sort_unstable();
        policy.retry_after_on.dedup();
        if let Some(Value::String(cause)) = to_json(&policy).get("error") {
            return Err(ValidationError::new("", cause.clone()));
        }
        Ok(Self(policy))
    }

    /// Returns one finding for each field that has another value in `actual`.
    pub fn list_mismatches(&self, actual: &Policy) -> Vec<v1::Finding> {
        let mut actual_proto = actual.to_proto();
        actual_proto.set_max_age_mode(actual.max_age_mode);
        let actual_fields = to_fields(&actual_proto);
        let mut findings = Vec::new();
        for (name, expected) in to_fields(&self.0) {
            let actual_value = actual_fields.get(&name);
            let is_equal = match name.as_str() {
                "retry_on" => RetryOn::new(&self.0.retry_on)
                    .is_ok_and(|expected| has_same_failures(&expected, &actual.retry_on)),
                "delay_offset" if actual_value.is_none() => expected == "0s",
                _ => actual_value == Some(&expected),
            };
            if !is_equal {
                let message = format!(
                    "expected {name} to be {}, but the delivery's is {}",
                    format_value(&name, &expected),
                    actual_value.map_or("unset".into(), |value| format_value(&name, value))
                );
                findings.push(v1::Finding::new(FindingRule::PolicyMismatch, WHOLE_RUN, message));
            }
        }
        findings
    }
}

/// Returns how the retries that `actual` plans differ from those that `declared` allows. The two
/// can spell the same waits differently, such as a formula and a list of windows.
pub fn list_plan_mismatches(declared: &Policy, actual: &Policy) -> Vec<v1::Finding> {
    let mut differences = Vec::new();
    if declared.max_attempts != actual.max_attempts {
        differences.push("number of attempts".to_owned());
    }
    let last_attempt = declared.max_attempts.min(actual.max_attempts).min(MAX_COMPARED_ATTEMPTS);
    let is_wait_allowed = |attempt: &u32| {
        let [allowed, planned] = [declared, actual].map(|policy| {
            let window = policy.compute_window(*attempt, None);
            (policy.scale_delay(window.min), policy.scale_delay(window.max))
        });
        allowed.0 <= planned.0 + ROUNDING_MARGIN && planned.1 <= allowed.1 + ROUNDING_MARGIN
    };
    if let Some(attempt) = (1..last_attempt).find(|attempt| !is_wait_allowed(attempt)) {
        differences.push(format!("wait after attempt {attempt}"));
    }
    if !has_same_failures(&declared.retry_on, &actual.retry_on) {
        differences.push("retry_on".into());
    }
    let to_finding = |difference| {
        let message = format!(
            "the delivery's {difference} differs from the contract's; its policy is: {actual}"
        );
        v1::Finding::new(FindingRule::PolicyMismatch, WHOLE_RUN, message)
    };
    differences.into_iter().map(to_finding).collect()
}

/// Returns the fields that are set. Reflection makes this cover a field that is added later.
fn to_fields(policy: &v1::RetryPolicy) -> serde_json::Map<String, Value> {
    match to_json(policy) {
        Value::Object(fields) => fields,
        _ => serde_json::Map::new(),
    }
}

/// Two lists are equal if they retry the same failures, however they spell them.
fn has_same_failures(left: &RetryOn, right: &RetryOn) -> bool {
    let statuses = (100..600).filter_map(AttemptFailure::from_status);
    let mut failures = statuses.chain([AttemptFailure::Timeout, AttemptFailure::Connection]);
    failures.all(|failure| left.is_retryable(failure) == right.is_retryable(failure))
}

/// Formats the JSON `value` of the field `name` as a contract file spells it.
fn format_value(name: &str, value: &Value) -> String {
    match value {
        Value::String(text) => match text.strip_prefix(&format!("{}_", name.to_uppercase())) {
            Some(keyword) => keyword.to_lowercase(),
            None if text.ends_with('s') => time::parse(text).map_or(text.clone(), time::format),
            None => text.clone(),
        },
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| format_value(name, item)).collect();
            format!("[{}]", items.join(", "))
        }
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_messages(expected: v1::RetryPolicy) -> Vec<String> {
        let actual = v1::RetryPolicy {
            base_delay: Some(time::to_proto(Duration::from_millis(100))),
            retry_on: vec!["5xx".into(), "429".into()],
            retry_after_on: vec![429, 503],
            ..Default::default()
        };
        let expected = ExpectedPolicy::new(&expected).unwrap();
        let findings = expected.list_mismatches(&Policy::new(&actual).unwrap());
        findings.into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn defaults_and_other_spellings_are_equal() {
        let expected = v1::RetryPolicy {
            max_attempts: Some(10),
            retry_on: vec!["429".into(), "503".into(), "5XX".into()],
            retry_after: v1::RetryAfter::AtLeast.into(),
            retry_after_on: vec![503, 429],
            jitter: v1::Jitter::None.into(),
            max_age_mode: v1::MaxAgeMode::Planned.into(),
            ..Default::default()
        };
        assert_eq!(list_messages(expected), [""; 0]);
    }

    #[test]
    fn each_different_field_is_a_finding() {
        let expected = v1::RetryPolicy {
            base_delay: Some(time::to_proto(Duration::from_secs(60))),
            jitter_ratio: Some(0.2),
            retry_on: vec!["5xx".into()],
            retry_after: v1::RetryAfter::Replace.into(),
            ..Default::default()
        };
        assert_eq!(
            list_messages(expected),
            [
                "expected base_delay to be 1m, but the delivery's is 100ms",
                "expected jitter_ratio to be 0.2, but the delivery's is unset",
                "expected retry_on to be [5xx], but the delivery's is [5xx, 429]",
                "expected retry_after to be replace, but the delivery's is at_least",
            ]
        );
    }

    #[test]
    fn preset_implies_its_number_of_attempts() {
        let preset = v1::RetryPolicy { preset: Some("svix".into()), ..Default::default() };
        let count_mismatches = |max_attempts| {
            let actual = Policy::new(&v1::RetryPolicy { max_attempts, ..preset.clone() }).unwrap();
            ExpectedPolicy::new(&preset).unwrap().list_mismatches(&actual).len()
        };
        assert_eq!([None, Some(2)].map(count_mismatches), [0, 1]);
    }

    #[test]
    fn policy_is_partial_only_without_attempts_and_waits() {
        let partial = v1::RetryPolicy { retry_on: vec!["5xx".into()], ..Default::default() };
        assert!(is_partial_policy(&partial));
        assert!(!is_partial_policy(&v1::RetryPolicy::default()));
        assert!(!is_partial_policy(&v1::RetryPolicy { max_attempts: Some(2), ..partial.clone() }));
        assert!(!is_partial_policy(&v1::RetryPolicy { preset: Some("svix".into()), ..partial }));
    }
}
