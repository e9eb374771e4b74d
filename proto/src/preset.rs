//! The retry policies of providers that document theirs.

use std::borrow::Cow;

use crate::{error::ValidationError, text::quote_text, time, v1};

const NAMES: &str = "svix, standard-webhooks, github, slack or paddle";

impl v1::RetryPolicy {
    /// Returns the policy with `preset` cleared and the preset's values in the fields that are
    /// unset. Waits in another form replace the preset's. Call it before testing whether a field is set.
    pub fn expand_preset(&self) -> Result<Cow<'_, Self>, ValidationError> {
        let Some(name) = &self.preset else { return Ok(Cow::Borrowed(self)) };
        let mut preset =
            get_preset(name).map_err(|problem| ValidationError::new("preset", problem))?;
        let policy = self.clone();
        let has_formula =
            policy.base_delay.is_some() || policy.multiplier.is_some() || policy.exponent.is_some();
        let has_list = !policy.schedule.is_empty() || !policy.windows.is_empty();
        if has_formula || has_list {
            preset.schedule.clear();
        }
        preset.base_delay.take_if(|_| has_list);
        preset.multiplier.take_if(|_| has_list || policy.exponent.is_some());
        preset.max_attempts.take_if(|_| policy.unlimited_attempts);
        Ok(Cow::Owned(Self {
            preset: None,
            max_attempts: policy.max_attempts.or(preset.max_attempts),
            base_delay: policy.base_delay.or(preset.base_delay),
            multiplier: policy.multiplier.or(preset.multiplier),
            schedule: if policy.schedule.is_empty() { preset.schedule } else { policy.schedule },
            retry_on: if policy.retry_on.is_empty() { preset.retry_on } else { policy.retry_on },
            attempt_timeout: policy.attempt_timeout.or(preset.attempt_timeout),
            ..policy
        }))
    }
}

pub fn get_preset(name: &str) -> Result<v1::RetryPolicy, String> {
    let parse_duration =
        |text: &str| time::to_proto(time::parse(text).expect("the table below is valid"));
    let build_policy = |schedule: &str, retry_on: &str, timeout| v1::RetryPolicy {
        schedule: schedule.split_whitespace().map(parse_duration).collect(),
        retry_on: retry_on.split_whitespace().map(Into::into).collect(),
        attempt_timeout: Some(parse_duration(timeout)),
        ..Default::default()
    };
    Ok(match name.trim().to_ascii_lowercase().replace(['_', ' '], "-").as_str() {
        "svix" => build_policy("5s 5m 30m 2h 5h 10h 10h", "any", "15s"),
        "standard-webhooks" => build_policy("5s 5m 30m 2h 5h 10h 14h 20h 24h", "any !410", "15s"),
        "slack" => build_policy("0s 1m 5m", "any", "3s"),
        "github" => v1::RetryPolicy { max_attempts: Some(1), ..build_policy("", "", "10s") },
        "paddle" => v1::RetryPolicy {
            max_attempts: Some(61),
            base_delay: Some(parse_duration("1m")),
            multiplier: Some(1.1),
            ..build_policy("", "any", "5s")
        },
        provider @ ("stripe" | "shopify") => {
            return Err(format!(
                "{provider} does not document its waits, so it has no preset; write them out as \
                 schedule or windows, or choose {NAMES}"
            ));
        }
        _ => return Err(format!("{} is not {NAMES}", quote_text(name))),
    })
}
