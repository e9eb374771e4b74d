//! `hookproof publish`: fans an event out to a tenant's endpoints.

use std::process::ExitCode;

use hookproof_proto::{
    text::{escape_controls, format_count},
    v1,
};
use hookproof_runtime::Connection;

use super::connection::ConnectionFlags;
use crate::{
    config::request::{PayloadFlags, parse_key_value},
    output::{self, OutputFlags},
};

#[derive(clap::Args)]
pub struct Args {
    /// The event's type, such as invoice.paid
    event_type: String,
    #[arg(long)]
    tenant: String,
    /// The same id is accepted only once for a tenant [default: a new id]
    #[arg(long, value_name = "ID")]
    event_id: Option<String>,
    /// A label to find the deliveries by
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    label: Vec<(String, String)>,
    /// Deliver to each endpoint in order with other events that have this key
    #[arg(long, value_name = "KEY")]
    ordering_key: Option<String>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    payload: PayloadFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn publish_event(args: Args) -> anyhow::Result<ExitCode> {
    let request = v1::PublishRequest {
        payload: args.payload.read_payload()?,
        tenant: args.tenant,
        event_type: args.event_type,
        event_id: args.event_id.unwrap_or_default(),
        ordering_key: args.ordering_key.unwrap_or_default(),
        labels: args.label.into_iter().collect(),
    };
    let send_request = async |connection: Connection| {
        Ok(connection.endpoints().publish(request).await?.into_inner())
    };
    let response = args.connection.call_sender(send_request).await?;
    if !args.output.is_json() {
        let verb = if response.duplicate { "already had" } else { "published" };
        let event_id = escape_controls(&response.event_id);
        let endpoint_count = format_count(response.delivery_ids.len(), "endpoint");
        output::print_status(format_args!("{verb} event {event_id} for {endpoint_count}"));
    }
    args.output.print_message(&response, |response| response.delivery_ids.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
