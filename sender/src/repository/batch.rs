//! Operations that are too large for one transaction.

use hookproof_proto::limits::MIB;

use super::{error::Result, transaction::Transaction};

/// These limits keep each transaction short, so that attempts continue during a large operation.
pub const MAX_BATCH_ROWS: usize = 512;
pub(super) const MAX_BATCH_PAYLOAD_BYTES: usize = 32 * MIB;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchStatus {
    Incomplete,
    /// The batch did nothing, because no row may be removed while a snapshot is being exported.
    Blocked,
    Complete,
}

/// The value holds the operation's cursor and results. Each batch leaves the store consistent, so
/// an interrupted operation can be started again.
pub trait BatchOperation: Clone + Send + 'static {
    fn run_batch(&mut self, transaction: &mut Transaction<'_>) -> Result<BatchStatus>;
}
