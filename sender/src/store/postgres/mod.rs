//! The store that several senders share.
//!
//! A transaction reads a snapshot without a lock, and commits with one call of the SQL function
//! `hookproof_commit`. Under the store's lock, that checks the transaction's `conflict_keys` against
//! the commits since the snapshot, appends its events to the log, and writes its rows. Log positions
//! are therefore committed in order, so a cursor skips nothing, and deduplication, ordering keys and
//! endpoint limits hold across senders with the same code as on sled. After a conflict the engine
//! repeats the transaction, with a lock that `contention` chooses. Attempts run outside transactions,
//! under claims that last as long as their sender's lease.

mod background;
mod config;
mod conflict_keys;
mod contention;
mod error;
mod heartbeat;
mod lease;
mod notifications;
mod payload_upload;
mod pooler;
mod postgres_store;
mod prefetch;
mod queries;
mod row_statements;
mod rows;
mod schema;
mod session;
mod transaction;
mod write;

#[cfg(test)]
pub use self::session::ROUND_TRIP_COUNT;
pub use self::{
    config::{PostgresConfig, PostgresLogin, PostgresStream},
    postgres_store::PostgresStore,
};
