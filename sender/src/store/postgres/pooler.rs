//! Detects a pooler that shares server sessions between its clients, as PgBouncer does in
//! transaction mode. The store's settings and prepared statements would reach the pool's other
//! clients, and LISTEN would receive nothing.

use tokio_postgres::{Client, SimpleQueryMessage};

use crate::store::error::{Result, StoreError};

/// The start time distinguishes the backends of different servers.
const SELECT_BACKEND: &str =
    "SELECT pg_backend_pid() || ' ' || extract(epoch FROM pg_postmaster_start_time())";
/// Which client sends each probe. A pool that reuses its most recent session gives both clients
/// the same one, and a pool that rotates its sessions gives one client two in a row. The pattern
/// repeats because the traffic of other clients can hide either effect once.
const PROBE_ORDER: [usize; 12] = [0, 0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 1];

/// Fails unless each of `clients` has a server session of its own. Changes no session's state.
pub async fn check_exclusive_sessions(clients: [&Client; 2]) -> Result<()> {
    let mut backends = [None, None];
    for index in PROBE_ORDER {
        let backend = identify_backend(clients[index]).await?;
        let previous = backends[index].replace(backend.clone());
        if previous.is_some_and(|previous| previous != backend) || backends[0] == backends[1] {
            return Err(StoreError::Failed(
                "--database-url names a connection pooler in transaction or statement mode, and \
                 the sender needs sessions of its own; connect directly to PostgreSQL, or through \
                 a pool with pool_mode=session"
                    .into(),
            ));
        }
    }
    Ok(())
}

/// Uses the simple query protocol, which leaves no prepared statement in the session.
async fn identify_backend(client: &Client) -> Result<String> {
    let messages = client.simple_query(SELECT_BACKEND).await?;
    let backend = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    });
    Ok(backend.unwrap_or_default().into())
}
