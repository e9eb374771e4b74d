//! One connection, behind blocking calls. Any failure closes the connection, which
//! also aborts its transaction, and the next call reconnects.

use std::{
    mem,
    pin::pin,
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::{SinkExt, future::try_join_all};
use hookproof_proto::limits::MIB;
use tokio::{
    runtime::{Builder, Runtime},
    task::AbortHandle,
    time::timeout,
};
use tokio_postgres::{Client, Row, Statement, error::SqlState, types::ToSql};

use super::{config::PostgresConfig, heartbeat::SharedActivity, pooler::check_exclusive_sessions};
use crate::store::error::{Result, StoreError};

/// A server that takes longer than this to respond is treated as unavailable.
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
/// A query that transfers payloads gets this much more time for each MiB.
const TRANSFER_TIMEOUT_PER_MIB: Duration = Duration::from_secs(4);
/// For this long after a connection attempt fails, calls fail immediately with the same error.
const RECONNECT_DELAY: Duration = Duration::from_millis(200);

/// Every query is meant to use an index. Plans are cached while the tables are still small, when
/// the planner would prefer other methods and then keep them as the tables grow.
const SESSION_SETTINGS: &str = "
    SET idle_in_transaction_session_timeout = '3s';
    SET default_transaction_isolation = 'read committed';
    SET plan_cache_mode = force_generic_plan; SET jit = off; SET enable_seqscan = off;
    SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
/// The server counts the time that a message spends in transit as idle time.
const DISABLE_IDLE_TIMEOUT: &str =
    "SELECT set_config('idle_in_transaction_session_timeout', '0', true)";

#[cfg(test)]
thread_local! {
    /// The round trips of this thread's sessions, except those that prepare statements.
    pub static ROUND_TRIP_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

type Parameters<'a> = Vec<&'a (dyn ToSql + Sync)>;
pub type Query<'a> = (&'static str, Parameters<'a>);

struct Connection {
    client: Client,
    statements: HashMap<&'static str, Statement>,
    driver_task: AbortHandle,
    /// Whether `SESSION_SETTINGS` are in effect.
    is_configured: bool,
}

pub struct Session {
    pub config: PostgresConfig,
    connection: Option<Connection>,
    last_connect_error: Option<(Instant, StoreError)>,
    /// When a call last failed.
    pub last_failure_at: Option<Instant>,
    pub activity: SharedActivity,
    /// The time that the next call gets in addition to `QUERY_TIMEOUT`.
    pub additional_timeout: Duration,
    runtime: Runtime,
}

impl Session {
    /// The first call connects.
    pub fn new(config: PostgresConfig) -> Result<Self> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| StoreError::Failed(error.to_string()))?;
        Ok(Self {
            config,
            connection: None,
            last_connect_error: None,
            last_failure_at: None,
            activity: SharedActivity::default(),
            additional_timeout: Duration::ZERO,
            runtime,
        })
    }

    /// Connects, and fails if a pooler would share the server's session with other clients.
    pub fn open(config: PostgresConfig) -> Result<Self> {
        let mut session = Self::new(config)?;
        let (connection, probe) = (session.open_connection()?, session.open_connection()?);
        let check = check_exclusive_sessions([&connection.client, &probe.client]);
        session.runtime.block_on(async { timeout(QUERY_TIMEOUT, check).await }).map_err(
            |_| {
                StoreError::Unavailable(format!(
                    "two connections were not both served within {QUERY_TIMEOUT:?}; \
                 a pooler must have four free sessions for each sender"
                ))
            },
        )??;
        session.connection = Some(connection);
        Ok(session)
    }

    /// Runs statements that have no parameters, without preparing them.
    pub fn run_script(&mut self, sql: &str) -> Result<()> {
        self.run_operation(async |connection| Ok(connection.client.batch_execute(sql).await?))
    }

    /// Sends `queries` in one round trip, in order, and returns the rows of each.
    pub fn run_pipeline(&mut self, queries: &[Query<'_>]) -> Result<Vec<Vec<Row>>> {
        self.run_operation(async |connection| Ok(connection.run_pipeline(queries).await?))
    }

    pub fn run_query(&mut self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        Ok(self.run_pipeline(&[(sql, parameters)])?.swap_remove(0))
    }

    /// Runs a `COPY … FROM STDIN`, whose input is the concatenation of `chunks`.
    pub fn copy_in(&mut self, sql: &'static str, chunks: Vec<Bytes>) -> Result<()> {
        self.run_operation(async |connection| {
            let mut sink = pin!(connection.client.copy_in(sql).await?);
            for chunk in chunks {
                sink.feed(chunk).await?;
            }
            sink.finish().await?;
            Ok(())
        })
    }

    /// Gives the next call enough time to transfer `byte_count` bytes over a slow network.
    pub fn extend_timeouts(&mut self, byte_count: usize) -> Result<()> {
        if byte_count >= MIB {
            self.run_query(DISABLE_IDLE_TIMEOUT, vec![])?;
            self.additional_timeout = TRANSFER_TIMEOUT_PER_MIB * (byte_count / MIB) as u32;
        }
        Ok(())
    }

    /// Runs a transaction's first `queries`. On a lock timeout, rolls back and returns `None`.
    pub fn try_begin_transaction(
        &mut self,
        queries: &[Query<'_>],
    ) -> Result<Option<Vec<Vec<Row>>>> {
        self.run_operation(async |connection| match connection.run_pipeline(queries).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                connection.client.batch_execute("ROLLBACK").await?;
                Ok(None)
            }
            result => Ok(Some(result?)),
        })
    }

    fn run_operation<T>(
        &mut self,
        operation: impl AsyncFnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        #[cfg(test)]
        ROUND_TRIP_COUNT.set(ROUND_TRIP_COUNT.get() + 1);
        let result = self.connect_and_run(operation);
        if result.is_err() {
            self.last_failure_at = Some(Instant::now());
            self.close_connection();
        }
        result
    }

    fn connect_and_run<T>(
        &mut self,
        operation: impl AsyncFnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let query_timeout = QUERY_TIMEOUT + mem::take(&mut self.additional_timeout);
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.open_connection()?,
        };
        let connection = self.connection.insert(connection);
        let future = async {
            if !mem::replace(&mut connection.is_configured, true) {
                connection.client.batch_execute(SESSION_SETTINGS).await?;
            }
            operation(connection).await
        };
        self.activity.lock().query_ends_at = Some(Instant::now() + query_timeout);
        let result = self.runtime.block_on(async { timeout(query_timeout, future).await });
        let mut activity = self.activity.lock();
        activity.query_ends_at = Some(Instant::now());
        activity.has_timed_out |= result.is_err();
        result.map_err(|_| {
            StoreError::Unavailable(format!("query timed out after {query_timeout:?}"))
        })?
    }

    fn open_connection(&mut self) -> Result<Connection> {
        if let Some((time, error)) = &self.last_connect_error
            && time.elapsed() < RECONNECT_DELAY
        {
            return Err(error.clone());
        }
        match self.runtime.block_on(self.config.open_connection()) {
            Ok((client, driver)) => Ok(Connection {
                client,
                statements: HashMap::default(),
                driver_task: self.runtime.spawn(driver).abort_handle(),
                is_configured: false,
            }),
            Err(error) => {
                self.last_connect_error = Some((Instant::now(), error.clone()));
                Err(error)
            }
        }
    }

    fn close_connection(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.driver_task.abort();
            // Lets the aborted task drop its socket now, so that the server releases its locks.
            self.runtime.block_on(tokio::task::yield_now());
        }
    }
}

impl Connection {
    async fn run_pipeline(
        &mut self,
        queries: &[Query<'_>],
    ) -> std::result::Result<Vec<Vec<Row>>, tokio_postgres::Error> {
        let mut unprepared = Vec::from_iter(queries.iter().map(|(sql, _)| *sql));
        unprepared.retain(|sql| !self.statements.contains_key(sql));
        let prepared = try_join_all(unprepared.iter().map(|sql| self.client.prepare(sql))).await?;
        self.statements.extend(unprepared.into_iter().zip(prepared));
        let results = queries
            .iter()
            .map(|(sql, parameters)| self.client.query(&self.statements[sql], parameters));
        try_join_all(results).await
    }
}
