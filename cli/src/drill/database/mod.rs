//! Drills a receiver through its PostgreSQL database, with no probe and no hooks.
//!
//! The receiver's statements pass through `proxy`, and its outbound calls through `side_effects`.
//! Both report to `monitor`, which injects a fault at one of them. `effects` reads the tables.

pub mod effects;
pub mod fault_points;
pub mod monitor;
pub mod object_ids;
pub mod payload_values;
mod proxy;
mod receiver_url;
mod side_effects;
pub mod statement;
pub mod trace;

use std::{
    cell::OnceCell,
    collections::HashSet,
    io,
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
    sync::Arc,
    time::Instant,
};

use anyhow::anyhow;
use hookproof_sender::PostgresConfig;
use serde_json::Value;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use self::{
    effects::{
        classify::Role,
        model::EffectModel,
        normalize::{Cells, normalize_row},
        queries::Layout,
        reader::{DatabaseError, Reader},
    },
    fault_points::EventPoints,
    monitor::Monitor,
    object_ids::ObjectIds,
    payload_values::list_harmless_values,
    receiver_url::{list_proxy_variables, to_libpq_url},
    side_effects::SideEffects,
    trace::{RequestColumn, ValueFilter, build_trace},
};
use super::file::{DatabaseConfig, Drill};
use crate::report::StatementTrace;

/// Dropping it closes every connection.
pub struct Database {
    pub reader: Reader,
    pub monitor: Arc<Monitor>,
    pub side_effects: Arc<SideEffects>,
    /// The environment of the receiver.
    pub variables: Vec<(String, String)>,
    /// The values of the file's events, which reports may show.
    payload_values: HashSet<String>,
    /// Unset if the file has a probe.
    pub model: OnceCell<EffectModel>,
    /// For each event. Recorded on first use.
    pub fault_points: tokio::sync::OnceCell<Vec<EventPoints>>,
    _listeners: JoinSet<()>,
}

impl Database {
    /// Connects to the database, and starts the proxy and the server for outbound calls.
    pub async fn start(config: &DatabaseConfig, drill: &Drill) -> anyhow::Result<Self> {
        let postgres = PostgresConfig::new(&to_libpq_url(&config.url), None).map_err(|error| {
            anyhow!(error.to_string().replace("--database-url", "database.url"))
        })?;
        let login = postgres.get_login();
        drill.masker.add_secrets(login.password.as_slice());
        let reader = Reader::connect(&postgres).await?;

        let monitor = Arc::new(Monitor::default());
        let side_effects = Arc::new(SideEffects::new(monitor.clone()));
        let mut listeners = JoinSet::new();
        let (proxy_monitor, server) = (monitor.clone(), side_effects.clone());
        let relay =
            move |stream| proxy::relay_connection(stream, postgres.clone(), proxy_monitor.clone());
        let proxy_address = spawn_listener(&mut listeners, relay).await?;
        let calls_address =
            spawn_listener(&mut listeners, move |stream| server.clone().serve_connection(stream))
                .await?;

        let mut variables = list_proxy_variables(&config.url, &login, proxy_address);
        variables.extend(config.url_variable.clone().map(|name| (name, variables[0].1.clone())));
        variables.push(("HOOKPROOF_SIDE_EFFECTS_URL".into(), format!("http://{calls_address}")));
        Ok(Self {
            reader,
            monitor,
            side_effects,
            variables,
            payload_values: list_harmless_values(drill).into_iter().collect(),
            model: OnceCell::new(),
            fault_points: Default::default(),
            _listeners: listeners,
        })
    }

    /// Formats the object's statements since the first of `columns`. Returns `None` if it has none.
    pub fn build_trace(
        &self,
        columns: &[RequestColumn<'_>],
        ids: &ObjectIds,
        watched_span: Option<Range<Instant>>,
    ) -> Option<StatementTrace> {
        let entries =
            self.monitor.list_object_entries(columns.first()?.started_at, ids, watched_span);
        let filter = ValueFilter { ids, payload_values: &self.payload_values };
        (!entries.is_empty()).then(|| build_trace(&entries, columns, &filter))
    }

    /// Returns the object's rows for each table of `layout`. Only those at `indexes` are read.
    pub async fn read_object_rows(
        &self,
        layout: &Layout,
        indexes: impl Iterator<Item = usize>,
        ids: &ObjectIds,
    ) -> Result<Vec<Vec<Cells>>, DatabaseError> {
        let tables = self
            .reader
            .read_rows(&layout.build_object_query(indexes, ids), layout.tables.len())
            .await?;
        Ok(tables
            .iter()
            .map(|rows| rows.iter().map(|row| normalize_row(row, ids)).collect())
            .collect())
    }

    pub async fn read_state(
        &self,
        model: &EffectModel,
        ids: &ObjectIds,
    ) -> Result<Value, DatabaseError> {
        let rows =
            self.read_object_rows(&model.layout, model.iter_indexes(Role::Effect), ids).await?;
        Ok(model.build_state(&rows, &self.side_effects.list_calls(ids)))
    }
}

/// Serves each connection to a free loopback port. An error only closes its connection, which the
/// receiver then reports as it would any other.
async fn spawn_listener<F: Future<Output = io::Result<()>> + Send + 'static>(
    listeners: &mut JoinSet<()>,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    listeners.spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    if let Ok((stream, _)) = accepted {
                        connections.spawn(serve(stream));
                    }
                }
                Some(_) = connections.join_next() => {}
            }
        }
    });
    Ok(address)
}
