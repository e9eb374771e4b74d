//! Assertions on the content and the number of an inbox's events.

use std::time::Duration;

use bytes::Bytes;
use hookproof_proto::{time::to_proto, v1};
use hookproof_runtime::Connection;

use super::error::{CallFuture, Result};

/// Conditions on a request, all of which must hold. The default matches every request.
///
/// The JSON methods take JSON text, or a `serde_json::Value`.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Matcher(pub v1::RequestMatcher);

impl Matcher {
    /// Creates a matcher with no conditions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requires this HTTP method.
    pub fn method(self, method: &str) -> Self {
        Self(v1::RequestMatcher { method: method.into(), ..self.0 })
    }

    /// Requires this path below the inbox's URL, such as `"/orders"`.
    pub fn path(self, path: &str) -> Self {
        Self(v1::RequestMatcher { path: path.into(), ..self.0 })
    }

    /// Requires the header `name`, in any letter case, to have `value`.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.0.headers.insert(name.into(), value.into());
        self
    }

    /// Requires the header `name`, with any value.
    pub fn present_header(mut self, name: &str) -> Self {
        self.0.present_headers.push(name.into());
        self
    }

    /// Forbids the header `name`.
    pub fn absent_header(mut self, name: &str) -> Self {
        self.0.absent_headers.push(name.into());
        self
    }

    /// Requires exactly these bytes.
    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self(v1::RequestMatcher { body: Some(body.into()), ..self.0 })
    }

    /// Requires equal JSON, with its keys in any order.
    pub fn json(self, json: impl ToString) -> Self {
        Self(v1::RequestMatcher { json: json.to_string(), ..self.0 })
    }

    /// Like [`Self::json`], but an object in the body may have further keys.
    pub fn json_subset(self, json: impl ToString) -> Self {
        Self(v1::RequestMatcher { json_subset: json.to_string(), ..self.0 })
    }

    /// Requires JSON that satisfies `schema`, which cannot refer to another document.
    pub fn json_schema(self, schema: impl ToString) -> Self {
        Self(v1::RequestMatcher { json_schema: schema.to_string(), ..self.0 })
    }
}

/// A request to the verifier. Await it for the verdict, or call one of its assertions.
#[must_use = "await it, or call an assertion"]
pub struct MatchEvents {
    verifier: Connection,
    request: v1::MatchEventsRequest,
}

impl MatchEvents {
    pub(super) fn new(verifier: Connection, inbox: &str, matcher: Matcher) -> Self {
        let request = v1::MatchEventsRequest {
            inbox: inbox.into(),
            matcher: Some(matcher.0),
            ..Default::default()
        };
        Self { verifier, request }
    }

    /// Lets only this event match.
    pub fn event_id(mut self, id: impl Into<String>) -> Self {
        self.request.event_id = id.into();
        self
    }

    /// Requires exactly `count` events. The default is at least one.
    pub fn count(mut self, count: u32) -> Self {
        self.request.count = Some(count);
        self
    }

    /// Sets how long to wait for the expected events. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout = Some(to_proto(timeout));
        self
    }

    /// Sets how long to wait for a surplus event. The default is 500 ms.
    pub fn quiet_period(mut self, period: Duration) -> Self {
        self.request.quiet_period = Some(to_proto(period));
        self
    }

    /// Considers only the requests after `cursor`, from an earlier verdict or event.
    pub fn after_cursor(mut self, cursor: impl Into<String>) -> Self {
        self.request.after_cursor = cursor.into();
        self
    }

    /// Panics with the verifier's report unless the expected number of events match.
    pub async fn assert_passed(self) -> v1::MatchEventsResponse {
        let verdict =
            self.await.unwrap_or_else(|error| panic!("MatchEvents returned no verdict: {error}"));
        assert!(verdict.passed, "\n{}", verdict.report);
        verdict
    }
}

impl IntoFuture for MatchEvents {
    type Output = Result<v1::MatchEventsResponse>;
    type IntoFuture = CallFuture<v1::MatchEventsResponse>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            Ok(self.verifier.verifier().match_events(self.request).await?.into_inner())
        })
    }
}

/// Reads the parts of a recorded request.
pub trait RequestExt {
    /// Returns the first value of the header `name`, which can have any letter case.
    fn get_header(&self, name: &str) -> Option<&str>;

    /// Parses the body, as it arrived, as JSON.
    fn parse_json(&self) -> serde_json::Result<serde_json::Value>;
}

impl RequestExt for v1::ReceivedAttempt {
    fn get_header(&self, name: &str) -> Option<&str> {
        Some(&self.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?.value)
    }

    fn parse_json(&self) -> serde_json::Result<serde_json::Value> {
        serde_json::from_slice(&self.body)
    }
}
