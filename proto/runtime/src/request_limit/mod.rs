//! Bounds the memory that requests take while they are read, decompressed and handled.

mod single_message;

use std::{io::Read, sync::Arc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use flate2::bufread::GzDecoder;
use futures_util::{StreamExt, stream};
use hookproof_proto::{
    error::build_error_status,
    limits::{KIB, MIB},
    text::quote_text,
    time::MAX_DURATION,
};
use http::Request;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
    time::timeout,
};
use tonic::{Code, Status, body::Body, metadata::MetadataValue};

pub(crate) use self::single_message::BodyFormat;
use crate::{listener::STREAM_WINDOW_BYTES, request_body::RequestBody};

/// Health checks need no token: probes cannot send one, and the status reveals nothing else.
pub(crate) const HEALTH_PATH: &str = "/grpc.health.v1.Health/";
const REFLECTION_PATH: &str = "/grpc.reflection.";
/// A gRPC message starts with a compression flag and its length.
pub(crate) const MESSAGE_PREFIX_BYTES: usize = 5;
/// Smaller requests never wait, so that large uploads cannot delay ordinary calls. HTTP/2 flow
/// control stops a larger one at this size while it waits.
const MAX_SMALL_REQUEST_BYTES: usize = STREAM_WINDOW_BYTES as usize;
/// The total size of the large requests in memory. A request above it takes the full budget.
const MEMORY_BUDGET_BYTES: usize = 48 * MIB;
/// The total size of the small requests, and of the large ones that wait. A further one is refused.
const BUFFER_BUDGET_BYTES: usize = 64 * MIB;
const HEALTH_BUDGET_BYTES: usize = 4 * MIB;
const MAX_HEALTH_REQUEST_BYTES: usize = KIB;
/// The memory of a call in addition to its request.
const CALL_OVERHEAD_BYTES: usize = 6 * KIB;
/// Each delivery of a batch decodes into up to this many times its size, but at most 1.2 KiB more.
const BATCH_EXPANSION_FACTOR: usize = 32;
const MAX_BATCH_EXPANSION_BYTES: usize = 12 * MIB;
/// An upload holds part of the budget, so it fails if no frame arrives for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// A request's share of the memory budget if it is large, and otherwise of the buffer budget.
pub(crate) struct Permit {
    share: OwnedSemaphorePermit,
    is_large: bool,
}

#[derive(Clone)]
pub(crate) struct RequestLimiter {
    limit: usize,
    budget: Arc<Semaphore>,
    buffer_budget: Arc<Semaphore>,
    /// Health checks need no token and must work under overload, so they share nothing with others.
    health_budget: Arc<Semaphore>,
    /// Only a reflection client may keep its request open between messages.
    small_frame_timeout: Duration,
    /// Set in the copy that admits a call whose request is a list of deliveries.
    is_batch: bool,
}

