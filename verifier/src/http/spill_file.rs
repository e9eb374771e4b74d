//! A temporary file for an upload that does not fit in the memory for uploads.

use std::io;

use bytes::Bytes;
use hookproof_proto::limits::KIB;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt},
};

/// Each open file retains a buffer of up to this size.
const MAX_BUFFER_BYTES: usize = 128 * KIB;

/// The file has no name, so the system deletes it when it is closed, also after a crash.
pub struct SpillFile {
    file: File,
    size: usize,
}

impl SpillFile {
    pub async fn create() -> io::Result<Self> {
        let mut file = File::from_std(tokio::task::spawn_blocking(tempfile::tempfile).await??);
        file.set_max_buf_size(MAX_BUFFER_BYTES);
        Ok(Self { file, size: 0 })
    }

    pub fn get_size(&self) -> usize {
        self.size
    }

    pub async fn append_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.size += bytes.len();
        self.file.write_all(bytes).await
    }

    /// Reads the whole file, and rewinds it for `get_reader`.
    pub async fn load_bytes(&mut self) -> io::Result<Bytes> {
        self.file.flush().await?;
        self.file.rewind().await?;
        let mut bytes = vec![0; self.size];
        self.file.read_exact(&mut bytes).await?;
        self.file.rewind().await?;
        Ok(bytes.into())
    }

    pub fn get_reader(&mut self) -> &mut File {
        &mut self.file
    }
}
