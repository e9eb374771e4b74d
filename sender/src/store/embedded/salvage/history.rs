//! Verifies the files of the LSM trees, and reads the blocks of a damaged tree one by one.

use std::{
    fs::{self, File},
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use hookproof_proto::limits::{KIB, MIB};
use lsm_tree::{
    coding::Decode,
    file::{MAGIC_BYTES, TABLES_FOLDER},
    table::{
        Block, DataBlock,
        block::{BlockType, Header, decoder::ParsedItem},
    },
};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::page_table::read_with_holes;
use crate::store::{
    embedded::{
        bit_error::BitPosition,
        history::manifest::{TableFile, list_tables, locate_manifest, parse_manifest},
        layout::TreeKind,
    },
    error::Result,
    format::keys::SEARCH_INDEX_PREFIX,
};

/// Startup verifies this much of the tables. The rest is verified block by block when it is read.
const STARTUP_VERIFIED_BYTES: u64 = 64 * MIB as u64;
/// The search for a flipped bit takes quadratic time, so these limit it for each tree.
const MAX_CORRECTED_BLOCK_BYTES: usize = 128 * KIB;
const MAX_FAILED_CORRECTION_COUNT: usize = 2;

/// Returns whether each tree in `tree_mask` has its manifest and all of its tables.
pub fn is_history_intact(data_directory: &Path, tree_mask: u32) -> bool {
    let mut remaining_bytes = STARTUP_VERIFIED_BYTES;
    // The loss of records cannot be repaired automatically, so they are verified first.
    let mut kinds = TreeKind::ALL;
    kinds.sort_by_key(|kind| (*kind != TreeKind::Records, *kind == TreeKind::Payloads));
    kinds.into_iter().filter(|kind| kind.is_in(tree_mask)).all(|kind| {
        let Some(tables) = list_tables(&kind.get_path(data_directory)) else { return false };
        tables.iter().all(|table| {
            let Ok(size) = fs::metadata(&table.path).map(|file| file.len()) else { return false };
            let Some(rest) = remaining_bytes.checked_sub(size) else { return true };
            remaining_bytes = rest;
            hash_file(&table.path) == table.checksum
        })
    })
}

fn hash_file(path: &Path) -> Option<u128> {
    let (mut file, mut hasher, mut buffer) = (File::open(path).ok()?, Xxh3::new(), [0; 64 * KIB]);
    loop {
        match file.read(&mut buffer).ok()? {
            0 => return Some(hasher.digest128()),
            size => hasher.update(&buffer[..size]),
        }
    }
}

/// A file that cannot be opened is empty, which is an ordinary defect.
fn read_file(path: &Path) -> Vec<u8> {
    let Ok(file) = File::open(path) else { return Vec::new() };
    let mut content = vec![0; file.metadata().map_or(0, |metadata| metadata.len() as usize)];
    read_with_holes(&file, &mut content, 0);
    content
}

/// Flips the one bit that makes `bytes` valid, and returns it. Leaves `bytes` as is if there is none.
fn correct_bit(bytes: &mut [u8], is_valid: impl Fn(&[u8]) -> bool) -> Option<BitPosition> {
    (0..8 * bytes.len()).map(BitPosition).find(|bit| {
        bit.flip_in(bytes);
        let is_corrected = is_valid(bytes);
        if !is_corrected {
            bit.flip_in(bytes);
        }
        is_corrected
    })
}

pub enum SalvagedItem<'a> {
    /// A key and its value. `None` removes the key.
    Change(&'a [u8], Option<&'a [u8]>),
    /// The table's changes between two keys are lost. `None` is the end of the table.
    Gap { after: &'a [u8], before: Option<&'a [u8]> },
}

struct TableSalvage {
    path: PathBuf,
    /// The range of each valid data block with its header, or `None` for a gap.
    blocks: Vec<Option<Range<usize>>>,
    /// A 128-bit hash confirms each correction, so the result is certain.
    corrected_bits: Vec<BitPosition>,
}

pub struct TreeSalvage {
    pub kind: TreeKind,
    /// From the oldest to the newest.
    tables: Vec<TableSalvage>,
    /// Whether the set of tables and their order are known.
    pub has_manifest: bool,
    /// Whether every row is readable.
    pub is_complete: bool,
    pub defect_count: usize,
    failed_correction_count: usize,
}

impl TreeSalvage {
    pub fn from_files(kind: TreeKind, data_directory: &Path) -> Self {
        let path = kind.get_path(data_directory);
        let intact_list = list_tables(&path);
        let defect_count = intact_list.is_none().into();
        let list = intact_list.or_else(|| recover_table_list(&path));
        let mut tree = Self {
            kind,
            tables: Vec::new(),
            has_manifest: list.is_some(),
            is_complete: list.is_some(),
            defect_count,
            failed_correction_count: 0,
        };
        for file in list.unwrap_or_else(|| list_table_files(&path)).into_iter().rev() {
            tree.add_table(file);
        }
        tree
    }