impl RequestLimiter {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            budget: Semaphore::new(MEMORY_BUDGET_BYTES).into(),
            buffer_budget: Semaphore::new(BUFFER_BUDGET_BYTES).into(),
            health_budget: Semaphore::new(HEALTH_BUDGET_BYTES).into(),
            small_frame_timeout: STALL_TIMEOUT,
            is_batch: false,
        }
    }

    /// Reads the length of the first message, then rejects it or waits for memory budget.
    /// Meanwhile, HTTP/2 flow control stops the client from sending the rest.
    ///
    /// The returned request is not compressed, so every service accepts gzip.
    pub async fn admit_request(
        &self,
        request: Request<RequestBody>,
    ) -> Result<(Request<Body>, Option<Permit>), Status> {
        let (mut parts, body) = request.into_parts();
        let encoding = parts.headers.remove("grpc-encoding");
        let limiter = self.clone_for_method(parts.uri.path());
        let (body, permit) = match encoding.as_ref().map(|encoding| encoding.as_bytes()) {
            None | Some(b"identity") => limiter.admit_plain_body(body).await?,
            Some(b"gzip") => Box::pin(limiter.admit_gzip_body(body)).await?,
            Some(other) => return Err(build_encoding_status("grpc-encoding", other)),
        };
        Ok((Request::from_parts(parts, body), permit))
    }

    fn clone_for_method(&self, path: &str) -> Self {
        let mut limiter = self.clone();
        limiter.is_batch = path.ends_with("/EnqueueBatch") || path.ends_with("/Submit");
        if path.starts_with(HEALTH_PATH) {
            limiter.limit = MAX_HEALTH_REQUEST_BYTES;
            limiter.buffer_budget = self.health_budget.clone();
        } else if path.starts_with(REFLECTION_PATH) {
            limiter.small_frame_timeout = MAX_DURATION;
        }
        limiter
    }

    async fn admit_plain_body(
        &self,
        mut body: RequestBody,
    ) -> Result<(Body, Option<Permit>), Status> {
        let mut prefix = Bytes::new();
        while prefix.len() < MESSAGE_PREFIX_BYTES {
            let Some(data) = read_data(&mut body).await? else { break };
            prefix = if prefix.is_empty() { data } else { [prefix, data].concat().into() };
        }
        let length = parse_length(&prefix).unwrap_or_default();
        self.check_length(length)?;
        let permit = self.acquire_permit(length).await?;
        if body.is_end_stream() {
            return Ok((Body::new(Full::new(prefix)), Some(permit)));
        }
        let frame_timeout = self.select_frame_timeout(&permit);
        let remaining_frames = stream::try_unfold(body, move |mut body| async move {
            let data = read_data_within(&mut body, frame_timeout).await?;
            Ok::<_, Status>(data.map(|data| (Frame::data(data), body)))
        });
        let frames = stream::iter([Ok(Frame::data(prefix))]).chain(remaining_frames);
        Ok((Body::new(StreamBody::new(frames)), Some(permit)))
    }

    /// Only reflection takes more than one message. A later one is metered until it is decompressed.
    async fn admit_gzip_body(self, body: RequestBody) -> Result<(Body, Option<Permit>), Status> {
        let mut reader = MessageReader { limiter: self, body, buffer: BytesMut::new() };
        let Some((first_message, permit)) = reader.read_message().await? else {
            return Ok((Body::empty(), None));
        };
        let remaining_frames = stream::try_unfold(reader, |mut reader| async move {
            let message = reader.read_message().await?;
            Ok::<_, Status>(message.map(|(message, _permit)| (Frame::data(message), reader)))
        });
        let frames = stream::iter([Ok(Frame::data(first_message))]).chain(remaining_frames);
        Ok((Body::new(StreamBody::new(frames)), Some(permit)))
    }

    fn select_frame_timeout(&self, permit: &Permit) -> Duration {
        if permit.is_large { STALL_TIMEOUT } else { self.small_frame_timeout }
    }

    fn check_length(&self, length: usize) -> Result<(), Status> {
        let limit = self.limit;
        if length <= limit {
            return Ok(());
        }
        let message = format!(
            "a request of {length} bytes is over the limit of {limit}; raise it with --max-request"
        );
        Err(build_error_status(Code::ResourceExhausted, "LIMIT_EXCEEDED", message))
    }

    /// Estimates the memory of a message of `length` bytes once it is decoded.
    fn estimate_decoded_bytes(&self, length: usize) -> usize {
        let expansion_bytes = (length * BATCH_EXPANSION_FACTOR).min(MAX_BATCH_EXPANSION_BYTES);
        (length + if self.is_batch { expansion_bytes } else { 0 }).min(MEMORY_BUDGET_BYTES)
    }

    async fn acquire_permit(&self, length: usize) -> Result<Permit, Status> {
        let decoded_bytes = self.estimate_decoded_bytes(length);
        let buffered_bytes = decoded_bytes.min(MAX_SMALL_REQUEST_BYTES) + CALL_OVERHEAD_BYTES;
        let buffer_share = self.buffer_budget.clone().try_acquire_many_owned(buffered_bytes as u32);
        let build_error = || build_overload_status("calls in progress");
        let buffer_share = buffer_share.map_err(|_| build_error())?;
        if decoded_bytes <= MAX_SMALL_REQUEST_BYTES {
            return Ok(Permit { share: buffer_share, is_large: false });
        }
        let share = self.budget.clone().acquire_many_owned(decoded_bytes as u32).await;
        Ok(Permit { share: share.map_err(|_| build_error())?, is_large: true })
    }

    /// A large message whose final length is unknown takes the whole budget, because two messages
    /// that each waited to enlarge a permit could deadlock.
    async fn acquire_initial_permit(
        &self,
        length: usize,
        is_final_length: bool,
    ) -> Result<Permit, Status> {
        let is_small = self.estimate_decoded_bytes(length) <= MAX_SMALL_REQUEST_BYTES;
        self.acquire_permit(if is_final_length || is_small { length } else { MEMORY_BUDGET_BYTES })
            .await
    }

    /// Adjusts the result of `acquire_initial_permit` to the message's final `length`.
    async fn resize_permit(&self, mut permit: Permit, length: usize) -> Result<Permit, Status> {
        if !permit.is_large {
            return self.acquire_permit(length).await;
        }
        let decoded_bytes = self.estimate_decoded_bytes(length);
        drop(permit.share.split(permit.share.num_permits().saturating_sub(decoded_bytes)));
        Ok(permit)
    }

    /// Returns the content of `compressed` after a message prefix.
    async fn decompress_within_budget(
        &self,
        compressed: Bytes,
        permit: Permit,
    ) -> Result<(Bytes, Permit), Status> {
        let declared_length = compressed.last_chunk().map_or(0, |end| u32::from_le_bytes(*end));
        self.check_length(declared_length as usize)?;
        let permit = self.resize_permit(permit, declared_length as usize).await?;
        if !permit.is_large {
            return Ok((decompress_message(&compressed, declared_length)?, permit));
        }
        // The task owns the permit, because it continues if the call is cancelled.
        spawn_blocking(move || Ok((decompress_message(&compressed, declared_length)?, permit)))
            .await
            .map_err(|error| Status::cancelled(error.to_string()))?
    }
}

