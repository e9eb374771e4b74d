//! The lease under which a sender holds its claims. When it expires, other senders repeat them.

use std::time::{Duration, Instant};

use super::session::Session;
use crate::{domain::ids::OwnerId, store::error::Result};

const RENEW_LEASE: &str = "
    INSERT INTO hookproof_senders VALUES ($1, clock_timestamp() + interval '8 seconds', pg_backend_pid())
    ON CONFLICT (owner) DO UPDATE SET expires = excluded.expires, backend = excluded.backend";
/// A sender that is suspended in the middle of a statement or a large transfer does not trigger
/// `idle_in_transaction_session_timeout`. If its lease has expired and its backend holds the
/// advisory lock, this terminates that backend.
const EXPIRE_LEASES: &str = "
    WITH ended AS (
        DELETE FROM hookproof_senders WHERE owner IN (
            SELECT owner FROM hookproof_senders WHERE expires < clock_timestamp() FOR UPDATE SKIP LOCKED)
        RETURNING backend)
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE pid IN (SELECT backend FROM ended) AND pid <> pg_backend_pid() AND usename = current_user
      AND locktype = 'advisory' AND granted AND classid = hashtext('hookproof')::oid";
/// After a database outage every lease has expired. Other senders get this long to renew theirs.
const LEASE_GRACE_PERIOD: Duration = Duration::from_secs(3);

pub struct Lease {
    pub owner: OwnerId,
    /// Whether the database has a lease for `owner`. Claims made before that would look abandoned.
    pub is_registered: bool,
}

impl Lease {
    pub fn with_random_owner() -> Self {
        Self { owner: OwnerId(fastrand::u64(1..)), is_registered: false }
    }

    /// Renews this lease and removes the expired ones. Returns `false` if it skipped the removal
    /// because the grace period is in effect.
    pub fn renew_and_expire_others(&mut self, session: &mut Session) -> Result<bool> {
        session.run_query(RENEW_LEASE, vec![&(self.owner.0 as i64)])?;
        self.is_registered = true;
        session.activity.lock().last_renewal = Some((self.owner, Instant::now()));
        if session.last_failure_at.is_some_and(|time| time.elapsed() <= LEASE_GRACE_PERIOD) {
            return Ok(false);
        }
        session.run_query(EXPIRE_LEASES, vec![])?;
        Ok(true)
    }

    /// Removes the lease, so that other senders take over its claims immediately.
    pub fn release_claims(&self, session: &mut Session) -> Result<()> {
        // BEGIN keeps the server from warning that there is no transaction to roll back.
        let owner = self.owner.0 as i64;
        session.run_script(&format!(
            "BEGIN; ROLLBACK; DELETE FROM hookproof_senders WHERE owner = {owner}"
        ))
    }
}
