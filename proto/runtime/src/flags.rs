//! The flags that both daemons take.

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf};

use clap::{Args, Parser, ValueEnum};
use hookproof_proto::text::parse_size;

#[derive(Debug, Clone, Args)]
pub struct DaemonFlags {
    /// File with the bearer token that clients must send. Required beyond loopback
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Serve gRPC over TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Maximum size of a gRPC or Connect request
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    pub max_request: usize,
    /// Serve Prometheus metrics at /metrics on this address, with the gRPC port's token and TLS, and the probes /livez and /readyz, which need no token
    #[arg(long, value_name = "ADDRESS")]
    pub metrics_listen: Option<SocketAddr>,
    /// What to log: off, error, warn, info, debug or trace [default: RUST_LOG, or info]
    #[arg(long, value_name = "LEVEL")]
    pub log: Option<String>,
    /// How to write logs, which go to standard error
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub log_format: LogFormat,
    /// Threads for network work [default: half of the cores, at most 8]
    #[arg(long, value_name = "COUNT")]
    pub threads: Option<NonZeroUsize>,
    /// The verifier in this process that stores the daemon's spans. It relays them to the collector
    /// that the OTEL_* variables name, if any.
    #[arg(skip)]
    pub paired_verifier: Option<TraceTarget>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// A verifier's gRPC port, which takes OTLP.
#[derive(Debug, Clone, Copy)]
pub enum TraceTarget {
    /// The daemon's own port.
    Own,
    At(SocketAddr),
}

/// Parses the command line. Each flag can also be given as `{prefix}_{FLAG}` in the environment.
pub fn parse<T: Parser>(prefix: &str) -> T {
    let mut command = T::command().mut_args(|arg| match arg.get_long() {
        Some(flag) => {
            let variable = format!("{prefix}_{}", flag.to_uppercase().replace('-', "_"));
            arg.env(variable).hide_env_values(true)
        }
        None => arg,
    });
    let matches = command.clone().get_matches();
    T::from_arg_matches(&matches).unwrap_or_else(|error| error.format(&mut command).exit())
}

/// Returns the default of each flag, for a daemon that is embedded in another program.
pub fn get_defaults<T: Parser>() -> T {
    T::parse_from([""])
}
