//! Reads request bodies within the limits on size, time and memory.
//!
//! An upload that does not fit in memory continues in a temporary file. It could wait for memory
//! instead, but then one slow sender or held request would delay the responses of every inbox.

use std::{
    io::{self, Cursor},
    mem,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use hookproof_proto::{
    limits::{KIB, MIB},
    time,
};
use http::StatusCode;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{
    io::AsyncRead,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use tokio_util::either::Either;

use super::spill_file::SpillFile;
use crate::{config::Limits, inbox::Rejection};

const MIN_BUFFER_POOL_BYTES: usize = 4 * MIB;
/// Temporary files can total this multiple of `--max-memory`, and at least `MIN_DISK_POOL_BYTES`.
const DISK_TO_MEMORY_RATIO: usize = 8;
const MIN_DISK_POOL_BYTES: usize = 1024 * MIB;
/// A body reserves memory for its declared size only after this many bytes have arrived, so that
/// a `content-length` header alone cannot move other uploads to disk.
const MIN_BYTES_BEFORE_RESERVE: usize = 64 * KIB;

#[derive(Debug, thiserror::Error)]
pub enum BodyReadError {
    #[error("the body is over the limit of {limit} bytes; raise it with --max-payload")]
    BodyTooLarge { limit: usize },
    #[error("the headers are over the limit of {limit} bytes; raise it with --max-headers")]
    HeadersTooLarge { limit: usize },
    #[error(
        "the body did not arrive within {}; raise that with --upload-timeout",
        time::format(*.timeout)
    )]
    TimedOut { timeout: Duration },
    #[error("uploads in progress fill their share of memory and disk; raise it with --max-memory")]
    DiskExhausted,
    #[error("cannot keep the upload in a temporary file: {0}; set TMPDIR, or raise --max-memory")]
    Spill(#[from] io::Error),
    #[error("the connection broke after {received_bytes} bytes of the body")]
    Disconnected { received_bytes: usize },
}

impl BodyReadError {
    pub fn to_rejection(&self) -> Rejection {
        let status = match self {
            Self::BodyTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::HeadersTooLarge { .. } => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::TimedOut { .. } => StatusCode::REQUEST_TIMEOUT,
            Self::DiskExhausted | Self::Spill(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::Disconnected { .. } => StatusCode::BAD_REQUEST,
        };
        Rejection { status, reason: self.to_string() }
    }
}

/// Reserves memory or disk space for a body until it is dropped. A body of one frame needs none.
type Permit = Option<OwnedSemaphorePermit>;

/// Where the received part of a body is.
enum Upload {
    /// In memory, with a permit from `buffer_permits` that grows with it.
    Buffered { buffer: Vec<u8>, permit: Permit },
    /// On disk, with a permit from `disk_permits`.
    Spilled { file: SpillFile, permit: Permit },
    /// In memory, with a permit from `load_permits` for its final size, since no file is available.
    Reserved { buffer: Vec<u8>, permit: Permit },
}

/// A complete body. It must be dropped or converted once it is recorded, because other uploads
/// can be waiting for its memory.
#[derive(Default)]
pub struct ReceivedBody {
    pub bytes: Bytes,
    file: Option<SpillFile>,
    permit: Permit,
    _load_permit: Permit,
}

/// A body that is kept until it has been forwarded. It stays on disk if it was spilled.
pub struct HeldBody {
    content: Either<Cursor<Bytes>, SpillFile>,
    _permit: Permit,
}

impl From<ReceivedBody> for HeldBody {
    fn from(ReceivedBody { bytes, file, permit, .. }: ReceivedBody) -> Self {
        Self {
            content: file.map_or(Either::Left(Cursor::new(bytes)), Either::Right),
            _permit: permit,
        }
    }
}

impl HeldBody {
    pub fn get_size(&self) -> usize {
        match &self.content {
            Either::Left(cursor) => cursor.get_ref().len(),
            Either::Right(file) => file.get_size(),
        }
    }

    pub fn open_reader(&mut self) -> impl AsyncRead + Unpin + '_ {
        match &mut self.content {
            Either::Left(cursor) => Either::Left(cursor),
            Either::Right(file) => Either::Right(file.get_reader()),
        }
    }
}

/// Each permit of the semaphores is one KiB.
pub struct BodyReader {
    limits: Limits,
    /// Memory for uploads in progress and for held bodies. No request waits for it.
    buffer_permits: Arc<Semaphore>,
    /// Space in temporary files. No request waits for it.
    disk_permits: Arc<Semaphore>,
    /// Memory for a complete body from when it is loaded from disk until it is recorded.
    load_permits: Arc<Semaphore>,
}

impl BodyReader {
    pub fn new(limits: Limits) -> Self {
        let create_semaphore = |bytes| Arc::new(Semaphore::new(to_permit_count(bytes) as usize));
        let disk_bytes = limits.max_memory.saturating_mul(DISK_TO_MEMORY_RATIO);
        Self {
            limits,
            buffer_permits: create_semaphore(
                (limits.max_memory / 32 * 3).max(MIN_BUFFER_POOL_BYTES),
            ),
            disk_permits: create_semaphore(
                disk_bytes.max(MIN_DISK_POOL_BYTES).max(limits.max_payload),
            ),
            load_permits: create_semaphore((limits.max_memory / 32).max(limits.max_payload)),
        }
    }

    pub async fn read_body(&self, mut body: Incoming) -> Result<ReceivedBody, BodyReadError> {
        let limit = self.limits.max_payload;
        let declared_size = body.size_hint().exact().map(|size| size as usize);
        if declared_size.is_some_and(|size| size > limit) {
            return Err(BodyReadError::BodyTooLarge { limit });
        }
        let deadline = Instant::now() + self.limits.upload_timeout;
        let first_chunk = self.read_chunk(&mut body, deadline, 0).await?.unwrap_or_default();
        if declared_size == Some(first_chunk.len()) {
            // The chunk is copied, because it would retain the connection's whole read buffer.
            return Ok(ReceivedBody {
                bytes: Bytes::copy_from_slice(&first_chunk),
                ..Default::default()
            });
        }
        Box::pin(self.read_remaining_chunks(body, first_chunk, declared_size, deadline)).await
    }

    /// Returns `None` at the end of the body.
    async fn read_chunk(
        &self,
        body: &mut Incoming,
        deadline: Instant,
        received_bytes: usize,
    ) -> Result<Option<Bytes>, BodyReadError> {
        match timeout_at(deadline, body.frame()).await {
            Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) => Err(BodyReadError::Disconnected { received_bytes }),
            Err(_) => Err(BodyReadError::TimedOut { timeout: self.limits.upload_timeout }),
        }
    }

    async fn read_remaining_chunks(
        &self,
        mut body: Incoming,
        first_chunk: Bytes,
        declared_size: Option<usize>,
        mut deadline: Instant,
    ) -> Result<ReceivedBody, BodyReadError> {
        let limit = self.limits.max_payload;
        let mut upload = Upload::Buffered { buffer: Vec::new(), permit: None };
        let mut size = 0;
        let mut next_chunk = Some(first_chunk);
        while let Some(chunk) = next_chunk {
            size += chunk.len();
            if size > limit {
                return Err(BodyReadError::BodyTooLarge { limit });
            }
            let started_at = Instant::now();
            self.reserve_space(&mut upload, size, declared_size).await?;
            match &mut upload {
                Upload::Buffered { buffer, .. } | Upload::Reserved { buffer, .. } => {
                    buffer.extend_from_slice(&chunk);
                }
                Upload::Spilled { file, .. } => file.append_bytes(&chunk).await?,
            }
            drop(chunk);
            // The verifier's own waits must not count against the sender.
            deadline += started_at.elapsed();
            next_chunk = self.read_chunk(&mut body, deadline, size).await?;
        }
        Ok(match upload {
            Upload::Buffered { buffer, permit } | Upload::Reserved { buffer, permit } => {
                ReceivedBody {
                    bytes: buffer.into_boxed_slice().into(),
                    permit,
                    ..Default::default()
                }
            }
            Upload::Spilled { mut file, permit } => {
                let _load_permit = self.acquire_load_permit(size).await;
                ReceivedBody {
                    bytes: file.load_bytes().await?,
                    file: Some(file),
                    permit,
                    _load_permit,
                }
            }
        })
    }

    /// Makes room for `upload` to grow to `size` bytes, and moves it to disk if memory has none.
    async fn reserve_space(
        &self,
        upload: &mut Upload,
        size: usize,
        declared_size: Option<usize>,
    ) -> Result<(), BodyReadError> {
        let expected_size = declared_size.unwrap_or(size);
        let (buffer, permit) = match upload {
            Upload::Buffered { buffer, permit } => (buffer, permit),
            Upload::Reserved { .. } => return Ok(()),
            Upload::Spilled { permit, .. } => {
                let has_space = try_grow_permit(&self.disk_permits, permit, expected_size);
                return if has_space { Ok(()) } else { Err(BodyReadError::DiskExhausted) };
            }
        };
        let reserved_size = if size > MIN_BYTES_BEFORE_RESERVE { expected_size } else { size };
        if try_grow_permit(&self.buffer_permits, permit, reserved_size) {
            if declared_size == Some(reserved_size) {
                buffer.reserve_exact(reserved_size - buffer.len());
            }
            return Ok(());
        }
        let mut disk_permit = None;
        if try_grow_permit(&self.disk_permits, &mut disk_permit, expected_size)
            && let Ok(mut file) = SpillFile::create().await
        {
            file.append_bytes(buffer).await?;
            *upload = Upload::Spilled { file, permit: disk_permit };
            return Ok(());
        }
        // One permit covers the whole body, so that two partial uploads cannot deadlock.
        let permit =
            self.acquire_load_permit(declared_size.unwrap_or(self.limits.max_payload)).await;
        buffer.reserve_exact(expected_size - buffer.len());
        *upload = Upload::Reserved { buffer: mem::take(buffer), permit };
        Ok(())
    }

    async fn acquire_load_permit(&self, size: usize) -> Permit {
        self.load_permits.clone().acquire_many_owned(to_permit_count(size)).await.ok()
    }
}

/// Extends `permit` to cover `size` bytes. Returns `false` if `semaphore` has too few permits.
fn try_grow_permit(semaphore: &Arc<Semaphore>, permit: &mut Permit, size: usize) -> bool {
    let held_count = permit.as_ref().map_or(0, |permit| permit.num_permits() as u32);
    let missing_count = to_permit_count(size).saturating_sub(held_count);
    let Ok(mut grown) = semaphore.clone().try_acquire_many_owned(missing_count) else {
        return false;
    };
    if let Some(held) = permit.take() {
        grown.merge(held);
    }
    *permit = Some(grown);
    true
}

fn to_permit_count(bytes: usize) -> u32 {
    bytes.div_ceil(KIB).try_into().unwrap_or(u32::MAX)
}
