//! One of the `[[cases]]` tables: a check that the user defines.

use std::time::Duration;

use hookproof_proto::{text::quote_text, time, v1};

use super::{
    content::RequestContent,
    expectation::Expectation,
    fields::{read_headers, require_positive, validate_header_names},
    provider::Provider,
    status_set::StatusSet,
    template::Template,
};
use crate::config::{
    file::{FromToml, Table, Value},
    variables::resolve_secret,
};

pub struct Case {
    pub name: String,
    /// How many of the file's events are applied to the object before `requests`.
    pub given_event_count: usize,
    pub is_simultaneous: bool,
    pub requests: Vec<CaseRequest>,
    /// How far the clock advances before each of `requests`, and then after the last.
    pub advances: Vec<Duration>,
    pub expect: Option<CaseExpectation>,
}

pub enum CaseExpectation {
    Unchanged,
    State(Expectation),
}

/// An element of `send` that has no `advance`.
pub struct CaseRequest {
    pub content: RequestContent,
    pub expected_statuses: StatusSet,
    /// Text that the response body must contain.
    pub response_text: Option<Template>,
    /// Values that the response body must have, as JSON.
    pub response_json: Option<Expectation>,
    /// Appended to the query of the URL.
    pub query: Option<Template>,
    pub event_id: Option<Template>,
    pub signed_payload: Option<Template>,
    /// The fields of the shot that cannot have a placeholder.
    pub overrides: v1::Shot,
}

impl Case {
    /// Appends the case's name to `check_names`, which must not contain it yet.
    pub(super) fn from_table(
        table: &mut Table<'_>,
        check_names: &mut Vec<String>,
        event_count: usize,
        provider: &Provider,
        has_virtual_clock: bool,
    ) -> Option<Self> {
        let name: Option<String> = table.require_value("name");
        if let Some(name) = &name {
            if name.trim().is_empty() || name.contains(',') || name.contains(char::is_control) {
                table.report_error("name", "must be one line of text with no comma");
            } else if check_names.iter().any(|other| other.eq_ignore_ascii_case(name)) {
                table.report_error(
                    "name",
                    format!("{} is the name of another check", quote_text(name)),
                );
            }
            check_names.push(name.clone());
        }
        let given_event_count = table.convert_value("given", |count: u32| {
            if count as usize > event_count {
                return Err(format!("{count} is more than the {event_count} in [[events]]"));
            }
            Ok(count as usize)
        });
        let is_simultaneous = table.get_value("together").unwrap_or(false);
        if table
            .peek_value("send")
            .is_none_or(|send| send.as_array().is_some_and(|list| list.is_empty()))
        {
            table.report_error("send", "is required, with at least one request");
        }
        let given_event_count = given_event_count.unwrap_or(0);
        let mut time_offset = given_event_count;
        let mut advances = vec![Duration::ZERO];
        let requests = table.read_tables("send", |request_table| {
            if request_table.has_key("advance") {
                let duration = read_advance(request_table, has_virtual_clock, is_simultaneous)?;
                *advances.last_mut()? += duration;
                time_offset += duration.as_secs() as usize;
                return None;
            }
            if is_simultaneous && request_table.has_key("query") {
                request_table.report_error("query", "cannot be set in a case with together");
            }
            advances.push(Duration::ZERO);
            time_offset += 1;
            CaseRequest::from_table(request_table, time_offset - 1, provider)
        });
        if advances.iter().sum::<Duration>() > time::MAX_DURATION {
            table.report_error("send", "advances the clock by more than 10 years");
        }
        let mut expect = table.get_value("expect");
        if let Some(CaseExpectation::State(expectation)) = &mut expect {
            let final_advance = advances.last()?.as_secs() as usize;
            expectation.set_time_offset((time_offset - final_advance).saturating_sub(1));
        }
        Some(Self { name: name?, given_event_count, is_simultaneous, requests, advances, expect })
    }

    pub fn sum_advances(&self) -> Duration {
        self.advances.iter().sum()
    }
}

