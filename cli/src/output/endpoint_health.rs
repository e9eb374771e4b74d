//! Formats an endpoint's health, for `hookproof endpoint get` and `list`.

use hookproof_proto::{
    text::format_count,
    to_json,
    v1::{self, endpoint_health::BreakerState},
};

use super::format::{format_detailed_reply, format_timestamp};

/// Returns the JSON of `endpoint`, with `health` as one more field.
pub fn to_json_with_health(
    endpoint: &v1::Endpoint,
    health: &v1::EndpointHealth,
) -> serde_json::Value {
    let mut json = to_json(endpoint);
    json["health"] = to_json(health);
    json
}

pub fn format_success_rate(health: &v1::EndpointHealth) -> String {
    health.success_rate.map_or("-".into(), |rate| format!("{:.0}%", rate * 100.0))
}

pub fn format_breaker(health: &v1::EndpointHealth) -> &'static str {
    match health.breaker() {
        BreakerState::Open => "open",
        BreakerState::PartlyOpen => "open for some event types",
        BreakerState::Closed => "closed",
        BreakerState::Unspecified => "-",
    }
}

/// Returns the name and value of each row that applies.
pub fn list_health_rows(health: &v1::EndpointHealth) -> Vec<(&'static str, String)> {
    let success_rate = match health.recent_attempts {
        0 => "no attempts yet".into(),
        count => format!(
            "{} of the last {}",
            format_success_rate(health),
            format_count(count, "attempt")
        ),
    };
    let mut rows = vec![
        ("success rate", success_rate),
        ("backlog", health.backlog.to_string()),
        ("breaker", format_breaker(health).into()),
    ];
    if health.last_error.is_some() {
        let time = format_timestamp(health.last_error_time);
        rows.push((
            "last error",
            format!("{time}  {}", format_detailed_reply(health.last_error.as_ref())),
        ));
    }
    for (name, time) in
        [("failing since", health.failing_since_time), ("paused until", health.paused_until_time)]
    {
        rows.extend(time.is_some().then(|| (name, format_timestamp(time))));
    }
    rows
}
