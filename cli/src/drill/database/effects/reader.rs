//! The drill's own connection to the database. It is read-only, and opens no transaction block.

use hookproof_proto::error::format_chain;
use hookproof_sender::PostgresConfig;
use tokio_postgres::{
    Client,
    types::{ToSql, Type},
};

use super::{
    catalog::{CATALOG_QUERY, Table, quote_identifier},
    links::Row,
    queries::{Layout, RowQuery},
};

/// The planner must prefer an index or a range of pages even if its statistics are stale.
const SESSION_SETTINGS: &str = "SET default_transaction_read_only = on; SET statement_timeout = '30s'; \
    SET enable_seqscan = off; SET jit = off; SET application_name = 'hookproof drill'";

#[derive(Debug, Clone, thiserror::Error)]
pub enum DatabaseError {
    #[error(
        "cannot connect to the database: {0}; check the URL in [database], and that the server is running"
    )]
    Unreachable(String),
    #[error("cannot read the database: {0}")]
    Query(String),
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Query(format_chain(&error))
    }
}

pub struct Reader(Client);

impl Reader {
    pub async fn connect(config: &PostgresConfig) -> Result<Self, DatabaseError> {
        let (client, connection) = config
            .open_connection()
            .await
            .map_err(|error| DatabaseError::Unreachable(error.into_cause()))?;
        tokio::spawn(connection);
        client.batch_execute(SESSION_SETTINGS).await?;
        Ok(Self(client))
    }

    /// Reads the tables as they are now. The result has no links.
    pub async fn read_layout(&self) -> Result<Layout, DatabaseError> {
        let xid_query = "SELECT txid_snapshot_xmax(txid_current_snapshot())";
        // A row's `xmin` has only the low 32 bits.
        let start_xid = self.0.query_one(xid_query, &[]).await?.get::<_, i64>(0) as u32;
        let mut tables = Vec::new();
        for row in self.0.query(CATALOG_QUERY, &[]).await? {
            let mut table: Table = parse_json(row.get(0))?;
            let serial = table
                .columns
                .iter()
                .find(|column| column.is_serial && column.is_indexed && column.is_integer());
            if let Some(column) = serial.filter(|_| table.is_large()) {
                let sql = format!(
                    "SELECT coalesce(max({}), 0)::bigint FROM {}",
                    quote_identifier(&column.name),
                    table.name
                );
                table.serial_start =
                    Some((column.name.clone(), self.0.query_one(&sql, &[]).await?.get(0)));
            }
            tables.push(table);
        }
        Ok(Layout { tables, start_xid, ..Default::default() })
    }

    /// Returns the rows of each of `table_count` tables, from one snapshot.
    pub async fn read_rows(
        &self,
        query: &RowQuery,
        table_count: usize,
    ) -> Result<Vec<Vec<Row>>, DatabaseError> {
        let mut rows = vec![Vec::new(); table_count];
        let Some(sql) = query.to_sql() else { return Ok(rows) };
        let parameters: Vec<_> = query
            .parameters
            .iter()
            .map(|values| (values as &(dyn ToSql + Sync), Type::TEXT_ARRAY))
            .collect();
        for row in self.0.query_typed(&sql, &parameters).await? {
            rows[row.get::<_, i32>(0) as usize].push(parse_json(row.get(1))?);
        }
        Ok(rows)
    }

    /// Whether a session of this database is waiting for a lock.
    pub async fn has_lock_wait(&self) -> Result<bool, DatabaseError> {
        let sql = "SELECT EXISTS (SELECT FROM pg_stat_activity \
                   WHERE datname = current_database() AND wait_event_type = 'Lock')";
        Ok(self.0.query_one(sql, &[]).await?.get(0))
    }
}

fn parse_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, DatabaseError> {
    serde_json::from_str(text)
        .map_err(|error| DatabaseError::Query(format!("a row is not valid JSON: {error}")))
}