/// Reads the messages of a request in which each may be compressed.
struct MessageReader {
    limiter: RequestLimiter,
    body: RequestBody,
    buffer: BytesMut,
}

impl MessageReader {
    /// Returns the next message, uncompressed and with its prefix, or `None` after the last.
    async fn read_message(&mut self) -> Result<Option<(Bytes, Permit)>, Status> {
        self.fill_buffer(MESSAGE_PREFIX_BYTES, MAX_DURATION).await?;
        if self.buffer.is_empty() {
            return Ok(None);
        }
        let length = parse_length(&self.buffer).ok_or_else(build_truncation_status)?;
        self.limiter.check_length(length)?;
        let is_compressed = self.buffer[0] == 1;
        // gzip puts the decompressed length last.
        let permit = self.limiter.acquire_initial_permit(length, !is_compressed).await?;

        let message_bytes = MESSAGE_PREFIX_BYTES + length;
        self.fill_buffer(message_bytes, self.limiter.select_frame_timeout(&permit)).await?;
        if self.buffer.len() < message_bytes {
            return Err(build_truncation_status());
        }
        let message = self.buffer.split_to(message_bytes).freeze();
        // The remainder is copied, so that it does not retain the allocation of `message`.
        self.buffer = BytesMut::from(&self.buffer[..]);
        if !is_compressed {
            return Ok(Some((message, permit)));
        }

        let compressed = message.slice(MESSAGE_PREFIX_BYTES..);
        self.limiter.decompress_within_budget(compressed, permit).await.map(Some)
    }

    /// Reads until `buffer` has `min_bytes`, or the body ends.
    async fn fill_buffer(
        &mut self,
        min_bytes: usize,
        frame_timeout: Duration,
    ) -> Result<(), Status> {
        self.buffer.reserve(min_bytes.saturating_sub(self.buffer.len()));
        while self.buffer.len() < min_bytes
            && let Some(data) = read_data_within(&mut self.body, frame_timeout).await?
        {
            self.buffer.put(data);
        }
        Ok(())
    }
}

