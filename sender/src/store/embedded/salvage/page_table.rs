//! Replays sled's log, to find the messages that make up each page.
//!
//! A log sequence number (LSN) is a byte's position in the log: its segment's number times the
//! segment size, plus its offset.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use foldhash::{HashMap, HashSet};

use super::{
    node::{Link, NodeHeader, parse_link, parse_node},
    segment::{
        BLOB_LINK, BLOB_METADATA, BLOB_NODE, FREE_PAGE, LINK, MESSAGE_HEADER_BYTES, Message, NODE,
        SEGMENT_BYTES, SEGMENT_HEADER_BYTES, SegmentItem, find_segment_number,
        parse_segment_header, read_item,
    },
};
use crate::store::embedded::bit_error::BitPosition;

const SEGMENT_SIZE: u64 = SEGMENT_BYTES as u64;
const DISK_BLOCK_BYTES: usize = 4096;
/// A blob file starts with a checksum and its message's kind.
const BLOB_HEADER_BYTES: usize = 5;

/// Where the replay ends. A defect past the log's durable part can be a write torn by a crash, and
/// the messages that follow such a write are not consistent without it.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplayEnd {
    /// Where sled's recovery ends.
    FirstDefect,
    FirstUncorrectableDefect,
    EndOfLog,
}

pub struct Defect {
    pub lsn: u64,
    pub is_corrected: bool,
    pub page_id: Option<u64>,
}

pub struct Fragment {
    pub lsn: u64,
    file_offset: u64,
    length: usize,
    blob_id: Option<i64>,
    /// Relative to the body.
    pub corrected_bit: Option<BitPosition>,
}

pub struct Page {
    /// `None` for a free page, and for sled's own metadata.
    pub node: Option<NodeHeader>,
    /// The node, and then its links.
    pub fragments: Vec<Fragment>,
}

pub struct PageTable {
    directory: PathBuf,
    file: File,
    pub pages: HashMap<u64, Page>,
    /// The defects before `end_lsn`, in ascending order.
    pub defects: Vec<Defect>,
    /// The end of the last message that was replayed.
    end_lsn: u64,
    /// The log was once durable up to here.
    stable_lsn: u64,
}

struct SegmentLocation {
    file_offset: u64,
    has_corrected_header: bool,
}

impl PageTable {
    pub fn from_log(directory: &Path, end: ReplayEnd) -> io::Result<Self> {
        let mut table = Self {
            directory: directory.into(),
            file: File::open(directory.join("db"))?,
            pages: HashMap::default(),
            defects: Vec::new(),
            end_lsn: 0,
            stable_lsn: read_snapshot_lsn(directory)?,
        };
        let segments = table.locate_segments(end)?;
        let first_unstable_number = table.stable_lsn / SEGMENT_SIZE;
        let mut expected_number = first_unstable_number;
        let mut buffer = Vec::new();
        for (number, location) in segments {
            let is_stable = number < first_unstable_number;
            let end = if is_stable { ReplayEnd::EndOfLog } else { end };
            if end != ReplayEnd::EndOfLog && number != expected_number {
                break;
            }
            expected_number += u64::from(!is_stable);
            table.read_segment(location.file_offset, &mut buffer)?;
            if !table.replay_segment(&mut buffer, number, &location, end) {
                break;
            }
        }
        table.defects.retain(|defect| defect.lsn < table.end_lsn);
        Ok(table)
    }

    /// Whether the log ends before a point that was once durable.
    pub fn is_truncated(&self) -> bool {
        self.end_lsn < self.stable_lsn
    }

    /// A crash can leave a defect in a segment that is being reused, which no page refers to.
    pub fn has_defect_in_live_segment(&self) -> bool {
        let numbers: HashSet<_> =
            self.defects.iter().map(|defect| defect.lsn / SEGMENT_SIZE).collect();
        let mut fragments = self.pages.values().flat_map(|page| &page.fragments);
        fragments.any(|fragment| numbers.contains(&(fragment.lsn / SEGMENT_SIZE)))
    }

    /// Returns the fragment's body, corrected.
    pub fn read_fragment(&self, fragment: &Fragment) -> io::Result<Bytes> {
        if let Some(blob_id) = fragment.blob_id {
            return Ok(self.read_blob(blob_id));
        }
        let mut body = vec![0; fragment.length];
        self.file.read_exact_at(&mut body, fragment.file_offset)?;
        if let Some(bit) = fragment.corrected_bit {
            bit.flip_in(&mut body);
        }
        Ok(body.into())
    }

    /// An unreadable blob is empty, which is not a valid node or link.
    fn read_blob(&self, blob_id: i64) -> Bytes {
        let path = self.directory.join("blobs").join(blob_id.to_string());
        let content = Bytes::from(fs::read(path).unwrap_or_default());
        content.slice(BLOB_HEADER_BYTES.min(content.len())..)
    }

