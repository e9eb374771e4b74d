//! Creates and migrates the schema.

use std::time::Duration;

use prost::Message;

use super::{rows::to_bigint, session::Session};
use crate::{
    domain::metadata::StoreMetadata,
    store::{
        error::{Result, StoreError},
        format::{FORMAT_VERSION, MetadataRecord, generate_metadata},
    },
};

/// The script at index n migrates the schema from format n to n + 1.
const MIGRATIONS: [&str; FORMAT_VERSION as usize] =
    [include_str!("schema_1.sql"), include_str!("schema_2.sql")];

/// The lock's key includes the schema, so stores in one database do not block each other.
pub const ACQUIRE_LOCK: &str =
    "SELECT pg_advisory_xact_lock(hashtext('hookproof'), hashtext(current_schema()))";
/// Unlike the catalog cache, `pg_tables` shows what was committed while waiting for the lock.
const FIND_METADATA_TABLE: &str =
    "SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'hookproof_head'";
/// The counters are null after the migration from format 1, which has them in the metadata.
const SET_FORMAT: &str = "
    INSERT INTO hookproof_head AS stored (format, head, last_delivery, last_event) VALUES ($1, $2, $3, $4)
    ON CONFLICT (single) DO UPDATE SET format = $1,
        last_delivery = coalesce(stored.last_delivery, $3), last_event = coalesce(stored.last_event, $4)";
/// The sequence is behind after a migration, an import or logical replication, and never while a
/// sender is taking ids from it.
const ADVANCE_SEQUENCE: &str = "
    SELECT setval('hookproof_delivery_ids', last_delivery) FROM hookproof_head, hookproof_delivery_ids
    WHERE last_delivery >= last_value + is_called::integer";
/// A migration builds an index over every stored delivery.
const MIGRATION_TIMEOUT: Duration = Duration::from_hours(1);

/// Holds the store's lock throughout, so that senders can start concurrently. Every released sender
/// checks the format under that lock in each transaction, so an older one commits nothing afterwards.
pub fn migrate_schema(session: &mut Session) -> Result<()> {
    session.run_script(&format!("BEGIN; {ACQUIRE_LOCK}"))?;
    let (mut found, mut record) = (0, generate_metadata());
    if !session.run_query(FIND_METADATA_TABLE, vec![])?.is_empty()
        && let Some(row) =
            session.run_query("SELECT format, head FROM hookproof_head", vec![])?.first()
    {
        found = row.get::<_, i32>(0) as u32;
        if found > FORMAT_VERSION {
            return Err(StoreError::NewerFormat { found, supported: FORMAT_VERSION });
        }
        record = MetadataRecord::decode(row.get::<_, &[u8]>(1))?;
    }
    for migration in &MIGRATIONS[found as usize..] {
        session.additional_timeout = MIGRATION_TIMEOUT;
        session.run_script(migration)?;
    }
    let StoreMetadata { last_delivery, last_event, .. } = record.into();
    let (head, last_delivery, last_event) =
        (record.encode_to_vec(), to_bigint(last_delivery), to_bigint(last_event));
    session.run_pipeline(&[
        (SET_FORMAT, vec![&(FORMAT_VERSION as i32), &head, &last_delivery, &last_event]),
        (ADVANCE_SEQUENCE, vec![]),
        ("COMMIT", vec![]),
    ])?;
    Ok(())
}
