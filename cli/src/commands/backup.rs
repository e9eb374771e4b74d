//! `hookproof backup`: requests a consistent copy of a running sender's store.

use std::process::ExitCode;

use hookproof_proto::{text::escape_controls, v1};
use hookproof_runtime::Connection;

use super::connection::ConnectionFlags;
use crate::output::OutputFlags;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn create_backup(args: Args) -> anyhow::Result<ExitCode> {
    let send_request = async |connection: Connection| {
        Ok(connection.sender().backup(v1::BackupRequest {}).await?.into_inner())
    };
    let response = args.connection.call_sender(send_request).await?;
    args.output.print_message(&response, |response| escape_controls(&response.path))?;
    Ok(ExitCode::SUCCESS)
}
