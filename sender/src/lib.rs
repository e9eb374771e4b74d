//! A durable webhook sender, driven over gRPC.
//!
//! ```text
//! api -> engine (one thread: repository + scheduler + store) -> transport
//!          ^------------------- attempt results --------------------'
//! ```
//!
//! `domain` has the pure rules, `repository` applies them in a transaction, and `store` makes the
//! transaction durable.

mod api;
mod config;
mod daemon;
mod dispatcher;
mod domain;
mod engine;
mod identifiers;
mod maintenance;
mod notify;
mod parsed_config;
mod readiness;
mod repair;
mod repository;
mod store;
mod telemetry;
mod transport;

use std::io::Write;

use hookproof_runtime::{Daemon, Error, daemon::ServiceInfo};

pub use self::{
    config::{Config, Task},
    store::postgres::{PostgresConfig, PostgresLogin, PostgresStream},
    transport::{RawClient, address_filter::Network},
};

/// Starts a sender on its own threads, and returns once it is ready.
pub async fn start_sender(config: Config) -> Result<Daemon, Error> {
    let service_info = ServiceInfo { name: "hookproof-sender", services: api::SERVICE_NAMES };
    Daemon::start(service_info, config.listen, config.daemon.clone(), |context| {
        daemon::run_daemon(config, context)
    })
    .await
}

/// Runs `task` on a store that no sender is using, and returns a message for the user.
pub fn run_task(task: &Task, config: &Config) -> Result<String, Error> {
    let cipher = config.load_keys()?;
    match task {
        Task::Restore { file } => {
            maintenance::restore_backup(file, &config.data_dir, cipher)?;
            Ok(format!("restored into {}", config.data_dir.display()))
        }
        Task::Repair { directory } => {
            let losses = repair::repair_store(directory, &config.data_dir, &cipher)?;
            let mut stdout = std::io::stdout().lock();
            losses.iter().try_for_each(|loss| writeln!(stdout, "{loss}"))?;
            let summary = if losses.is_empty() { "; nothing was lost" } else { "" };
            Ok(format!("repaired into {}{summary}", config.data_dir.display()))
        }
        Task::Migrate => {
            let database = config
                .parse_database_url()?
                .ok_or_else(|| Error::daemon("migrate needs --database-url"))?;
            maintenance::migrate_to_postgres(&config.data_dir, database, cipher)?;
            Ok("migrated; start senders with --database-url from now on".into())
        }
    }
}
