//! The error type of daemons and their clients.

use std::{io, net::SocketAddr, path::PathBuf};

/// Why a daemon failed to start or stopped, or a client could not connect.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}; choose another port, or 0 for a free one")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(
        "{address} is not a loopback address, so other machines could use this daemon; \
         give it a token with --token-file"
    )]
    TokenRequired { address: SocketAddr },
    #[error("cannot use {} as {role}: {cause}", path.display())]
    File { role: &'static str, path: PathBuf, cause: String },
    #[error("{address:?} is not an address such as 127.0.0.1:7410 or https://host:7410")]
    Address { address: String },
    #[error("cannot set up telemetry: {0}; check the OTEL_* variables")]
    Telemetry(String),
    #[error("the daemon stopped unexpectedly; its log has the cause")]
    Panicked,
    #[error(transparent)]
    Io(#[from] io::Error),
    /// An error from the sender's or the verifier's own code.
    #[error(transparent)]
    Daemon(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub fn daemon(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Daemon(error.into())
    }

    pub fn file(role: &'static str, path: impl Into<PathBuf>, cause: impl ToString) -> Self {
        Self::File { role, path: path.into(), cause: cause.to_string() }
    }
}
