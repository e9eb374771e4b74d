//! Parses one segment of sled's log: a header, and then checksummed messages.

use std::ops::Range;

use bytes::Buf;

use crate::store::embedded::bit_error::{BitPosition, locate_bit_error};

pub const SEGMENT_BYTES: usize = 512 * 1024;
pub const SEGMENT_HEADER_BYTES: usize = 20;
/// The maximum size of a message's header. No message starts in a shorter remainder of a segment.
pub const MESSAGE_HEADER_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 4;

// The kinds of message. `END` pads a segment, and a blob's content is in a file of its own.
const END: u8 = 2;
pub const FREE_PAGE: u8 = 4;
pub const BLOB_METADATA: u8 = 7;
pub const NODE: u8 = 8;
pub const BLOB_NODE: u8 = 9;
pub const LINK: u8 = 10;
pub const BLOB_LINK: u8 = 11;

pub struct SegmentHeader {
    /// Segments are numbered in the order of writing. Their positions in the file are reused.
    pub number: u64,
    /// The log was durable up to this log sequence number when the segment was started.
    pub stable_lsn: u64,
    pub is_corrected: bool,
}

pub struct Message {
    pub kind: u8,
    pub page_id: u64,
    segment_number: u64,
    /// The range of the message's body in its segment.
    pub body: Range<usize>,
    /// The XOR of the stored and the computed checksum.
    syndrome: u32,
}

pub enum SegmentItem {
    Intact(Message),
    /// The message is valid after the correction of this bit of the segment.
    Corrected(Message, BitPosition),
    /// Unreadable bytes. `page_id` is known if they are one message with a plausible header.
    Unreadable {
        page_id: Option<u64>,
    },
}

/// Decodes sled's variable-length integer.
pub fn read_varint(input: &mut &[u8]) -> Option<u64> {
    Some(match u64::from(input.try_get_u8().ok()?) {
        first @ 0..=240 => first,
        first @ 241..=248 => 240 + 256 * (first - 241) + u64::from(input.try_get_u8().ok()?),
        249 => 2288 + u64::from(input.try_get_u16().ok()?),
        first => input.try_get_uint_le(first as usize - 247).ok()?,
    })
}

/// Returns `None` if more than one bit of the header is wrong, or if it was never written.
pub fn parse_segment_header(mut bytes: [u8; SEGMENT_HEADER_BYTES]) -> Option<SegmentHeader> {
    let checksum = !(&bytes[..]).get_u32_le();
    let fields = &mut bytes[CHECKSUM_BYTES..];
    let syndrome = checksum ^ crc32fast::hash(fields);
    if syndrome.count_ones() > 1 {
        locate_bit_error(syndrome, fields.len())?.flip_in(fields);
    }
    let mut fields = &*fields;
    let [lsn, stable_lsn] = [(); 2].map(|()| (fields.get_i64_le() ^ i64::MAX).max(0) as u64);
    let number = lsn / SEGMENT_BYTES as u64;
    let header = SegmentHeader { number, stable_lsn, is_corrected: syndrome != 0 };
    lsn.is_multiple_of(SEGMENT_BYTES as u64).then_some(header)
}

/// Returns the segment number in the first intact message, for a segment that has no header.
pub fn find_segment_number(segment: &[u8]) -> Option<u64> {
    Some(find_intact_message(segment, SEGMENT_HEADER_BYTES, None)?.1.segment_number)
}

/// Parses the message at `offset` if its header is plausible, whatever its checksum.
fn parse_message(segment: &[u8], offset: usize, segment_number: Option<u64>) -> Option<Message> {
    let kind =
        *segment.get(offset + CHECKSUM_BYTES).filter(|kind| (1..=BLOB_LINK).contains(kind))?;
    let mut input = &segment[offset + CHECKSUM_BYTES + 1..];
    let (length, number) = (read_varint(&mut input)?, read_varint(&mut input)?);
    if segment_number.is_some_and(|expected| expected != number) {
        return None;
    }
    let page_id = read_varint(&mut input)?;
    let body_start = segment.len() - input.len();
    let body = input.get(..length as usize)?;
    let (mut checksum, header) = segment[offset..body_start].split_at(CHECKSUM_BYTES);
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(body);
    hasher.update(header);
    let syndrome = !checksum.get_u32_le() ^ hasher.finalize();
    let body = body_start..body_start + body.len();
    Some(Message { kind, page_id, segment_number: number, body, syndrome })
}

fn find_intact_message(
    segment: &[u8],
    first_offset: usize,
    segment_number: Option<u64>,
) -> Option<(usize, Message)> {
    (first_offset..segment.len()).find_map(|offset| {
        let message = parse_message(segment, offset, segment_number)?;
        (message.syndrome == 0).then_some((offset, message))
    })
}

/// Corrects a single flipped bit of the message at `offset`, in place.
fn correct_message(segment: &mut [u8], offset: usize, number: u64) -> Option<SegmentItem> {
    let body_bit = parse_message(segment, offset, Some(number)).and_then(|message| {
        // The checksum covers the body first, and then the header.
        let covered_bytes = message.body.end - offset - CHECKSUM_BYTES;
        let bit = locate_bit_error(message.syndrome, covered_bytes)?;
        (bit.get_byte_index() < message.body.len()).then(|| bit.add_bytes(message.body.start))
    });
    // A flip in the header can change the body's range, so each of its bits is tried.
    let header_end = segment.len().min(offset + MESSAGE_HEADER_BYTES);
    for bit in body_bit.into_iter().chain((8 * offset..8 * header_end).map(BitPosition)) {
        bit.flip_in(segment);
        if let Some(message) = parse_message(segment, offset, Some(number))
            && message.syndrome == 0
        {
            return Some(SegmentItem::Corrected(message, bit));
        }
        bit.flip_in(segment);
    }
    None
}

/// Returns the item at `offset`, and the offset of the next item if the segment has one.
pub fn read_item(segment: &mut [u8], offset: usize, number: u64) -> (SegmentItem, Option<usize>) {
    let item = match parse_message(segment, offset, Some(number)) {
        Some(message) if message.syndrome == 0 => Some(SegmentItem::Intact(message)),
        _ => correct_message(segment, offset, number),
    };
    if let Some(item) = item
        && let SegmentItem::Intact(message) | SegmentItem::Corrected(message, _) = &item
    {
        let has_next =
            message.kind != END && message.body.end + MESSAGE_HEADER_BYTES <= SEGMENT_BYTES;
        let next_offset = has_next.then_some(message.body.end);
        return (item, next_offset);
    }
    let next_offset = find_intact_message(segment, offset + 1, Some(number)).map(|next| next.0);
    let page_id = parse_message(segment, offset, Some(number))
        .filter(|message| Some(message.body.end) == next_offset)
        .map(|message| message.page_id);
    (SegmentItem::Unreadable { page_id }, next_offset)
}
