//! The verifier's flags.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::Parser;
use hookproof_proto::{limits, text::parse_size, time};
use hookproof_runtime::{DaemonFlags, flags};

/// How long a call waits for a verdict or a delivery, unless it sets `timeout`.
pub const DEFAULT_CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Receives webhooks, responds by script, and evaluates the recorded attempts.
#[derive(Debug, Clone, Parser)]
#[command(name = "hookproof-verifier", version)]
pub struct Config {
    /// Address of the gRPC port; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7411")]
    pub listen: SocketAddr,
    /// Address of the webhook port; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7412")]
    pub http_listen: SocketAddr,
    /// Follow this Hookproof sender, so that Watch and Verify know its outcomes
    #[arg(long, value_name = "HOST:PORT")]
    pub sender: Option<String>,
    /// File with the followed sender's token
    #[arg(long, value_name = "FILE", requires = "sender")]
    pub sender_token_file: Option<PathBuf>,
    /// Reach the followed sender over TLS, trusting the PEM certificates in this file
    #[arg(long, value_name = "FILE", requires = "sender")]
    pub sender_ca_file: Option<PathBuf>,
    /// The webhook port as senders reach it, through a tunnel or from another container
    #[arg(long, value_name = "URL")]
    pub public_url: Option<String>,
    /// Serve the live page on this address, with the same token and TLS as the gRPC port
    #[arg(long, value_name = "ADDRESS")]
    pub page_listen: Option<SocketAddr>,
    /// Also accept this host name in requests for the live page
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "page_listen")]
    pub page_host: Vec<String>,
    /// Serve the webhook port over TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "http_tls_key")]
    pub http_tls_cert: Option<PathBuf>,
    /// The PEM private key of --http-tls-cert
    #[arg(long, value_name = "FILE", requires = "http_tls_cert")]
    pub http_tls_key: Option<PathBuf>,
    /// Serve the webhook port over TLS with a new certificate, and write its CA to this file
    #[arg(long, value_name = "FILE", conflicts_with = "http_tls_cert")]
    pub http_tls_self_signed: Option<PathBuf>,
    /// The inbox of this name, once created, receives every path that names no other inbox
    #[arg(long, value_name = "NAME")]
    pub default_inbox: Option<String>,
    /// Also trust the PEM certificates in this file when forwarding to an https receiver
    #[arg(long, value_name = "FILE")]
    pub forward_ca_file: Option<PathBuf>,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub daemon: DaemonFlags,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Limits {
    /// Memory for requests and traces. Above it, the oldest bodies and then idle events are evicted
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = parse_size)]
    pub max_memory: usize,
    /// Maximum body size of a request or of a step
    #[arg(long, value_name = "SIZE", default_value_t = limits::MAX_PAYLOAD_BYTES, value_parser = parse_size)]
    pub max_payload: usize,
    /// Maximum total size of the headers of a request or of a step
    #[arg(long, value_name = "SIZE", default_value_t = limits::MAX_HEADER_BYTES, value_parser = parse_size)]
    pub max_headers: usize,
    /// Maximum number of steps in one script
    #[arg(long, value_name = "COUNT", default_value_t = 1000)]
    pub max_steps: usize,
    /// Maximum number of attempts in one policy
    #[arg(long, value_name = "COUNT", default_value_t = limits::MAX_POLICY_ATTEMPTS)]
    pub max_attempts: usize,
    /// Maximum number of concurrent connections to the webhook port
    #[arg(long, value_name = "COUNT", default_value_t = 10_000)]
    pub max_connections: u32,
    /// Timeout for receiving a request's headers, and again for its body
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = time::parse)]
    pub upload_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        flags::get_defaults()
    }
}
