//! Reads a tree's list of tables without `lsm-tree`, which does not verify that list, and deletes
//! every table that is not on it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Cursor},
    path::{Path, PathBuf},
};

use bytes::Buf;
use lsm_tree::file::{CURRENT_VERSION_FILE, TABLES_FOLDER};
use xxhash_rust::xxh3::xxh3_128;

pub struct TableFile {
    pub path: PathBuf,
    /// The XXH3 hash of the whole file, if it is known.
    pub checksum: Option<u128>,
}

/// Returns the path of the current manifest, and its checksum.
pub fn locate_manifest(tree_path: &Path) -> Option<(PathBuf, u128)> {
    let content = fs::read(tree_path.join(CURRENT_VERSION_FILE)).ok()?;
    let mut content = &content[..];
    let version_id = content.try_get_u64_le().ok()?;
    Some((tree_path.join(format!("v{version_id}")), content.try_get_u128_le().ok()?))
}

/// Returns the tables from the newest to the oldest, or `None` if the manifest is not intact.
pub fn list_tables(tree_path: &Path) -> Option<Vec<TableFile>> {
    let (path, checksum) = locate_manifest(tree_path)?;
    let manifest = fs::read(path).ok().filter(|manifest| xxh3_128(manifest) == checksum)?;
    parse_manifest(tree_path, &manifest)
}

/// Deletes the tables with an id of at least `min_id` that the manifest does not list, or none if
/// the manifest is not intact. Nothing may write to the tree during the call.
pub fn remove_orphan_tables(tree_path: &Path, min_id: u64) -> io::Result<()> {
    let Some(tables) = list_tables(tree_path) else { return Ok(()) };
    let listed_paths: BTreeSet<_> = tables.into_iter().map(|table| table.path).collect();
    let entries = match fs::read_dir(tree_path.join(TABLES_FOLDER)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        result => result?,
    };
    let mut orphan_paths = Vec::new();
    for entry in entries {
        let path = entry?.path();
        let id = path.file_name().and_then(|name| name.to_str()?.parse::<u64>().ok());
        if id.is_some_and(|id| id >= min_id) && !listed_paths.contains(&path) {
            orphan_paths.push(path);
        }
    }
    if !orphan_paths.is_empty() {
        // A power cut must not restore an earlier manifest, which can list these tables.
        File::open(tree_path)?.sync_all()?;
    }
    orphan_paths.into_iter().try_for_each(fs::remove_file)
}

pub fn parse_manifest(tree_path: &Path, manifest: &[u8]) -> Option<Vec<TableFile>> {
    let archive = sfa::Reader::from_reader(&mut Cursor::new(manifest)).ok()?;
    let mut section = manifest.get(archive.toc().section(b"tables")?.pos() as usize..)?;
    let mut tables = Vec::new();
    for _level in 0..section.try_get_u8().ok()? {
        for _run in 0..section.try_get_u8().ok()? {
            for _table in 0..section.try_get_u32_le().ok()? {
                let id = section.try_get_u64_le().ok()?;
                let _checksum_type = section.try_get_u8().ok()?;
                let checksum = Some(section.try_get_u128_le().ok()?);
                let _sequence_number = section.try_get_u64_le().ok()?;
                let path = tree_path.join(TABLES_FOLDER).join(id.to_string());
                tables.push(TableFile { path, checksum });
            }
        }
    }
    Some(tables)
}
