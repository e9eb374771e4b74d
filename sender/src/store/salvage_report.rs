//! What the copy of a damaged store found. `repository::reconcile` makes the copied rows consistent.

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringTreemap;

use crate::domain::ids::PayloadId;

/// Whether each table matched its checksum. In one that did not, rows can be missing or stale, and
/// removed rows can have returned.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TableIntegrity {
    pub deliveries: bool,
    pub specs: bool,
    pub payloads: bool,
    pub events: bool,
    pub records: bool,
}

impl TableIntegrity {
    pub const ALL_INTACT: Self =
        Self { deliveries: true, specs: true, payloads: true, events: true, records: true };

    /// Whether every delivery that lost a row can be named, and every endpoint is current. The
    /// deliveries table and the log each list all deliveries.
    pub fn is_loss_identifiable(self) -> bool {
        self.records && (self.deliveries || self.events)
    }
}

#[derive(Default)]
pub struct SalvageReport {
    pub integrity: TableIntegrity,
    /// A superset of the copied specs.
    pub spec_ids: RoaringTreemap,
    /// A superset of the copied payloads, each with an upper bound on its size.
    pub payload_extents: BTreeMap<PayloadId, usize>,
    /// The specs and payloads in which a flipped bit was corrected.
    pub corrected_specs: RoaringTreemap,
    pub corrected_payloads: RoaringTreemap,
    /// The keys of the records whose latest change may be lost.
    pub possibly_stale_records: BTreeSet<Vec<u8>>,
}
