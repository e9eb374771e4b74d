//! The sender's flags.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use clap::Parser;
use hookproof_proto::{ValidationError, limits, text::parse_size, time};
use hookproof_runtime::{DaemonFlags, Error, flags};

use crate::{
    store::{
        embedded::MAX_PAYLOAD_BYTES,
        encryption::{Cipher, MAX_ENCRYPTED_PAYLOAD_BYTES},
        postgres::PostgresConfig,
    },
    transport::address_filter::Network,
};

/// Accepts webhooks over gRPC, and delivers them durably with retries.
#[derive(Clone, Parser)]
#[command(name = "hookproof-sender", version)]
pub struct Config {
    /// Address of the gRPC port; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7410")]
    pub listen: SocketAddr,
    /// Directory of the store, created if it is missing
    #[arg(long, global = true, value_name = "DIR", default_value = "hookproof-data")]
    pub data_dir: PathBuf,
    /// Keep deliveries in this PostgreSQL database, which several senders can share, in place of --data-dir. Takes libpq's URLs, keywords and PG* variables
    #[arg(long, global = true, value_name = "URL")]
    pub database_url: Option<String>,
    /// Directory that backups are written to [default: backups in --data-dir]
    #[arg(long, value_name = "DIR")]
    pub backup_dir: Option<PathBuf>,
    /// Also deliver to these addresses, which are not public: loopback, private or a CIDR range
    #[arg(long, value_name = "NETWORK", num_args = 1.., value_delimiter = ',')]
    pub allow_net: Vec<Network>,
    /// Also trust the PEM certificates in this file for https receivers and the database
    #[arg(long, global = true, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Resolve receivers' names with this DNS server, such as 10.0.0.2:53 [default: the system's]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_name_server)]
    pub name_server: Vec<SocketAddr>,
    /// Send every request through this HTTP proxy. Proxy variables are never read
    #[arg(long, value_name = "URL")]
    pub proxy: Option<String>,
    /// Encrypt stored secrets, requests, payloads and responses with the key in this file
    #[arg(long, global = true, value_name = "FILE")]
    pub secret_key_file: Option<PathBuf>,
    /// Also decrypt with the key in this file, until the data has the key of --secret-key-file. May be repeated
    #[arg(long, global = true, value_name = "FILE")]
    pub previous_secret_key_file: Vec<PathBuf>,
    /// How long delivered and cancelled deliveries are kept after their outcome
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = time::parse)]
    pub retention: Duration,
    /// Refuse new deliveries while the disk has less free space than this [default: 256MiB, or a quarter of a small disk]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub disk_reserve: Option<usize>,
    /// Report the sender as not ready when one operation of the disk or the database takes longer than this
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_stall_timeout)]
    pub stall_timeout: Duration,
    /// Attempts in flight at once, in all; lowered to fit the limit on open files
    #[arg(long, value_name = "COUNT", default_value_t = 6144, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_in_flight: u32,
    /// Attempts in flight at once to one destination (origin and path) or endpoint
    #[arg(long, value_name = "COUNT", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_in_flight_per_destination: u32,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub daemon: DaemonFlags,
    #[command(subcommand)]
    pub task: Option<Task>,
}

/// A task on a store that no sender is running on.
#[derive(Debug, Clone, clap::Subcommand)]
pub enum Task {
    /// Make a new store in --data-dir from a file that `hookproof backup` wrote
    Restore {
        /// The backup
        file: PathBuf,
    },
    /// Write all that is readable of a damaged store to a new store in --data-dir, and list what is not
    Repair {
        /// The damaged store's directory, which is not modified
        directory: PathBuf,
    },
    /// Move the store in --data-dir into the empty database at --database-url
    Migrate,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Limits {
    /// Maximum payload size
    #[arg(long, value_name = "SIZE", default_value_t = limits::MAX_PAYLOAD_BYTES, value_parser = parse_payload_limit)]
    pub max_payload: usize,
    /// Maximum total size of one request's headers, and of its labels
    #[arg(long, value_name = "SIZE", default_value_t = limits::MAX_HEADER_BYTES, value_parser = parse_size)]
    pub max_headers: usize,
    /// Maximum number of deliveries in one batch, or from one Publish
    #[arg(long, value_name = "COUNT", default_value_t = 10_000)]
    pub max_batch: usize,
    /// Maximum number of shots in one Fire
    #[arg(long, value_name = "COUNT", default_value_t = 1000)]
    pub max_shots: usize,
    /// Maximum number of attempts in one policy
    #[arg(long, value_name = "COUNT", default_value_t = limits::MAX_POLICY_ATTEMPTS)]
    pub max_attempts: usize,
}

fn parse_stall_timeout(text: &str) -> Result<Duration, String> {
    let timeout = time::parse(text).map_err(|error| error.to_string())?;
    if timeout.is_zero() { Err("it must be more than zero".into()) } else { Ok(timeout) }
}

fn parse_name_server(text: &str) -> Result<SocketAddr, String> {
    const DNS_PORT: u16 = 53;
    let with_default_port = || text.parse().map(|address| SocketAddr::new(address, DNS_PORT));
    text.parse().or_else(|_| with_default_port()).map_err(|_| {
        "expected an IP address with an optional port, such as 10.0.0.2 or [fd00::2]:53".into()
    })
}

fn parse_payload_limit(text: &str) -> Result<usize, String> {
    let size = parse_size(text)?;
    if size > MAX_PAYLOAD_BYTES {
        return Err(format!("a store takes at most {MAX_PAYLOAD_BYTES} bytes"));
    }
    Ok(size)
}

impl Limits {
    pub(crate) fn check_payload_size(
        &self,
        field: &str,
        payload: &[u8],
    ) -> Result<(), ValidationError> {
        ValidationError::check_limit(
            field,
            payload.len(),
            self.max_payload,
            "bytes",
            "--max-payload",
        )
    }

    /// Checks headers or labels, counting each entry as an HTTP header line.
    pub(crate) fn check_map_size(
        &self,
        field: &str,
        entries: &BTreeMap<String, String>,
    ) -> Result<(), ValidationError> {
        let bytes =
            entries.iter().map(|(name, value)| name.len() + value.len() + ": \r\n".len()).sum();
        ValidationError::check_limit(field, bytes, self.max_headers, "bytes", "--max-headers")
    }
}

impl Config {
    pub(crate) fn load_keys(&self) -> Result<Cipher, Error> {
        let (path, previous_paths) = (&self.secret_key_file, &self.previous_secret_key_file);
        if path.is_none() && !previous_paths.is_empty() {
            return Err(Error::daemon("--previous-secret-key-file needs --secret-key-file"));
        } else if path.is_some() && self.limits.max_payload > MAX_ENCRYPTED_PAYLOAD_BYTES {
            return Err(Error::daemon(format!(
                "with --secret-key-file, --max-payload can be at most {MAX_ENCRYPTED_PAYLOAD_BYTES}"
            )));
        }
        Cipher::from_key_files(path.as_deref(), previous_paths)
    }

    pub(crate) fn parse_database_url(&self) -> Result<Option<PostgresConfig>, Error> {
        self.database_url
            .as_deref()
            .map(|url| PostgresConfig::new(url, self.ca_file.as_deref()))
            .transpose()
    }
}

impl Default for Config {
    fn default() -> Self {
        flags::get_defaults()
    }
}
