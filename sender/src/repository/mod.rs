//! Every read and write of deliveries and endpoints, implemented once for all stores.

mod attempt;
mod backfill;
mod batch;
mod breaker_bypass;
mod bulk;
mod claim;
mod completion;
mod deferred_payloads;
mod endpoints;
mod enqueue;
mod error;
mod filter;
mod handle;
mod housekeeping;
mod log_page;
mod log_scan;
mod prefetch;
mod publish;
mod published_events;
mod query;
mod queue_scan;
mod reconcile;
mod removal;
mod scheduling;
mod search;
mod search_index;
#[cfg(test)]
mod simulation;
mod snapshot;
mod snapshot_state;
mod tenant_deletion;
mod transaction;
mod unmatched_events;
mod watch_page;

pub use self::{
    attempt::{AttemptCompletion, ClaimedAttempt, SendResult},
    backfill::Backfill,
    batch::{BatchOperation, BatchStatus, MAX_BATCH_ROWS},
    bulk::{BulkAction, BulkOperation, IdempotencyKey},
    enqueue::{NewDelivery, NewEvent},
    error::{RequestError, Result, TransactionError},
    filter::{ENDPOINT_LABEL, EVENT_TYPE_LABEL, Filter, TENANT_LABEL},
    handle::Repository,
    log_scan::LogEntry,
    prefetch::{Lookup, is_group_full},
    publish::NewPublish,
    published_events::{EventCursor, EventRange},
    query::apply_event,
    search_index::SegmentIndexer,
    tenant_deletion::TenantDeletion,
    transaction::{CommittedTransaction, Transaction},
    unmatched_events::{UnmatchedEventRemoval, UnmatchedEventSelector},
    watch_page::WatchPage,
};
