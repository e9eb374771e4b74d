//! A received request together with the response that it got.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use hookproof_proto::{
    headers,
    policy::Window,
    retry_after,
    retry_on::is_success,
    time,
    v1::{self, Fault, SignatureCheck},
};
use hookproof_runtime::telemetry::extract_span_context;
use hookproof_runtime::virtual_time::VirtualInstant;
use http::{HeaderValue, Version};

use super::{
    ids::IdOrigin, position::LogPosition, redirect::RedirectTarget, request::RecordedRequest,
};

/// How an inbox handled a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    /// The request got an attempt number and used a step of its event's script.
    Scripted,
    /// The request had an invalid signature or no event id, exceeded a limit, or was incomplete.
    Rejected,
    /// The request did not satisfy the inbox's `match`, so it is never evaluated.
    Unmatched,
}

#[derive(Debug, Clone)]
pub struct Attempt {
    pub position: LogPosition,
    /// From 1 within its event, or 0 unless the disposition is `Scripted`.
    pub number: u32,
    pub disposition: Disposition,
    pub arrived_at: VirtualInstant,
    pub receive_time: SystemTime,
    /// The time since the event's previous attempt ended.
    pub gap: Option<Duration>,
    pub request: RecordedRequest,
    /// `None` if the request has no event id.
    pub id_origin: Option<Arc<IdOrigin>>,
    pub signature: SignatureCheck,
    pub detail: Cow<'static, str>,
    pub forwarded_status: u16,
    /// Whether its step never responds.
    pub has_hang_fault: bool,
    /// Whether it is a GET that follows a redirect, and has no body.
    pub is_redirected_get: bool,
    /// Set just before the first byte is written. The body can continue until `is_complete`.
    pub response: Option<RecordedResponse>,
    pub is_complete: bool,
}

#[derive(Debug, Clone)]
pub struct RecordedResponse {
    /// 0 when none was sent.
    pub status: u16,
    pub fault: Fault,
    /// Whether the sender closed the connection before the response was complete.
    pub is_abandoned: bool,
    pub retry_after: Option<Arc<RetryAfter>>,
    pub redirect: Option<RedirectTarget>,
    /// Taken just before the write. The attempt ended between this time and `finished_at`.
    pub started_at: VirtualInstant,
    /// Taken just after the write, or when the connection closed.
    pub finished_at: VirtualInstant,
}

/// An HTTP date has whole seconds, so a sender that measures from `Date` can be this much later.
const HTTP_DATE_RESOLUTION: Duration = Duration::from_secs(1);

/// A Retry-After header as it was sent.
#[derive(Debug)]
pub struct RetryAfter {
    pub header: String,
    /// The delays that a sender can correctly derive from it, or `None` if it is malformed.
    pub delay: Option<Window>,
}

/// Whether `fault` sends the status and headers intact, and corrupts only the body.
pub fn is_body_fault(fault: Fault) -> bool {
    matches!(fault, Fault::Truncate | Fault::Drip | Fault::Flood | Fault::Stall)
}

impl RetryAfter {
    /// A sender may count a date from its own clock or from the response's `Date`. `date` is that
    /// header if a script or a forwarded response set it. Otherwise the server derives it from `now`.
    pub fn new(header: &HeaderValue, date: Option<&HeaderValue>, now: SystemTime) -> Arc<Self> {
        let header = String::from_utf8_lossy(header.as_bytes()).into_owned();
        let date = date.and_then(|date| retry_after::parse_date(date.to_str().ok()?));
        let delay = retry_after::parse(&header, now).map(|from_clock| {
            if retry_after::parse_date(&header).is_none() {
                return Window { min: from_clock, max: from_clock };
            }
            let from_date =
                date.and_then(|date| retry_after::parse(&header, date)).unwrap_or(from_clock);
            let from_truncated_clock =
                retry_after::parse(&header, now - HTTP_DATE_RESOLUTION).unwrap_or(from_clock);
            Window { min: from_date.min(from_clock), max: from_date.max(from_truncated_clock) }
        });
        Arc::new(Self { header, delay })
    }
}

impl RecordedResponse {
    pub fn new(status: u16, now: VirtualInstant) -> Self {
        Self {
            status,
            fault: Fault::Unspecified,
            is_abandoned: false,
            retry_after: None,
            redirect: None,
            started_at: now,
            finished_at: now,
        }
    }

    /// Returns the time from which the gap to the next attempt is measured.
    pub fn get_gap_start(&self) -> VirtualInstant {
        if self.is_abandoned { self.finished_at } else { self.started_at }
    }

