//! Durations on the wire and in text.

use std::time::{Duration, SystemTime};

use crate::{error::ValidationError, text::quote_text};

/// No duration in the API is longer, so sums of them cannot overflow a clock.
pub const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Rejects a duration that is negative, malformed or longer than [`MAX_DURATION`].
pub fn from_proto(field: &str, value: prost_types::Duration) -> Result<Duration, ValidationError> {
    let seconds = value.seconds as f64 + f64::from(value.nanos) / 1e9;
    match (u64::try_from(value.seconds), u32::try_from(value.nanos)) {
        (Ok(whole_seconds), Ok(nanos @ 0..1_000_000_000))
            if Duration::new(whole_seconds, nanos) <= MAX_DURATION =>
        {
            Ok(Duration::new(whole_seconds, nanos))
        }
        _ => Err(ValidationError::new(field, format!("{seconds}s is not between 0 and 10 years"))),
    }
}

pub fn from_optional_proto(
    field: &str,
    value: Option<prost_types::Duration>,
) -> Result<Option<Duration>, ValidationError> {
    value.map(|value| from_proto(field, value)).transpose()
}

/// Converts a timeout or tolerance. Zero is rejected, and never means "no limit".
pub fn from_positive_proto_or(
    field: &str,
    value: Option<prost_types::Duration>,
    default: Duration,
) -> Result<Duration, ValidationError> {
    match from_optional_proto(field, value)? {
        Some(Duration::ZERO) => Err(ValidationError::new(
            field,
            format!("0s is not above zero; leave it unset for {}", format(default)),
        )),
        value => Ok(value.unwrap_or(default)),
    }
}

pub fn to_proto(duration: Duration) -> prost_types::Duration {
    prost_types::Duration {
        seconds: duration.as_secs().try_into().unwrap_or(i64::MAX),
        nanos: duration.subsec_nanos() as i32,
    }
}

/// Converts a duration that a daemon produced, and so needs no validation. Unset becomes zero.
pub fn from_proto_or_zero(value: Option<prost_types::Duration>) -> Duration {
    value.and_then(|value| value.try_into().ok()).unwrap_or_default()
}

/// Returns `duration * factor`, limited to [`MAX_DURATION`].
pub fn multiply_saturating(duration: Duration, factor: f64) -> Duration {
    if duration.is_zero() {
        return duration;
    }
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor)
        .map_or(MAX_DURATION, |product| product.min(MAX_DURATION))
}

/// Parses `1.5s`, `1500 ms`, `2H` or `1h 30m`. `M` is minutes, like `m`.
pub fn parse(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(&text.trim().to_lowercase()).map_err(|_| {
        format!(
            "{} is not a duration; give a number and a unit, as in 100ms, 1.5s or 2h",
            quote_text(text)
        )
    })?;
    if duration > MAX_DURATION {
        return Err(format!("{} is longer than 10 years", quote_text(text)));
    }
    Ok(duration)
}

/// Formats a duration with the precision that a report needs: `101.3ms`, `1.5s`, `2h 30m`.
pub fn format(duration: Duration) -> String {
    let seconds = duration.as_secs_f64();
    if seconds < 1.0 {
        format!("{}ms", (seconds * 10_000.0).round() / 10.0)
    } else if seconds < 60.0 {
        format!("{}s", (seconds * 1000.0).round() / 1000.0)
    } else {
        humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
    }
}

/// Parses a time in UTC, with or without seconds, a date in UTC, or a duration before `now`.
pub fn parse_point(text: &str, now: SystemTime) -> Result<SystemTime, &'static str> {
    if let Ok(age) = parse(text) {
        return Ok(now - age);
    }
    let text = text.trim();
    humantime::parse_rfc3339_weak(text)
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{}:00", text.trim_end_matches('Z'))))
        .or_else(|_| humantime::parse_rfc3339(&format!("{text}T00:00:00Z")))
        .map_err(|_| "give a time in UTC such as 2030-01-31T12:00:00Z, or a duration such as 2h")
}
