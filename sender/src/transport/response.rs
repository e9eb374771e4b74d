//! Converts an HTTP response to the `Reply` that is recorded, within its size limits.

use std::time::Duration;

use hookproof_proto::{limits::KIB, retry_after, v1};
use hookproof_runtime::response_parser::{HeaderSink, ResponseParser};
use prost::Message;
use tokio::time::Instant;

pub const MAX_RECORDED_BODY_BYTES: usize = 4 * KIB;
const MAX_RECORDED_HEADER_BYTES: usize = 8 * KIB;
const MAX_REPLY_BYTES: usize = MAX_RECORDED_BODY_BYTES + MAX_RECORDED_HEADER_BYTES;
const MAX_TIMING_HEADER_BYTES: usize = KIB;
/// Limits a reply to 256 headers, because each takes over 100 bytes in memory however short it is.
const MIN_COUNTED_HEADER_BYTES: usize = 48;
/// An upper bound for the protobuf tag and length prefix of one header.
const HEADER_OVERHEAD_BYTES: usize = 4;
/// The status alone decides the result of an attempt, so a slow body is recorded only in part.
const BODY_TIMEOUT: Duration = Duration::from_millis(100);

/// The headers of a response, in bounded memory however many arrive.
#[derive(Default)]
pub struct RecordedHeaders {
    /// A `name:value` line for each header, which takes much less memory than a list of strings.
    lines: String,
    /// Counted separately, so that other headers cannot displace the ones that time a retry.
    timing_bytes: usize,
    other_bytes: usize,
}

impl HeaderSink for RecordedHeaders {
    const MAX_LINE_BYTES: usize = MAX_RECORDED_HEADER_BYTES;

    /// Discards a header that cannot fit in a reply.
    fn add_header(&mut self, name: String, value: Vec<u8>) {
        let value = String::from_utf8_lossy(&value);
        let (used_bytes, max_bytes) = if is_timing_header(&name) {
            (&mut self.timing_bytes, MAX_TIMING_HEADER_BYTES)
        } else {
            (&mut self.other_bytes, MAX_REPLY_BYTES)
        };
        let total_bytes = *used_bytes + (name.len() + value.len()).max(MIN_COUNTED_HEADER_BYTES);
        if total_bytes <= max_bytes {
            *used_bytes = total_bytes;
            self.lines.extend([&name, ":", &value, "\n"]);
        }
    }
}

impl RecordedHeaders {
    fn to_list(&self) -> Vec<v1::Header> {
        let pairs = self.lines.split_terminator('\n').filter_map(|line| line.split_once(':'));
        let to_header = |(name, value): (&str, &str)| v1::Header {
            name: name.into(),
            value: value.into(),
            ..Default::default()
        };
        pairs.map(to_header).collect()
    }
}

fn is_timing_header(name: &str) -> bool {
    retry_after::HEADER_NAMES.contains(&name)
}

fn measure_header(header: &v1::Header) -> usize {
    header.encoded_len() + HEADER_OVERHEAD_BYTES
}

/// Returns when to stop reading the body of a response whose head has just arrived.
pub fn compute_body_deadline(request_deadline: Instant) -> Instant {
    request_deadline.min(Instant::now() + BODY_TIMEOUT)
}

pub fn build_parser() -> ResponseParser<RecordedHeaders> {
    ResponseParser::new(MAX_RECORDED_BODY_BYTES)
}

/// Resets `parser`. Returns `None` if the head is incomplete.
pub fn take_reply(parser: &mut ResponseParser<RecordedHeaders>) -> Option<v1::Reply> {
    let (status, headers, body) = parser.take_response()?;
    Some(build_reply(status, headers, body))
}

fn build_reply(status: u16, headers: RecordedHeaders, body: Vec<u8>) -> v1::Reply {
    let mut reply = v1::Reply {
        status: status.into(),
        headers: headers.to_list(),
        body: body.into(),
        ..Default::default()
    };
    truncate_reply(&mut reply, MAX_REPLY_BYTES);
    reply
}

/// Truncates `reply` to about `max_bytes`. The body has priority, then the headers that time a
/// retry, then each other header that fits.
pub fn truncate_reply(reply: &mut v1::Reply, max_bytes: usize) {
    reply.body.truncate(max_bytes);
    let mut remaining_bytes = max_bytes - reply.body.len();
    if reply.headers.iter().map(measure_header).sum::<usize>() <= remaining_bytes {
        return;
    }
    reply.headers.sort_by_key(|header| !is_timing_header(&header.name));
    reply.headers.retain(|header| {
        let header_bytes = measure_header(header);
        if header_bytes > remaining_bytes {
            return false;
        }
        remaining_bytes -= header_bytes;
        true
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_retains_the_body_first_and_then_each_header_that_fits() {
        let build_header = |name: &str, length| v1::Header {
            name: name.into(),
            value: "x".repeat(length),
            ..Default::default()
        };
        let headers = vec![build_header("large", 100), build_header("small", 1)];
        let mut reply = v1::Reply { headers, body: vec![0; 50].into(), ..Default::default() };
        truncate_reply(&mut reply, 100);
        assert_eq!((reply.body.len(), &reply.headers[..]), (50, &[build_header("small", 1)][..]));
        truncate_reply(&mut reply, 20);
        assert_eq!((reply.body.len(), reply.headers.len()), (20, 0));
    }
}