    /// Whether the sender closed the connection before any status was sent.
    pub fn is_abandoned_before_status(&self) -> bool {
        self.is_abandoned && self.status == 0
    }

    pub fn to_proto(&self, attempt: &Attempt) -> v1::Answer {
        let retry_after = self.retry_after.as_ref().map(|retry_after| retry_after.header.clone());
        v1::Answer {
            number: attempt.number,
            status: self.status.into(),
            fault: self.fault.into(),
            abandoned: self.is_abandoned,
            retry_after: retry_after.unwrap_or_default(),
            duration: Some(time::to_proto(self.finished_at - attempt.arrived_at)),
            forwarded_status: attempt.forwarded_status.into(),
        }
    }
}

impl Attempt {
    /// The event log assigns `position` and `number` when it records the attempt.
    pub fn new(
        request: RecordedRequest,
        arrived_at: VirtualInstant,
        receive_time: SystemTime,
    ) -> Self {
        Self {
            position: LogPosition::START,
            number: 0,
            disposition: Disposition::Scripted,
            arrived_at,
            receive_time,
            gap: None,
            request,
            id_origin: None,
            signature: SignatureCheck::Unspecified,
            detail: Cow::Borrowed(""),
            forwarded_status: 0,
            has_hang_fault: false,
            is_redirected_get: false,
            response: None,
            is_complete: false,
        }
    }

    pub fn is_scripted(&self) -> bool {
        self.disposition == Disposition::Scripted
    }

    pub fn get_id_source(&self) -> v1::EventIdSource {
        self.id_origin.as_ref().map_or(v1::EventIdSource::Unspecified, |origin| origin.source)
    }

    /// Returns the response, if it is a complete 2xx with no fault.
    pub fn get_success(&self) -> Option<&RecordedResponse> {
        self.response.as_ref().filter(|response| {
            self.is_complete
                && is_success(response.status.into())
                && response.fault == Fault::Unspecified
                && !response.is_abandoned
        })
    }

    /// Returns its `x-attempt`, if it has both of the headers that Hookproof's sender always sets.
    pub fn get_sender_number(&self) -> Option<u32> {
        self.request.get_header(&headers::EVENT_ID).and(self.request.parse_attempt_header())
    }

    pub fn has_invalid_signature(&self) -> bool {
        !matches!(self.signature, SignatureCheck::Valid | SignatureCheck::Unspecified)
    }

    /// Estimates its size in memory, without the body.
    pub fn estimate_size(&self) -> usize {
        size_of::<Self>() + self.request.get_head_size() * 9 / 8 + self.detail.len()
    }

    /// Returns `None` until the attempt is complete.
    pub fn to_answer_proto(&self) -> Option<v1::Answer> {
        if !self.is_complete {
            return None;
        }
        Some(self.response.as_ref()?.to_proto(self))
    }

    pub fn to_proto(&self, event_id: &str, max_body_bytes: usize) -> v1::ReceivedAttempt {
        let request = &self.request;
        let header_map = request.to_header_map();
        let trace_id = extract_span_context(&header_map).map(|span| span.trace_id().to_string());
        // A prefix is copied, because a slice would retain the whole body while a client reads.
        let body = match request.body.get(..max_body_bytes) {
            Some(prefix) => Bytes::copy_from_slice(prefix),
            None => request.body.clone(),
        };
        v1::ReceivedAttempt {
            event_id: event_id.into(),
            number: self.number,
            receive_time: Some(self.receive_time.into()),
            gap: self.gap.map(time::to_proto),
            method: request.get_method().into(),
            path: request.get_path().into(),
            headers: request.list_headers(),
            body,
            signature: self.signature.into(),
            answer: self.to_answer_proto(),
            trace_id: trace_id.unwrap_or_default(),
            detail: self.detail.to_string(),
            body_size: request.body_size as u64,
            body_dropped: request.get_complete_body().is_none(),
            scheme: if request.is_https { "https" } else { "http" }.into(),
            authority: request.get_authority().into(),
            http_version: match request.version {
                Version::HTTP_10 => "HTTP/1.0",
                Version::HTTP_2 => "HTTP/2",
                _ => "HTTP/1.1",
            }
            .into(),
            event_id_source: self.get_id_source().into(),
            event_id_location: (self.id_origin.as_ref())
                .map_or_else(String::new, |origin| origin.location.clone()),
        }
    }
}