/// Returns the content of `compressed` after a message prefix. It never produces much more than
/// `declared_length`, which comes from the client.
fn decompress_message(compressed: &[u8], declared_length: u32) -> Result<Bytes, Status> {
    let mut message = Vec::with_capacity(MESSAGE_PREFIX_BYTES + declared_length as usize + 1);
    message.put_u8(0);
    message.put_u32(declared_length);
    let mut decoder = GzDecoder::new(compressed).take(u64::from(declared_length) + 1);
    let problem = match decoder.read_to_end(&mut message) {
        Ok(length) if length == declared_length as usize => return Ok(message.into()),
        Ok(_) => format!("its length is not the {declared_length} bytes that its trailer declares"),
        Err(error) => error.to_string(),
    };
    Err(build_malformed_status(&format!("a compressed message is not valid gzip: {problem}")))
}

/// Returns the length in the prefix at the start of `bytes`, or `None` if that is incomplete.
pub(crate) fn parse_length(bytes: &[u8]) -> Option<usize> {
    let [_, length @ ..] = *bytes.first_chunk::<MESSAGE_PREFIX_BYTES>()?;
    Some(u32::from_be_bytes(length) as usize)
}

pub(crate) fn build_prefix(flags: u8, length: usize) -> [u8; MESSAGE_PREFIX_BYTES] {
    let mut prefix = [flags; MESSAGE_PREFIX_BYTES];
    prefix[1..].copy_from_slice(&(length as u32).to_be_bytes());
    prefix
}

/// Returns `None` at the end of `body`.
async fn read_data(body: &mut RequestBody) -> Result<Option<Bytes>, Status> {
    let frame = body.frame().await.transpose();
    let frame = frame.map_err(|error| Status::cancelled(error.to_string()))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

async fn read_data_within(
    body: &mut RequestBody,
    frame_timeout: Duration,
) -> Result<Option<Bytes>, Status> {
    timeout(frame_timeout, read_data(body)).await.map_err(|_| {
        build_error_status(Code::DeadlineExceeded, "UPLOAD_STALLED", "the upload stalled")
    })?
}

/// `consumer` names what holds the memory.
pub(crate) fn build_overload_status(consumer: &str) -> Status {
    let message = format!(
        "the memory budget for {consumer} is used up, and this call did nothing; \
         repeat it after a delay, or make fewer calls at once"
    );
    build_error_status(Code::ResourceExhausted, "OVERLOADED", message)
}

/// gRPC specifies `INTERNAL` for a message that cannot be read.
fn build_malformed_status(message: &str) -> Status {
    build_error_status(Code::Internal, "MESSAGE_MALFORMED", message)
}

fn build_truncation_status() -> Status {
    build_malformed_status("the request ended inside a message")
}

pub(crate) fn build_encoding_status(header_name: &str, encoding: &[u8]) -> Status {
    let encoding = quote_text(&String::from_utf8_lossy(encoding));
    let message = format!("{header_name} {encoding} is not supported; use gzip or no compression");
    let mut status = build_error_status(Code::Unimplemented, "ENCODING_UNSUPPORTED", message);
    let accepted = MetadataValue::from_static("gzip,identity");
    status.metadata_mut().insert("grpc-accept-encoding", accepted);
    status
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, bufread::GzEncoder};

    use super::*;

    #[test]
    fn decompression_accepts_only_intact_gzip_of_the_declared_length() {
        let mut compressed = Vec::new();
        GzEncoder::new(&b"abc"[..], Compression::fast()).read_to_end(&mut compressed).unwrap();
        assert_eq!(decompress_message(&compressed, 3).unwrap(), &b"\0\0\0\0\x03abc"[..]);
        for declared_length in [0, 2, 4] {
            decompress_message(&compressed, declared_length).unwrap_err();
        }
        for length in 0..compressed.len() {
            decompress_message(&compressed[..length], 3).unwrap_err();
        }
    }
}
