//! The write-ahead log, which is the one commit point of sled and the LSM trees. A commit is one
//! write and one sync. Files are reused, because a sync that allocates no space is faster.
//!
//! A frame is a length, a checksum and a [`Commit`]. A length of zero follows the last frame.

use std::{
    fs::{self, File},
    io, mem,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut, Bytes};
use hookproof_proto::limits::{KIB, MIB};
use prost::Message;

use super::{
    bit_error::{BitPosition, locate_bit_error},
    commit::{Commit, PAYLOADS_TAG},
    data_directory::list_files,
    layout::{WAL_FILE, is_wal_file},
};

const HEADER_BYTES: usize = 8;
/// The first byte of every encoded commit.
const COMMIT_NUMBER_TAG: u8 = 8;
/// A larger commit is written in pieces, to avoid a copy of its payloads.
pub const MAX_COPIED_COMMIT_BYTES: usize = 8 * MIB;
/// In a larger frame, damage to several bits would too often pass for one flipped bit.
const MAX_CORRECTED_COMMIT_BYTES: usize = MIB;
/// A file doubles, in steps within these bounds, because a sync that changes its size is slower.
const MIN_GROWTH_BYTES: usize = 128 * KIB;
const MAX_GROWTH_BYTES: usize = MIB;

pub struct Wal {
    directory: PathBuf,
    files: Vec<WalFile>,
    /// The index of the file that receives commits. `None` until the next commit selects one.
    active_index: Option<usize>,
    end_offset: usize,
}

struct WalFile {
    file: File,
    size: usize,
    /// No commit in the file has a higher number.
    last_commit: u64,
}

pub struct LoggedCommit {
    pub commit: Commit,
    /// If a flipped bit was corrected: the frame, which `commit` refers to, and that bit.
    pub corrected_frame: Option<(Bytes, BitPosition)>,
}