    fn locate_segments(&mut self, end: ReplayEnd) -> io::Result<BTreeMap<u64, SegmentLocation>> {
        let mut segments = BTreeMap::new();
        let mut buffer = Vec::new();
        for file_offset in (0..self.file.metadata()?.len()).step_by(SEGMENT_BYTES) {
            let mut header = [0; SEGMENT_HEADER_BYTES];
            read_with_holes(&self.file, &mut header, file_offset);
            if let Some(header) = parse_segment_header(header) {
                self.stable_lsn = self.stable_lsn.max(header.stable_lsn);
                let has_corrected_header = header.is_corrected;
                segments
                    .insert(header.number, SegmentLocation { file_offset, has_corrected_header });
            } else if end != ReplayEnd::FirstDefect {
                self.read_segment(file_offset, &mut buffer)?;
                if let Some(number) = find_segment_number(&buffer) {
                    let location = SegmentLocation { file_offset, has_corrected_header: true };
                    segments.entry(number).or_insert(location);
                }
            }
        }
        Ok(segments)
    }

    fn read_segment(&self, file_offset: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.resize(SEGMENT_SIZE.min(self.file.metadata()?.len() - file_offset) as usize, 0);
        read_with_holes(&self.file, buffer, file_offset);
        Ok(())
    }

    /// Returns `false` if the replay ends in this segment.
    fn replay_segment(
        &mut self,
        segment: &mut [u8],
        number: u64,
        location: &SegmentLocation,
        end: ReplayEnd,
    ) -> bool {
        let base_lsn = number * SEGMENT_SIZE;
        if location.has_corrected_header && !self.add_defect(base_lsn, true, None, end) {
            return false;
        }
        self.end_lsn = base_lsn;
        let mut next_offset = Some(SEGMENT_HEADER_BYTES);
        while let Some(offset) = next_offset {
            let lsn = base_lsn + offset as u64;
            let item;
            (item, next_offset) = read_item(segment, offset, number);
            let (message, bit) = match item {
                SegmentItem::Intact(message) => (message, None),
                SegmentItem::Corrected(message, bit) if self.add_defect(lsn, true, None, end) => {
                    (message, Some(bit))
                }
                // sled's recovery leaves a remainder of exactly this size without padding.
                SegmentItem::Unreadable { .. }
                    if end == ReplayEnd::EndOfLog
                        && offset + MESSAGE_HEADER_BYTES == SEGMENT_BYTES =>
                {
                    self.end_lsn = base_lsn + SEGMENT_SIZE;
                    break;
                }
                SegmentItem::Unreadable { page_id }
                    if self.add_defect(lsn, false, page_id, end) =>
                {
                    continue;
                }
                _ => return false,
            };
            self.end_lsn = base_lsn + next_offset.unwrap_or(SEGMENT_BYTES) as u64;
            let body = &segment[message.body.clone()];
            let is_blob = matches!(message.kind, BLOB_METADATA | BLOB_NODE | BLOB_LINK);
            let fragment = Fragment {
                lsn,
                file_offset: location.file_offset + message.body.start as u64,
                length: body.len(),
                blob_id: (&body[..]).try_get_i64_le().ok().filter(|_| is_blob),
                corrected_bit: bit
                    .filter(|_| !is_blob)
                    .and_then(|bit| bit.locate_in(segment, body)),
            };
            self.apply_message(&message, body, fragment);
        }
        true
    }

    /// Returns whether the replay continues past the defect.
    fn add_defect(
        &mut self,
        lsn: u64,
        is_corrected: bool,
        page_id: Option<u64>,
        end: ReplayEnd,
    ) -> bool {
        self.defects.push(Defect { lsn, is_corrected, page_id });
        end == ReplayEnd::EndOfLog || (end == ReplayEnd::FirstUncorrectableDefect && is_corrected)
    }

    fn apply_message(&mut self, message: &Message, body: &[u8], fragment: Fragment) {
        let blob = fragment.blob_id.map(|blob_id| self.read_blob(blob_id));
        let body = blob.as_deref().unwrap_or(body);
        match message.kind {
            NODE | BLOB_NODE => {
                let node = parse_node(body).map(|(header, _)| header);
                self.pages.insert(message.page_id, Page { node, fragments: vec![fragment] });
            }
            LINK | BLOB_LINK => {
                // A link whose node is absent is superseded by a later copy of the whole node.
                if let Some(Page { node: Some(node), fragments }) =
                    self.pages.get_mut(&message.page_id)
                {
                    node.is_merging |= matches!(parse_link(body), Some(Link::StartMerge));
                    fragments.push(fragment);
                }
            }
            FREE_PAGE..=BLOB_METADATA => {
                self.pages.insert(message.page_id, Page { node: None, fragments: vec![fragment] });
            }
            _ => {}
        }
    }
}

/// Fills each disk block that cannot be read with zeros, which makes it an ordinary defect.
pub fn read_with_holes(file: &File, buffer: &mut [u8], file_offset: u64) {
    if file.read_exact_at(buffer, file_offset).is_ok() {
        return;
    }
    let offsets = (file_offset..).step_by(DISK_BLOCK_BYTES);
    for (block, offset) in buffer.chunks_mut(DISK_BLOCK_BYTES).zip(offsets) {
        if file.read_exact_at(block, offset).is_err() {
            block.fill(0);
        }
    }
}

/// sled names the snapshot that it writes at startup after the end of the recovered log.
fn read_snapshot_lsn(directory: &Path) -> io::Result<u64> {
    let mut lsn = 0;
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        let digits = name.to_str().and_then(|name| name.strip_prefix("snap.")).unwrap_or_default();
        lsn = lsn.max(u64::from_str_radix(digits, 16).unwrap_or(0));
    }
    Ok(lsn)
}
