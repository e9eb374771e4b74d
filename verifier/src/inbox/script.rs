//! Validated scripts, which define the response to each attempt of an event.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use hookproof_proto::{
    ValidationError, headers, time,
    v1::{self, Fault},
};
use hookproof_runtime::virtual_time::get_wall_time;
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use prost::Message;

use crate::{
    config::Limits,
    error::RequestError,
    memory::{MemoryReservation, MemoryTracker},
    record::is_body_fault,
};

/// Estimated sizes in memory, without the strings that the client supplies.
const STEP_BYTES: usize = 320;
const HEADER_BYTES: usize = 160;

#[derive(Debug, Default)]
pub struct Step {
    /// `None` means 200, or the status of the forwarded response.
    pub status: Option<StatusCode>,
    pub headers: HeaderMap,
    pub body: Bytes,
    retry_after: Option<Duration>,
    retry_after_as_date: bool,
    pub delay: Duration,
    pub fault: Fault,
    pub barrier: Option<String>,
    pub forward: bool,
}

pub struct Script {
    /// Each step with the sum of `times` up to and including it. Never empty.
    steps: Vec<(u64, Arc<Step>)>,
    /// Whether the inbox has a `forward_url` that no step uses.
    pub ignores_forward_url: bool,
    _reservation: MemoryReservation,
}

impl Script {
    pub fn new(
        messages: &[v1::Step],
        can_forward: bool,
        limits: &Limits,
        memory: &Arc<MemoryTracker>,
    ) -> Result<Arc<Self>, RequestError> {
        let step_count = messages.len();
        ValidationError::check_limit(
            "script",
            step_count,
            limits.max_steps,
            "steps",
            "--max-steps",
        )?;
        let mut steps = Vec::new();
        let mut total_times = 0;
        let mut size = STEP_BYTES;
        for (index, message) in messages.iter().enumerate() {
            let step = Step::new(message, can_forward, limits)
                .map_err(|error| error.nest_in(format!("script[{index}]")))?;
            total_times += u64::from(message.times.max(1));
            size += STEP_BYTES + step.headers.len() * HEADER_BYTES + message.encoded_len();
            steps.push((total_times, Arc::new(step)));
        }
        if steps.is_empty() {
            steps.push((1, Arc::new(Step { forward: can_forward, ..Step::default() })));
        }
        let ignores_forward_url = can_forward && !steps.iter().any(|(_, step)| step.forward);
        Ok(Arc::new(Self { steps, ignores_forward_url, _reservation: memory.reserve_setup(size)? }))
    }

    /// Returns the step for the attempt at `attempt_index`, from 0. The last step repeats.
    pub fn get_step(&self, attempt_index: u32) -> &Arc<Step> {
        let index =
            self.steps.partition_point(|(total_times, _)| *total_times <= attempt_index.into());
        &self.steps[index.min(self.steps.len() - 1)].1
    }

    pub fn has_multiple_steps(&self) -> bool {
        self.steps.len() > 1
    }
}

impl Step {
    fn new(
        message: &v1::Step,
        can_forward: bool,
        limits: &Limits,
    ) -> Result<Self, ValidationError> {
        let status = match message.status {
            0 => None,
            status @ 200..600 => StatusCode::from_u16(status as u16).ok(),
            status => {
                let problem = format!("{status} is not from 200 to 599");
                return Err(ValidationError::new("status", problem));
            }
        };
        let fault = Fault::try_from(message.fault).map_err(|_| {
            ValidationError::new("fault", format!("{} is not a known value", message.fault))
        })?;
        if message.forward && !can_forward {
            let problem = "is true, but the inbox has no forward_url";
            return Err(ValidationError::new("forward", problem));
        }
        if message.retry_after_as_date && message.retry_after.is_none() {
            let problem = "is true, but retry_after is unset";
            return Err(ValidationError::new("retry_after_as_date", problem));
        }
        check_size_limits(message, limits)?;
        Ok(Self {
            status,
            headers: parse_headers(message, fault)?,
            // The body is copied, because a slice would retain the whole gRPC request.
            body: Bytes::copy_from_slice(&message.body),
            retry_after: time::from_optional_proto("retry_after", message.retry_after)?,
            retry_after_as_date: message.retry_after_as_date,
            delay: time::from_optional_proto("delay", message.delay)?.unwrap_or_default(),
            fault,
            barrier: Some(message.barrier.clone()).filter(|name| !name.is_empty()),
            forward: message.forward,
        })
    }

    /// Whether the step has anything to wait for between the request and its response.
    pub fn is_deferred(&self) -> bool {
        self.barrier.is_some() || self.forward || !self.delay.is_zero() || self.fault == Fault::Hang
    }

    /// Builds the Retry-After header for a response that is sent now. It is rounded up to whole
    /// seconds, so that it never requests less than `retry_after`.
    pub fn build_retry_after_header(&self) -> Option<HeaderValue> {
        let round_up = |delay: Duration| delay.as_secs() + u64::from(delay.subsec_nanos() > 0);
        let delay = self.retry_after?;
        if !self.retry_after_as_date {
            return Some(round_up(delay).into());
        }
        let unix_seconds = round_up((get_wall_time() + delay).duration_since(UNIX_EPOCH).ok()?);
        httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(unix_seconds)).try_into().ok()
    }
}

fn check_size_limits(message: &v1::Step, limits: &Limits) -> Result<(), ValidationError> {
    let size = message.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    ValidationError::check_limit("headers", size, limits.max_headers, "bytes", "--max-headers")?;
    let size = message.body.len();
    ValidationError::check_limit("body", size, limits.max_payload, "bytes", "--max-payload")
}

/// Rejects framing headers that contradict the body, since hyper derives them from it.
fn parse_headers(message: &v1::Step, fault: Fault) -> Result<HeaderMap, ValidationError> {
    let mut headers = headers::parse("headers", &message.headers)?;
    let declared_length = headers.remove(CONTENT_LENGTH);
    let has_wrong_length =
        declared_length.is_some_and(|length| length != message.body.len().to_string());
    if (has_wrong_length && !is_body_fault(fault)) || headers.contains_key(TRANSFER_ENCODING) {
        let problem = "content-length and transfer-encoding are derived from the body; \
                       for an incomplete body, use FAULT_TRUNCATE or FAULT_DRIP";
        return Err(ValidationError::new("headers", problem));
    }
    Ok(headers)
}
