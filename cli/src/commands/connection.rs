//! The flags that locate the daemons and authenticate to them.

use std::path::PathBuf;

use anyhow::anyhow;
use hookproof_runtime::{Connection, Dial};
use tonic::Status;

use crate::client::call_error::{Caller, format_call_error};

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionFlags {
    /// The sender's gRPC address
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        env = "HOOKPROOF_SENDER",
        default_value = "127.0.0.1:7410"
    )]
    sender: String,
    /// The verifier's gRPC address
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        env = "HOOKPROOF_VERIFIER",
        default_value = "127.0.0.1:7411"
    )]
    verifier: String,
    /// File with the daemon's token
    #[arg(long, global = true, value_name = "FILE", env = "HOOKPROOF_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// Connect over TLS, and trust the PEM certificates in this file
    #[arg(long, global = true, value_name = "FILE", env = "HOOKPROOF_CA_FILE")]
    ca_file: Option<PathBuf>,
}

impl ConnectionFlags {
    /// Runs `operation` with a connection to the sender. If it fails with a `Status`, the error
    /// names the sender's address and the flag to check.
    pub async fn call_sender<T>(
        &self,
        operation: impl AsyncFnOnce(Connection) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.call_daemon("sender", &self.sender, operation).await
    }

    /// Like [`Self::call_sender`], for the verifier.
    pub async fn call_verifier<T>(
        &self,
        operation: impl AsyncFnOnce(Connection) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.call_daemon("verifier", &self.verifier, operation).await
    }

    async fn call_daemon<T>(
        &self,
        role: &str,
        address: &str,
        operation: impl AsyncFnOnce(Connection) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let dial = Dial {
            address: address.into(),
            token_file: self.token_file.clone(),
            ca_file: self.ca_file.clone(),
        };
        operation(dial.connect()?).await.map_err(|error| match error.downcast::<Status>() {
            Ok(status) => anyhow!(format_call_error(&status, Caller::Command { role, address })),
            Err(error) => error,
        })
    }
}