fn read_advance(
    table: &mut Table<'_>,
    has_virtual_clock: bool,
    is_simultaneous: bool,
) -> Option<Duration> {
    if !has_virtual_clock {
        table.report_error("advance", r#"needs start and clock = "virtual" in [receiver]"#);
    } else if is_simultaneous {
        table.report_error("advance", "cannot be set in a case with together");
    } else if ["body", "body_file", "method"].iter().any(|key| table.has_key(key)) {
        table.report_error(
            "advance",
            "cannot be part of a request; make it its own element of send",
        );
    }
    table.convert_value("advance", require_positive)
}

impl CaseRequest {
    /// `time_offset` counts the given events, the earlier requests and the seconds of each earlier
    /// `advance`.
    fn from_table(table: &mut Table<'_>, time_offset: usize, provider: &Provider) -> Option<Self> {
        let method = table.convert_value("method", parse_method);
        let is_body_required = !table.has_key("method");
        let content = RequestContent::from_table(table, is_body_required);
        let expected_statuses =
            table.get_value("status").unwrap_or_else(|| provider.rules.success.clone());
        let mut response_text: Option<Template> = table.get_value("response_contains");
        let mut response_json: Option<Expectation> = table.get_value("response_json");
        let mut query: Option<Template> = table.get_value("query");
        let event_id = table.get_value("event_id");
        let mut signed_payload: Option<Template> = table.get_value("signed_payload");
        let set_headers = read_headers(table, "set_headers");
        let remove_headers = table.convert_value("remove_headers", validate_header_names);
        let overrides = v1::Shot {
            method: method.unwrap_or_default(),
            secret: table.convert_value("secret", resolve_secret),
            timestamp_offset: table.convert_value("timestamp_offset", parse_signed_duration),
            timestamp: match table.peek_value("timestamp") {
                Some(Value::Integer(_)) => {
                    table.get_value::<i64>("timestamp").map(|seconds| seconds.to_string())
                }
                _ => table.get_value("timestamp"),
            },
            remove_headers: remove_headers.unwrap_or_default(),
            abandon: table.get_value("abandon").unwrap_or(false),
            ..Default::default()
        };
        let mut content = content?;
        content.headers.extend(set_headers);
        content.complete_headers(provider, time_offset);
        for template in [&mut response_text, &mut query, &mut signed_payload].into_iter().flatten()
        {
            template.set_time_offset(time_offset);
        }
        if let Some(expectation) = &mut response_json {
            expectation.set_time_offset(time_offset);
        }
        if overrides.abandon && (response_text.is_some() || response_json.is_some()) {
            table.report_error("abandon", "cannot be set with an expected response body");
        }
        Some(Self {
            content,
            expected_statuses,
            response_text,
            response_json,
            query,
            event_id,
            signed_payload,
            overrides,
        })
    }
}

fn parse_method(text: String) -> Result<String, &'static str> {
    let method = text.trim().to_ascii_uppercase();
    match http::Method::from_bytes(method.as_bytes()) {
        Ok(_) => Ok(method),
        Err(_) => Err("is not an HTTP method, such as GET"),
    }
}

fn parse_signed_duration(text: String) -> Result<prost_types::Duration, String> {
    let text = text.trim();
    let magnitude = time::to_proto(time::parse(text.trim_start_matches(['-', '+']))?);
    if text.starts_with('-') {
        return Ok(prost_types::Duration { seconds: -magnitude.seconds, nanos: -magnitude.nanos });
    }
    Ok(magnitude)
}

impl FromToml for CaseExpectation {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        match value.as_str() {
            Some(text) if text.trim().eq_ignore_ascii_case("unchanged") => Ok(Self::Unchanged),
            Some(_) => Expectation::from_toml(value).map(Self::State).map_err(|_| {
                r#"must be "unchanged", "absent", or a table such as { "/emails" = 1 }"#.into()
            }),
            None => Expectation::from_toml(value).map(Self::State),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_negative_duration_negates_both_seconds_and_nanoseconds() {
        for (text, seconds, nanos) in [("-1500ms", -1, -500_000_000), (" +2m", 120, 0)] {
            assert_eq!(
                parse_signed_duration(text.into()),
                Ok(prost_types::Duration { seconds, nanos })
            );
        }
    }
}
