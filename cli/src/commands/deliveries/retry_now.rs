//! `hookproof retry-now`: skips a delivery's current wait.

use std::process::ExitCode;

use hookproof_proto::{text::escape_controls, v1};
use hookproof_runtime::Connection;

use crate::{commands::connection::ConnectionFlags, output::OutputFlags};

#[derive(clap::Args)]
pub struct Args {
    /// The id that `send` or `list` printed
    delivery_id: String,
    /// Skip only the wait after this attempt, which makes the command safe to repeat
    #[arg(long, value_name = "NUMBER")]
    after_attempt: Option<u32>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn retry_delivery(args: Args) -> anyhow::Result<ExitCode> {
    let text = format!("skipped the wait of {}", escape_controls(&args.delivery_id));
    let request = v1::RetryNowRequest {
        delivery_id: args.delivery_id,
        after_attempt: args.after_attempt.unwrap_or_default(),
    };
    let send_request = async |connection: Connection| {
        Ok(connection.sender().retry_now(request).await?.into_inner())
    };
    let response = args.connection.call_sender(send_request).await?;
    args.output.print_message(&response, |_| text)?;
    Ok(ExitCode::SUCCESS)
}
