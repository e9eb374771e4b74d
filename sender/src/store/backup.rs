//! The backup file format: a header line with the format version, then one frame for each
//! [`SnapshotChunk`]. A frame is a length, a CRC-32 and the LZ4-compressed chunk. If the store
//! has a key, that chunk only wraps the encrypted one.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    mem,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use prost::Message;

use super::{
    encryption::Cipher,
    error::{Result, StoreError},
    format::{FORMAT_VERSION, SnapshotChunk},
};

const HEADER_PREFIX: &str = "hookproof backup ";
const MAX_HEADER_BYTES: u64 = 64;

pub fn format_header() -> String {
    format!("{HEADER_PREFIX}{FORMAT_VERSION}\n")
}

fn compress_chunk(chunk: SnapshotChunk) -> Vec<u8> {
    lz4_flex::block::compress_prepend_size(&chunk.encode_to_vec())
}

fn decompress_chunk(body: &[u8]) -> io::Result<SnapshotChunk> {
    let encoded = lz4_flex::block::decompress_size_prepended(body).map_err(io::Error::other)?;
    Ok(SnapshotChunk::decode(Bytes::from(encoded))?)
}

pub fn encode_frame(chunk: SnapshotChunk, cipher: &Cipher) -> Vec<u8> {
    let mut body = compress_chunk(chunk);
    if cipher.is_encrypting() {
        let encrypted_chunk = cipher.encrypt_bytes(&mem::take(&mut body));
        body = compress_chunk(SnapshotChunk { encrypted_chunk, ..SnapshotChunk::default() });
    }
    [&(body.len() as u32).to_be_bytes()[..], &crc32fast::hash(&body).to_be_bytes(), &body].concat()
}

pub struct BackupReader {
    path: PathBuf,
    file: BufReader<File>,
}

impl BackupReader {
    /// Opens a backup, and checks its format version.
    pub fn open(path: &Path) -> Result<Self> {
        let to_error = |error| to_restore_error(path, error);
        let mut file = BufReader::new(File::open(path).map_err(to_error)?);
        let mut header = Vec::new();
        file.by_ref().take(MAX_HEADER_BYTES).read_until(b'\n', &mut header).map_err(to_error)?;
        let header = String::from_utf8_lossy(&header);
        match header.strip_prefix(HEADER_PREFIX).map(|version| version.trim().parse()) {
            Some(Ok(1..=FORMAT_VERSION)) => Ok(Self { path: path.into(), file }),
            Some(Ok(found)) if found > FORMAT_VERSION => {
                Err(StoreError::NewerFormat { found, supported: FORMAT_VERSION })
            }
            _ => Err(to_error(io::Error::other("it is not a Hookproof backup"))),
        }
    }

    pub fn read_chunk(&mut self, cipher: &Cipher) -> Result<SnapshotChunk> {
        let to_error = |error| to_restore_error(&self.path, error);
        let chunk = read_frame(&mut self.file).map_err(to_error)?;
        if chunk.encrypted_chunk.is_empty() {
            return Ok(chunk);
        }
        decompress_chunk(&cipher.decrypt_bytes(&chunk.encrypted_chunk)?).map_err(to_error)
    }
}

fn read_frame(file: &mut impl Read) -> io::Result<SnapshotChunk> {
    let mut prefix = [[0; 4]; 2];
    file.read_exact(prefix.as_flattened_mut()).map_err(|_| io::Error::other("it is cut short"))?;
    let [length, checksum] = prefix.map(u32::from_be_bytes);
    let mut body = Vec::new();
    file.take(length.into()).read_to_end(&mut body)?;
    if crc32fast::hash(&body) != checksum {
        return Err(io::Error::other("it is damaged or cut short"));
    }
    decompress_chunk(&body)
}

fn to_restore_error(path: &Path, error: io::Error) -> StoreError {
    StoreError::Failed(format!("cannot restore {}: {error}", path.display()))
}
