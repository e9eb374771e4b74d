//! A subscriber that reads the whole log at random intervals.

use std::time::Duration;

use crate::{
    domain::{event_log::Cursor, ids::LogPosition, metadata::StoreMetadata, time::MonotonicTime},
    repository::{Filter, Repository, RequestError, TransactionError},
};

pub const REMOVAL_LIFETIME: Duration = Duration::from_secs(2);

pub struct Subscriber {
    cursor: Cursor,
    last_read_at: MonotonicTime,
}

impl Subscriber {
    pub fn new(metadata: &StoreMetadata, now: MonotonicTime) -> Self {
        Self { cursor: Cursor::new(metadata, metadata.last_event), last_read_at: now }
    }

    /// Asserts that it receives every event since its last read, purged or not. It may get an error
    /// instead only if that read is older than `REMOVAL_LIFETIME`.
    pub fn read_new_events(&mut self, repository: &mut Repository, now: MonotonicTime) {
        let metadata = repository.store.get_metadata().unwrap();
        let cursor = self.cursor.to_string().parse().unwrap();
        match repository.read_watch_page(&Filter::default(), cursor) {
            Ok(page) => {
                let positions: Vec<_> = page.entries.iter().map(|entry| entry.position).collect();
                let expected = (self.cursor.after.0 + 1..=metadata.last_event.0).map(LogPosition);
                assert_eq!(positions, Vec::from_iter(expected));
                // The second read advances the cursor past the removals that the first restored.
                let page =
                    repository.read_watch_page(&Filter::default(), page.next_cursor).unwrap();
                assert!(page.is_caught_up && page.entries.is_empty());
                *self = Self { cursor: page.next_cursor, last_read_at: now };
            }
            Err(TransactionError::Request(RequestError::Cursor(error))) => {
                assert!(self.last_read_at <= now - REMOVAL_LIFETIME, "{error}");
                *self = Self::new(&metadata, now);
            }
            Err(error) => panic!("{error}"),
        }
    }
}
