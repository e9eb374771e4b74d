//! Renews the lease while the store's thread is too busy to, for example with a slow read.
//!
//! A renewal claims that this sender will commit the results of its attempts. It is therefore made
//! only while the store's thread is running queries: a sender that is stuck elsewhere, or whose
//! queries time out or cannot connect, loses its claims.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use crate::{
    domain::ids::OwnerId,
    store::error::{Result, StoreError},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The store's thread renews the lease every second when it is not busy.
const MAX_RENEWAL_AGE: Duration = Duration::from_millis(1500);
/// The store's thread counts as stuck once this much time has passed since its last query.
const MAX_QUERY_GAP: Duration = Duration::from_secs(2);
/// A renewal that takes longer fails, which leaves time to reconnect before the lease expires.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(3);

/// What the store's thread has done last.
#[derive(Default)]
pub struct Activity {
    /// The owner whose lease it renewed, and when.
    pub last_renewal: Option<(OwnerId, Instant)>,
    /// The deadline of the query that is running, or else the time at which the last one ended.
    pub query_ends_at: Option<Instant>,
    /// Whether a query has timed out since the last commit.
    pub has_timed_out: bool,
}

impl Activity {
    fn get_owner_to_renew(&self, now: Instant) -> Option<OwnerId> {
        let (owner, renewed_at) = self.last_renewal?;
        let is_progressing = !self.has_timed_out && now <= self.query_ends_at? + MAX_QUERY_GAP;
        (is_progressing && now >= renewed_at + MAX_RENEWAL_AGE).then_some(owner)
    }
}

pub type SharedActivity = Arc<Mutex<Activity>>;

/// Returns only when a renewal through `client` fails.
pub async fn run_heartbeat(client: &Client, activity: &SharedActivity) -> Result<()> {
    loop {
        let owner = activity.lock().get_owner_to_renew(Instant::now());
        if let Some(OwnerId(owner)) = owner {
            // Unlike an insert, this cannot restore a lease that was released or has been removed.
            let sql = format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED;
                 UPDATE hookproof_senders SET expires = clock_timestamp() + interval '8 seconds'
                 WHERE owner = {};
                 COMMIT",
                owner as i64
            );
            timeout(RENEWAL_TIMEOUT, client.batch_execute(&sql)).await.map_err(|_| {
                StoreError::Unavailable(format!("renewal timed out after {RENEWAL_TIMEOUT:?}"))
            })??;
        }
        sleep(CHECK_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_is_renewed_only_while_the_store_is_busy_with_queries() {
        let started_at = Instant::now();
        let to_instant = |seconds| started_at + Duration::from_secs(seconds);
        for (case, query_ends_at, has_timed_out, now, is_renewed) in [
            ("the store has just renewed it", 20, false, 1, false),
            ("a slow query is running", 20, false, 15, true),
            ("between two queries of a long transaction", 29, false, 30, true),
            ("stuck outside a query", 1, false, 4, false),
            ("a query is running again after a timeout", 40, true, 25, false),
        ] {
            let activity = Activity {
                last_renewal: Some((OwnerId(7), started_at)),
                query_ends_at: Some(to_instant(query_ends_at)),
                has_timed_out,
            };
            let expected = is_renewed.then_some(OwnerId(7));
            assert_eq!(activity.get_owner_to_renew(to_instant(now)), expected, "{case}");
        }
    }
}
