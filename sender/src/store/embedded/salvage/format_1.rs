//! Reads the layout of format 1, in which every table is in sled.
//!
//! Adjacent rows of a numbered table share one compressed block. Each row is encoded as the
//! difference between its id and the previous row's, its length, and its bytes. A block is split
//! into chunks, whose key is the table's byte, the id of the block's last row, the chunk's index
//! and the number of chunks.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use foldhash::HashSet;
use prost::encoding::decode_varint;

use super::{
    format_1_keys::{
        DELIVERIES, EVENTS, PAYLOADS, RECORDS, SPECS, build_chunk_key, parse_chunk_key,
    },
    inspection::Inspection,
    table_writer::{SourceTable, TableWriter},
    tree::{Entry, join_chunks},
};
use crate::store::{
    embedded::layout::CHUNK_BYTES, error::Result, format::KeyValueChange,
    salvage_report::TableIntegrity,
};

/// LZ4 cannot compress by more than this factor, so a block that declares more is damaged.
const MAX_COMPRESSION_RATIO: usize = 256;

type Block = BTreeMap<u64, Bytes>;

impl Inspection {
    pub(super) fn copy_format_1_tables(&self, writer: &mut TableWriter<'_>) -> Result<()> {
        let TableIntegrity { payloads, specs, events, deliveries, .. } = self.integrity;
        self.copy_blocks(PAYLOADS, SourceTable::Payloads, payloads, writer)?;
        self.copy_blocks(SPECS, SourceTable::Specs, specs, writer)?;
        self.copy_blocks(EVENTS, SourceTable::Events, events, writer)?;
        self.copy_blocks(DELIVERIES, SourceTable::AllDeliveries, deliveries, writer)?;
        let damaged_pages = self.find_damaged_record_pages();
        self.visit_chunked_values(RECORDS, |key, chunks| {
            let is_damaged =
                |ids: &HashSet<_>| chunks.iter().any(|chunk| ids.contains(&chunk.page_id));
            if damaged_pages.as_ref().is_none_or(is_damaged) {
                writer.report.possibly_stale_records.insert(key.into());
            }
            let value = Some(join_chunks(chunks).into());
            writer.write_record(KeyValueChange { key: key.into(), value })
        })
    }

    fn copy_blocks(
        &self,
        table: u8,
        source: SourceTable,
        is_intact: bool,
        writer: &mut TableWriter<'_>,
    ) -> Result<()> {
        let mut chunks: Vec<Entry> = Vec::new();
        let mut current_block = None;
        self.visit_table(table, |key, entry| {
            let Some((last_id, chunk_count)) = parse_chunk_key(&key) else { return Ok(()) };
            if key == build_chunk_key(table, last_id, 0, chunk_count) {
                current_block = Some((last_id, chunk_count));
                chunks.clear();
            } else if current_block != Some((last_id, chunk_count))
                || key != build_chunk_key(table, last_id, chunks.len(), chunk_count)
            {
                return Ok(());
            }
            chunks.push(entry);
            if chunks.len() != chunk_count || (!is_intact && has_stale_chunk(&chunks)) {
                return Ok(());
            }
            let Some(block) = decode_chunks(&chunks, false) else { return Ok(()) };
            // If the bytes as stored are no valid block, that confirms their correction.
            let is_corrected = chunks.iter().any(|chunk| chunk.corrected_bit.is_some());
            let as_stored = is_corrected.then(|| decode_chunks(&chunks, true)).flatten();
            for (id, value) in block {
                let is_altered =
                    as_stored.as_ref().is_some_and(|stored| stored.get(&id) != Some(&value));
                writer.write_row(source, id, Some(value), is_altered)?;
            }
            Ok(())
        })
    }

    /// Returns the pages of the records table that lost a message, or `None` if any may have.
    fn find_damaged_record_pages(&self) -> Option<HashSet<u64>> {
        if self.integrity.records {
            return Some(HashSet::default());
        }
        let unreadable = self.pages.defects.iter().filter(|defect| !defect.is_corrected);
        let ids: HashSet<_> = unreadable.map(|defect| defect.page_id).collect::<Option<_>>()?;
        let mut leaves = self.leaves.iter().filter(|leaf| leaf.overlaps_table(RECORDS));
        (self.has_all_commits && leaves.any(|leaf| ids.contains(&leaf.page_id))).then_some(ids)
    }
}

/// A block's chunks are written in order. One that is older than both of its neighbours missed a
/// rewrite, which the block's length would reveal only in its first or last chunk.
fn has_stale_chunk(chunks: &[Entry]) -> bool {
    let first_and_last_lsn = chunks[0].lsn.min(chunks[chunks.len() - 1].lsn);
    first_and_last_lsn != u64::MAX && chunks.iter().any(|chunk| chunk.lsn < first_and_last_lsn)
}

fn decode_chunks(chunks: &[Entry], should_revert_corrections: bool) -> Option<Block> {
    let mut compressed = Vec::with_capacity(chunks.len() * CHUNK_BYTES);
    for chunk in chunks {
        let start = compressed.len();
        compressed.extend_from_slice(&chunk.value);
        if let Some(bit) = chunk.corrected_bit.filter(|_| should_revert_corrections) {
            bit.add_bytes(start).flip_in(&mut compressed);
        }
    }
    decompress_block(&compressed)
}

fn decompress_block(compressed: &[u8]) -> Option<Block> {
    let (size, body) = lz4_flex::block::uncompressed_size(compressed).ok()?;
    if size > body.len() * MAX_COMPRESSION_RATIO {
        return None;
    }
    let buffer = lz4_flex::block::decompress(body, size).ok()?;
    parse_block((buffer.len() == size).then_some(buffer)?.into())
}

/// Returns `None` unless `buffer` consists of one or more complete rows.
fn parse_block(mut buffer: Bytes) -> Option<Block> {
    let (mut rows, mut id) = (Block::new(), 0u64);
    while buffer.has_remaining() {
        id = id.checked_add(decode_varint(&mut buffer).ok()?)?;
        let size = decode_varint(&mut buffer).ok()? as usize;
        rows.insert(id, (size <= buffer.len()).then(|| buffer.split_to(size))?);
    }
    (!rows.is_empty()).then_some(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arbitrary_block_is_rejected_or_read_within_bounds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted_count = 0;
        for _ in 0..2000 {
            let max_byte = if rng.bool() { 3 } else { u8::MAX };
            let bytes: Bytes = (0..rng.usize(..24)).map(|_| rng.u8(..=max_byte)).collect();
            let Some(block) = parse_block(bytes.clone()) else { continue };
            assert!(block.values().map(Bytes::len).sum::<usize>() <= bytes.len());
            accepted_count += 1;
        }
        assert!(accepted_count > 100);
    }
}
