//! Converts between PostgreSQL values and the store's types. A `u64` is stored as the `bigint`
//! with the same bits.

use std::time::Instant;

use bytes::Bytes;
use hookproof_proto::limits::MIB;
use prost::Message;
use tokio_postgres::Row;

use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeliveryId, LogPosition, PayloadId},
        metadata::StoreMetadata,
        time::{ClockReading, MonotonicTime, WallTime},
    },
    store::{
        error::{Result, StoreError},
        format::{
            EventRecord, FORMAT_VERSION, MetadataRecord, decode_delivery, decode_event_record,
        },
    },
};

const MAX_COPIED_PAYLOAD_BYTES: usize = 8 * MIB;

pub fn to_bigint(id: impl Into<u64>) -> i64 {
    id.into() as i64
}

pub fn to_sql_limit(limit: usize) -> i64 {
    limit.try_into().unwrap_or(i64::MAX)
}

pub fn get_unsigned<T: From<u64>>(row: &Row, column: usize) -> T {
    T::from(row.get::<_, i64>(column) as u64)
}

pub fn get_time(row: &Row, column: usize) -> MonotonicTime {
    MonotonicTime::from_micros(row.get(column))
}

pub fn copy_bytes(bytes: &[u8]) -> Result<Bytes> {
    Ok(Bytes::copy_from_slice(bytes))
}

/// A row whose second column is a payload.
struct PayloadRow(Row);

impl AsRef<[u8]> for PayloadRow {
    fn as_ref(&self) -> &[u8] {
        self.0.get(1)
    }
}

/// A large payload keeps the buffer that it was received in. A small one is copied, because it
/// shares that buffer with other rows.
pub fn to_payload(row: Row) -> (PayloadId, Bytes) {
    let (id, row) = (get_unsigned(&row, 0), PayloadRow(row));
    let is_large = row.as_ref().len() > MAX_COPIED_PAYLOAD_BYTES;
    (id, if is_large { Bytes::from_owner(row) } else { Bytes::copy_from_slice(row.as_ref()) })
}

/// Decodes rows that consist of an id and a `bytea` value.
pub fn decode_rows<Id: From<u64>, T>(
    rows: &[Row],
    decode: fn(&[u8]) -> Result<T>,
) -> Result<Vec<(Id, T)>> {
    rows.iter().map(|row| Ok((get_unsigned(row, 0), decode(row.get(1))?))).collect()
}

/// Decodes rows of `id`, `progress`, `log_start` and `log_shift`, which `schema_2.sql` describes.
pub fn decode_deliveries(rows: &[Row]) -> Result<Vec<(DeliveryId, Delivery)>> {
    let decode_row = |row: &Row| {
        let mut delivery = decode_delivery(row.get(1))?;
        if let Some(shift) = row.get::<_, Option<i64>>(3) {
            delivery.history.shift_positions(get_unsigned(row, 2), shift as u64);
        }
        Ok((get_unsigned(row, 0), delivery))
    };
    rows.iter().map(decode_row).collect()
}

/// Decodes rows of `id`, `event` and `previous`.
pub fn decode_events(rows: &[Row]) -> Result<Vec<(LogPosition, EventRecord)>> {
    let decode_row = |row: &Row| {
        let mut event = decode_event_record(row.get(1))?;
        event.set_previous_position(get_unsigned(row, 2));
        Ok((get_unsigned(row, 0), event))
    };
    rows.iter().map(decode_row).collect()
}

pub fn to_key_values(rows: &[Row]) -> Vec<(Vec<u8>, Bytes)> {
    rows.iter().map(|row| (row.get(0), Bytes::copy_from_slice(row.get(1)))).collect()
}

/// Decodes a row of the format version, the metadata, the database's time and the two counters.
pub fn decode_metadata(rows: &[Row]) -> Result<(StoreMetadata, ClockReading)> {
    let row = rows.first().ok_or_else(|| StoreError::Damaged("hookproof_head is empty".into()))?;
    let found = row.get::<_, i32>(0) as u32;
    if found > FORMAT_VERSION {
        return Err(StoreError::NewerFormat { found, supported: FORMAT_VERSION });
    }
    let metadata = StoreMetadata {
        last_delivery: get_unsigned(row, 3),
        last_event: get_unsigned(row, 4),
        ..MetadataRecord::decode(row.get::<_, &[u8]>(1))?.into()
    };
    let wall_time = WallTime::from_micros(row.get(2));
    Ok((metadata, ClockReading::new(wall_time, metadata.clock_offset, Instant::now())))
}
