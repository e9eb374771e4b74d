//! The `Retry-After` header.

use std::time::{Duration, SystemTime};

use crate::{time::MAX_DURATION, v1};

/// The response headers that `parse_headers` reads.
pub const HEADER_NAMES: [&str; 2] = ["retry-after", "date"];

/// Returns the delay that a response with these `headers` requests, or `None` if it has no valid
/// Retry-After.
///
/// A date is on the receiver's clock, so it is counted from the response's `Date`. It is counted
/// from `now` only if that header is missing or malformed.
pub fn parse_headers(headers: &[v1::Header], now: SystemTime) -> Option<Duration> {
    let [retry_after, date] =
        HEADER_NAMES.map(|name| headers.iter().find(|header| header.name == name));
    parse(&retry_after?.value, date.and_then(|date| parse_date(&date.value)).unwrap_or(now))
}

/// Returns the delay that `value` requests, counted from `now`, or `None` if it is malformed.
///
/// Accepts the three HTTP date formats, and seconds. Seconds may have a fraction, because real
/// servers send one.
pub fn parse(value: &str, now: SystemTime) -> Option<Duration> {
    let value = value.trim();
    let delay = if value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        Duration::try_from_secs_f64(value.parse().ok()?).unwrap_or(MAX_DURATION)
    } else {
        parse_date(value)?.duration_since(now).unwrap_or_default()
    };
    Some(delay.min(MAX_DURATION))
}

/// Parses a date in any of the three HTTP formats.
pub fn parse_date(value: &str) -> Option<SystemTime> {
    // HTTP allows a leap second, which httpdate rejects.
    let leap_second = Duration::from_secs(value.contains(":60 ").into());
    Some(httpdate::parse_http_date(&value.replace(":60 ", ":59 ")).ok()? + leap_second)
}
