//! `hookproof replay`, `cancel` and `purge`: modify every delivery that matches a filter.

use std::process::ExitCode;

use hookproof_proto::{text::format_count, v1};
use hookproof_runtime::dial::SenderClient;
use serde_json::json;

use crate::{
    commands::{connection::ConnectionFlags, progress::wait_with_progress},
    config::filter::FilterFlags,
    output::{self, OutputFlags, format::format_delivery_count},
};

#[derive(clap::Args)]
pub struct BulkArgs {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(clap::Args)]
pub struct ReplayArgs {
    /// The reason, which is stored with each delivery
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// The operator's name, which is stored with each delivery
    #[arg(long, value_name = "NAME", env = "USER")]
    operator: String,
    /// Repeating the command with the same id replays each delivery only once
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    #[command(flatten)]
    bulk: BulkArgs,
}

pub async fn replay_deliveries(args: ReplayArgs) -> anyhow::Result<ExitCode> {
    let ReplayArgs { reason, operator, request_id, bulk } = args;
    let request_id = request_id.unwrap_or_default();
    run_bulk_operation(bulk, "replayed", async |mut sender, filter| {
        let request = v1::ReplayRequest { filter: Some(filter), operator, reason, request_id };
        Ok(sender.replay(request).await?.get_ref().replayed)
    })
    .await
}

pub async fn cancel_deliveries(args: BulkArgs) -> anyhow::Result<ExitCode> {
    run_bulk_operation(args, "cancelled", async |mut sender, filter| {
        Ok(sender.cancel(v1::CancelRequest { filter: Some(filter) }).await?.get_ref().cancelled)
    })
    .await
}

pub async fn purge_deliveries(args: BulkArgs) -> anyhow::Result<ExitCode> {
    run_bulk_operation(args, "purged", async |mut sender, filter| {
        let response = sender.purge(v1::PurgeRequest { filter: Some(filter) }).await?.into_inner();
        if response.purged_unmatched_events > 0 {
            let events = format_count(response.purged_unmatched_events, "event");
            output::print_status(format_args!("purged {events} that matched no endpoint"));
        }
        Ok(response.purged)
    })
    .await
}

/// Runs `operation`, and prints the count that it returns after `verb`, which is also the JSON key.
async fn run_bulk_operation(
    args: BulkArgs,
    verb: &str,
    operation: impl AsyncFnOnce(SenderClient, v1::DeliveryFilter) -> anyhow::Result<u64>,
) -> anyhow::Result<ExitCode> {
    let filter = args.filter.build_nonempty_filter()?;
    let call = args
        .connection
        .call_sender(async |connection| operation(connection.sender(), filter).await);
    let delivery_count = wait_with_progress(call).await?;
    if args.output.is_json() {
        output::print_json(&json!({ verb: delivery_count }))?;
    } else {
        output::print_line(format_args!("{verb} {}", format_delivery_count(delivery_count)))?;
    }
    Ok(ExitCode::SUCCESS)
}
