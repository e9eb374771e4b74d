//! Idle connections by origin, with one limit for all origins.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use foldhash::HashMap;

/// Many servers close an idle connection after five seconds, which would race with its reuse.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// An idle TLS connection takes about 10 KiB, and a plain one almost nothing.
const MAX_TLS_CONNECTIONS: usize = 2048;

fn is_tls(origin: &str) -> bool {
    origin.starts_with("https:")
}

pub struct ConnectionPool<Connection> {
    max_connections: usize,
    connection_count: usize,
    tls_connection_count: usize,
    /// Each queue is in order of `expires_at`.
    queues: HashMap<String, VecDeque<IdleConnection<Connection>>>,
}

struct IdleConnection<Connection> {
    connection: Connection,
    expires_at: Instant,
}

impl<Connection> ConnectionPool<Connection> {
    pub fn new(max_connections: usize) -> Self {
        Self {
            max_connections,
            connection_count: 0,
            tls_connection_count: 0,
            queues: HashMap::default(),
        }
    }

    /// Removes the most recently used connection to `origin`, so that surplus ones expire.
    pub fn take_connection(&mut self, origin: &str, now: Instant) -> Option<Connection> {
        let idle = self.queues.get_mut(origin)?.pop_back_if(|idle| idle.expires_at > now)?;
        self.connection_count -= 1;
        self.tls_connection_count -= usize::from(is_tls(origin));
        Some(idle.connection)
    }

    /// A full pool drops `connection` and evicts none, so that a cycle through more origins than
    /// the pool holds still reuses some connections.
    pub fn put_connection(&mut self, origin: &str, connection: Connection, now: Instant) {
        if self.connection_count == self.max_connections
            || is_tls(origin) && self.tls_connection_count == MAX_TLS_CONNECTIONS
        {
            return;
        }
        self.tls_connection_count += usize::from(is_tls(origin));
        self.connection_count += 1;
        let idle = IdleConnection { connection, expires_at: now + IDLE_TIMEOUT };
        match self.queues.get_mut(origin) {
            Some(queue) => queue.push_back(idle),
            None => {
                self.queues.insert(origin.to_owned(), VecDeque::from([idle]));
            }
        }
    }

    /// Returns the expired connections, so that the caller can close them outside its lock.
    pub fn remove_expired(&mut self, now: Instant) -> Vec<Connection> {
        let mut expired = Vec::new();
        self.queues.retain(|origin, queue| {
            while let Some(idle) = queue.pop_front_if(|idle| idle.expires_at <= now) {
                expired.push(idle.connection);
                self.tls_connection_count -= usize::from(is_tls(origin));
            }
            !queue.is_empty()
        });
        self.connection_count -= expired.len();
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_gets_only_its_own_connections_newest_first() {
        let (mut pool, now) = (ConnectionPool::new(8), Instant::now());
        for (origin, connection) in [("a", 1), ("b", 2), ("a", 3)] {
            pool.put_connection(origin, connection, now);
        }
        let taken = ["a", "a", "a", "c", "b"].map(|origin| pool.take_connection(origin, now));
        assert_eq!(taken, [Some(3), Some(1), None, None, Some(2)]);
        assert_eq!(pool.connection_count, 0);
    }

    #[test]
    fn a_full_pool_accepts_connections_again_after_expiry() {
        let (mut pool, start) = (ConnectionPool::new(2), Instant::now());
        pool.put_connection("a", 1, start);
        pool.put_connection("b", 2, start + IDLE_TIMEOUT / 2);
        pool.put_connection("c", 3, start + IDLE_TIMEOUT / 2);
        let now = start + IDLE_TIMEOUT;
        assert_eq!(["a", "c"].map(|origin| pool.take_connection(origin, now)), [None, None]);
        assert_eq!(pool.remove_expired(now), [1]);
        pool.put_connection("c", 4, now);
        assert_eq!(["b", "c"].map(|origin| pool.take_connection(origin, now)), [Some(2), Some(4)]);
    }
}
