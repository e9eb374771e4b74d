//! Streams large payloads with COPY. As arguments of a query, the driver would copy them twice.

use bytes::Bytes;
use hookproof_proto::limits::KIB;

use super::{rows::to_bigint, session::Session};
use crate::store::{
    changes::{Changes, PayloadChange},
    error::Result,
};

const COPY_PAYLOADS: &str = "COPY hookproof_payloads (id, payload) FROM STDIN (FORMAT binary)";
/// The signature of the binary format, no flags and no extension.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: &[u8] = b"\xff\xff";
const CHUNK_BYTES: usize = 256 * KIB;

/// Inserts the new payloads of `changes`, in the session's current transaction.
pub fn upload_payloads(session: &mut Session, changes: &Changes) -> Result<()> {
    let mut chunks = vec![Bytes::from_static(COPY_HEADER)];
    for (id, change) in &changes.payloads {
        let PayloadChange::Put(payload) = change else { continue };
        // A row is its number of fields, and then each field's length and value.
        let row_header = [
            &2i16.to_be_bytes()[..],
            &8i32.to_be_bytes(),
            &to_bigint(*id).to_be_bytes(),
            &(payload.len() as i32).to_be_bytes(),
        ];
        chunks.push(row_header.concat().into());
        chunks.extend(payload.chunks(CHUNK_BYTES).map(|chunk| payload.slice_ref(chunk)));
    }
    chunks.push(Bytes::from_static(COPY_TRAILER));
    session.copy_in(COPY_PAYLOADS, chunks)
}