    /// A table starts with its data blocks, and the first block of another type ends them.
    fn add_table(&mut self, TableFile { path, checksum }: TableFile) {
        let mut content = read_file(&path);
        self.defect_count += usize::from(Some(xxh3_128(&content)) != checksum);
        let mut table = TableSalvage { path, blocks: Vec::new(), corrected_bits: Vec::new() };
        let mut offset = 0;
        loop {
            let header = read_header(&mut content, offset, &mut table.corrected_bits);
            if header.is_some_and(|header| header.block_type != BlockType::Data) {
                break;
            }
            let block = header.and_then(|header| {
                let start = offset + Header::serialized_len();
                let end = start + header.data_length as usize;
                let bit = self.verify_block(content.get_mut(start..end)?, header)?;
                table.corrected_bits.extend(bit.map(|bit| bit.add_bytes(start)));
                Some(offset..end)
            });
            let is_block_start = |offset: &usize| content[*offset..].starts_with(&MAGIC_BYTES);
            let next_offset = match header {
                Some(header) => {
                    Some(offset + Header::serialized_len() + header.data_length as usize)
                }
                None => (offset + 1..content.len()).find(is_block_start),
            };
            self.is_complete &= block.is_some();
            table.blocks.push(block);
            let Some(next_offset) = next_offset else { break };
            offset = next_offset;
        }
        self.tables.push(table);
    }

    /// Returns `None` if `data` is invalid, and otherwise the bit that was corrected, if any.
    fn verify_block(&mut self, data: &mut [u8], header: Header) -> Option<Option<BitPosition>> {
        let is_valid = |data: &[u8]| xxh3_128(data) == header.checksum.into_u128();
        if is_valid(data) {
            return Some(None);
        }
        let should_search = data.len() <= MAX_CORRECTED_BLOCK_BYTES
            && self.failed_correction_count < MAX_FAILED_CORRECTION_COUNT;
        let bit = should_search.then(|| correct_bit(data, is_valid)).flatten();
        self.failed_correction_count += usize::from(bit.is_none());
        bit.map(Some)
    }

    /// Returns whether every gap is within the search index, which a repair rebuilds.
    pub fn has_all_source_records(&self) -> Result<bool> {
        let mut has_all = self.has_manifest;
        self.visit_items(|item| {
            if let SalvagedItem::Gap { after, before } = item {
                let is_index_key = |key: &[u8]| key.starts_with(SEARCH_INDEX_PREFIX);
                has_all &= is_index_key(after) && before.is_some_and(is_index_key);
            }
            Ok(())
        })?;
        Ok(has_all)
    }

    /// Visits the changes of each table in order of key, from the oldest table to the newest.
    pub fn visit_items(
        &self,
        mut visitor: impl FnMut(SalvagedItem<'_>) -> Result<()>,
    ) -> Result<()> {
        for table in &self.tables {
            let mut content = read_file(&table.path);
            table.corrected_bits.iter().for_each(|bit| bit.flip_in(&mut content));
            let (mut last_key, mut is_in_gap) = (Vec::new(), false);
            for range in &table.blocks {
                let Some(range) = range.clone() else {
                    is_in_gap = true;
                    continue;
                };
                let mut stored = content.get(range).unwrap_or_default();
                let block = Block::from_reader(&mut stored, self.kind.get_compression())?;
                let block = DataBlock::new(block);
                for item in block.iter() {
                    let item = item.materialize(block.as_slice());
                    let key = &item.key.user_key[..];
                    if std::mem::take(&mut is_in_gap) {
                        visitor(SalvagedItem::Gap { after: &last_key, before: Some(key) })?;
                    }
                    // The first version of a key is its newest.
                    if key != last_key {
                        let value = (!item.is_tombstone()).then_some(&item.value[..]);
                        visitor(SalvagedItem::Change(key, value))?;
                        key.clone_into(&mut last_key);
                    }
                }
            }
            if is_in_gap {
                visitor(SalvagedItem::Gap { after: &last_key, before: None })?;
            }
        }
        Ok(())
    }
}

fn read_header(
    content: &mut [u8],
    offset: usize,
    corrected_bits: &mut Vec<BitPosition>,
) -> Option<Header> {
    let bytes = content.get_mut(offset..offset + Header::serialized_len())?;
    let parse_header = |mut bytes: &[u8]| Header::decode_from(&mut bytes).ok();
    if parse_header(bytes).is_none() {
        let bit = correct_bit(bytes, |bytes| parse_header(bytes).is_some())?;
        corrected_bits.push(bit.add_bytes(offset));
    }
    parse_header(bytes)
}

/// Returns the files in the tree's directory of tables, in descending order of id.
fn list_table_files(tree_path: &Path) -> Vec<TableFile> {
    let tables = list_numbered_files(&tree_path.join(TABLES_FOLDER), "");
    tables.into_iter().map(|path| TableFile { path, checksum: None }).collect()
}

/// Returns the files whose name is `prefix` and a number, in descending order of that number.
fn list_numbered_files(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut files: Vec<(u64, PathBuf)> = entries
        .filter_map(|entry| {
            Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?, entry.path()))
        })
        .collect();
    files.sort_unstable();
    files.into_iter().rev().map(|(_, path)| path).collect()
}

/// Returns the tables of a manifest with one flipped bit, or else of one that lists every file.
fn recover_table_list(tree_path: &Path) -> Option<Vec<TableFile>> {
    let checksum = locate_manifest(tree_path).map(|(_, checksum)| checksum);
    let is_valid = |manifest: &[u8]| {
        checksum.is_some_and(|checksum| (xxh3_128(manifest) ^ checksum).count_ones() <= 1)
    };
    let files = list_table_files(tree_path);
    list_numbered_files(tree_path, "v").into_iter().find_map(|path| {
        let mut manifest = read_file(&path);
        let is_verified = is_valid(&manifest) || correct_bit(&mut manifest, is_valid).is_some();
        let tables = parse_manifest(tree_path, &manifest)?;
        let is_listed = |file: &TableFile| tables.iter().any(|table| table.path == file.path);
        (is_verified || (tables.len() == files.len() && files.iter().all(is_listed)))
            .then_some(tables)
    })
}
