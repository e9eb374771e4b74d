//! The reads that both a single call and a prefetch make.

use super::rows::{get_time, get_unsigned, to_bigint, to_sql_limit};
use crate::store::interface::{QueueEntry, QueueRange};

pub const SELECT_DELIVERIES: &str = "
    SELECT id, progress, log_start, log_shift FROM hookproof_deliveries WHERE id = ANY ($1) ORDER BY id";
pub const SELECT_RECORDS: &str =
    "SELECT key, value FROM hookproof_records WHERE key = ANY ($1) ORDER BY key";
/// Takes the first and the last key of each range.
pub const SELECT_BY_KEY_RANGES: &str = "
    SELECT identity, id FROM unnest($1::bigint[], $2::bigint[]) r (low, high), LATERAL (
        SELECT identity, id FROM hookproof_deliveries WHERE identity BETWEEN low AND high OFFSET 0) found";
/// Takes the arrays of [`to_queue_columns`].
pub const SELECT_QUEUE_ENTRIES: &str = "
    SELECT queue, due, id
    FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[]) r (queue, start_due, start_id, length), LATERAL (
        SELECT due, id FROM hookproof_deliveries
        WHERE lane = queue AND due IS NOT NULL AND (due, id) >= (start_due, start_id)
        ORDER BY due, id LIMIT length) front";

pub fn to_queue_columns(ranges: impl Iterator<Item = QueueRange>) -> [Vec<i64>; 4] {
    let to_row = |QueueRange { queue, start: (due_at, id), limit }| {
        (to_bigint(queue), due_at.as_micros(), to_bigint(id), to_sql_limit(limit))
    };
    ranges.map(to_row).collect::<(_, _, _, _)>().into()
}

pub fn to_queue_entry(row: &tokio_postgres::Row) -> QueueEntry {
    QueueEntry { queue: get_unsigned(row, 0), due_at: get_time(row, 1), id: get_unsigned(row, 2) }
}

/// No key continues its prefix with 64 bytes of 0xff, so this bounds the prefix's range.
pub fn build_prefix_end(prefix: &[u8]) -> Vec<u8> {
    [prefix, &[u8::MAX; 64]].concat()
}