impl LoggedCommit {
    pub fn is_corrected_in(&self, value: &[u8]) -> bool {
        self.corrected_frame
            .as_ref()
            .is_some_and(|(frame, bit)| bit.locate_in(frame, value).is_some())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum WalScan {
    /// Follows the frames' lengths, up to the terminator.
    Frames,
    /// Also finds the frames that follow a destroyed length, and those from a file's earlier use.
    WholeFile,
}

/// Returns the readable commits whose number is greater than `after`, in no particular order. An
/// unreadable commit leaves a gap in their numbers.
pub fn read_commits(directory: &Path, scan: WalScan, after: u64) -> io::Result<Vec<LoggedCommit>> {
    let mut commits = Vec::new();
    for path in list_files(directory, is_wal_file)? {
        commits.extend(parse_commits(fs::read(path)?.into(), scan, after));
    }
    Ok(commits)
}

fn parse_commits(mut remaining: Bytes, scan: WalScan, after: u64) -> Vec<LoggedCommit> {
    let mut commits = Vec::new();
    while !remaining.is_empty() {
        let declared = parse_frame(&remaining, 0);
        let (frame, bit) = match declared {
            Some((length, 0)) => (remaining.slice(..length), None),
            _ if let Some((frame, bit)) = correct_frame(&remaining) => (frame, Some(bit)),
            _ if scan == WalScan::WholeFile => {
                let is_frame = |offset: &usize| {
                    remaining.get(offset + HEADER_BYTES) == Some(&COMMIT_NUMBER_TAG)
                        && matches!(parse_frame(&remaining[*offset..], 0), Some((_, 0)))
                };
                remaining.advance((1..remaining.len()).find(is_frame).unwrap_or(remaining.len()));
                continue;
            }
            Some((length, _)) => {
                remaining.advance(length);
                continue;
            }
            None => break,
        };
        remaining.advance(frame.len());
        // The number is the first field, so an earlier commit need not be decoded.
        let number = prost::encoding::decode_varint(&mut &frame[HEADER_BYTES + 1..]);
        if number.is_ok_and(|number| number > after)
            && let Ok(commit) = Commit::decode(frame.slice(HEADER_BYTES..))
        {
            commits.push(LoggedCommit { commit, corrected_frame: bit.map(|bit| (frame, bit)) });
        }
    }
    commits
}

/// Returns the size of the frame at the start of `bytes`, and the XOR of its stored and computed
/// checksums. The bits of `length_mask` are flipped in its length.
fn parse_frame(mut bytes: &[u8], length_mask: u32) -> Option<(usize, u32)> {
    let length = (bytes.try_get_u32().ok()? ^ length_mask) as usize;
    let checksum = bytes.try_get_u32().ok()?;
    let body = bytes.get(..length).filter(|_| length > 0)?;
    Some((HEADER_BYTES + length, checksum ^ crc32fast::hash(body)))
}

/// Returns a copy of the frame at the start of `bytes`, if one flipped bit is its only damage.
fn correct_frame(bytes: &[u8]) -> Option<(Bytes, BitPosition)> {
    let has_valid_length = |shift: u32| parse_frame(bytes, 1 << shift).filter(|frame| frame.1 == 0);
    let (length, syndrome) = (0..u32::BITS).find_map(has_valid_length).or(parse_frame(bytes, 0))?;
    if syndrome.count_ones() > 1 && length > MAX_CORRECTED_COMMIT_BYTES {
        return None;
    }
    let mut frame = bytes[..length].to_vec();
    // A flip in the header needs no correction, since only the body is used.
    let mut bit = BitPosition(0);
    if syndrome.count_ones() > 1 {
        bit = locate_bit_error(syndrome, length - HEADER_BYTES)?.add_bytes(HEADER_BYTES);
        bit.flip_in(&mut frame);
    }
    Some((frame.into(), bit))
}

fn encode_header(length: usize, checksum: u32) -> io::Result<[u8; HEADER_BYTES]> {
    let length = u32::try_from(length).map_err(io::Error::other)?;
    Ok((u64::from(length) << u32::BITS | u64::from(checksum)).to_be_bytes())
}

impl Wal {
    /// No existing file is overwritten until a checkpoint covers `last_commit`.
    pub fn open(directory: &Path, last_commit: u64) -> io::Result<Self> {
        let mut files = Vec::new();
        for path in list_files(directory, is_wal_file)? {
            let file = File::options().write(true).open(path)?;
            let size = file.metadata()?.len() as usize;
            if size > 0 {
                // A killed sender may have written its last commit without syncing it.
                file.sync_data()?;
            }
            files.push(WalFile { file, size, last_commit: if size > 0 { last_commit } else { 0 } });
        }
        Ok(Self { directory: directory.into(), files, active_index: None, end_offset: 0 })
    }

    /// Makes `commit` durable, and returns it with its encoded size. Up to
    /// `MAX_COPIED_COMMIT_BYTES`, the result shares no memory with the commit's requests.
    pub fn append_commit(
        &mut self,
        mut commit: Commit,
        checkpointed_commit: u64,
    ) -> io::Result<(Commit, usize)> {
        let index = match self.active_index {
            Some(index) => index,
            None => self.select_file(checkpointed_commit)?,
        };
        let (active, length) = (&mut self.files[index], commit.encoded_len());
        active.last_commit = commit.number;
        if length > MAX_COPIED_COMMIT_BYTES {
            active.write_large_frame(&mut commit, self.end_offset)?;
        } else {
            commit = Commit::decode(active.write_frame(&commit, length, self.end_offset)?)?;
        }
        active.file.sync_data()?;
        self.end_offset += HEADER_BYTES + length;
        Ok((commit, length))
    }

    /// Activates a file that has no commit after `checkpointed_commit`, and returns its index.
    fn select_file(&mut self, checkpointed_commit: u64) -> io::Result<usize> {
        let free_index = self.files.iter().position(|file| file.last_commit <= checkpointed_commit);
        if free_index.is_none() {
            let mut paths = (1..).map(|index| self.directory.join(format!("{WAL_FILE}-{index}")));
            let path = paths.find(|path| !path.exists()).expect("the range is unbounded");
            let (directory, file) = (File::open(&self.directory)?, File::create_new(path)?);
            directory.sync_all()?;
            self.files.push(WalFile { file, size: 0, last_commit: 0 });
        }
        self.end_offset = 0;
        Ok(*self.active_index.insert(free_index.unwrap_or(self.files.len() - 1)))
    }

    /// Ends the active file, so that it can be reused once a checkpoint covers its commits.
    pub fn seal_active_file(&mut self) {
        self.active_index = None;
    }

    /// Truncates the files that have no commit after `checkpointed_commit`.
    pub fn truncate_free_files(&mut self, checkpointed_commit: u64) -> io::Result<()> {
        for (index, file) in self.files.iter_mut().enumerate() {
            if file.size > 0
                && file.last_commit <= checkpointed_commit
                && Some(index) != self.active_index
            {
                file.file.set_len(0)?;
                file.size = 0;
                file.file.sync_all()?;
            }
        }
        Ok(())
    }
}

impl WalFile {
    /// Returns the encoded commit, whose size is `length`.
    fn write_frame(&mut self, commit: &Commit, length: usize, offset: usize) -> io::Result<Bytes> {
        let mut frame = Vec::with_capacity(length + 2 * HEADER_BYTES);
        frame.put_bytes(0, HEADER_BYTES);
        commit.encode_raw(&mut frame);
        let header = encode_header(length, crc32fast::hash(&frame[HEADER_BYTES..]))?;
        frame[..HEADER_BYTES].copy_from_slice(&header);
        frame.put_bytes(0, HEADER_BYTES);
        let end = offset + frame.len();
        if end > self.size {
            self.size = end + self.size.clamp(MIN_GROWTH_BYTES, MAX_GROWTH_BYTES);
            self.file.write_all_at(&vec![0; self.size - end], end as u64)?;
        }
        self.file.write_all_at(&frame, offset as u64)?;
        Ok(Bytes::from(frame).slice(HEADER_BYTES..HEADER_BYTES + length))
    }

    /// Protobuf allows fields in any order, so the payloads can follow the rest one at a time.
    fn write_large_frame(&mut self, commit: &mut Commit, offset: usize) -> io::Result<()> {
        let payloads = mem::take(&mut commit.payloads);
        let (mut hasher, mut end) = (crc32fast::Hasher::new(), offset + HEADER_BYTES);
        let mut write_piece = |piece: &mut Vec<u8>| {
            hasher.update(piece);
            self.file.write_all_at(piece, end as u64)?;
            end += piece.len();
            piece.clear();
            io::Result::Ok(())
        };
        let mut piece = commit.encode_to_vec();
        for row in &payloads {
            prost::encoding::message::encode(PAYLOADS_TAG, row, &mut piece);
            if piece.len() >= MIN_GROWTH_BYTES {
                write_piece(&mut piece)?;
            }
        }
        write_piece(&mut piece)?;
        commit.payloads = payloads;
        self.size = self.size.max(end + HEADER_BYTES);
        self.file.write_all_at(&[0; HEADER_BYTES], end as u64)?;
        let header = encode_header(end - offset - HEADER_BYTES, hasher.finalize())?;
        self.file.write_all_at(&header, offset as u64)
    }
}
