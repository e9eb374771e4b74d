//! `hookproof tenant`: deletes a tenant.

use std::process::ExitCode;

use hookproof_proto::{text::format_count, v1};
use hookproof_runtime::Connection;

use super::{connection::ConnectionFlags, progress::wait_with_progress};
use crate::output::{OutputFlags, format::format_delivery_count};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Delete a tenant's endpoints, events, payloads and deliveries, including pending ones
    Delete {
        tenant: String,
        #[command(flatten)]
        output: OutputFlags,
    },
}

pub async fn manage_tenants(args: Args) -> anyhow::Result<ExitCode> {
    let Action::Delete { tenant, output } = args.action;
    let send_request = async |connection: Connection| {
        let request = v1::DeleteTenantRequest { tenant };
        Ok(connection.endpoints().delete_tenant(request).await?.into_inner())
    };
    let response = wait_with_progress(args.connection.call_sender(send_request)).await?;
    output.print_message(&response, |response| {
        format!(
            "deleted {}, {} and {}",
            format_count(response.deleted_endpoints, "endpoint"),
            format_count(response.deleted_events, "event"),
            format_delivery_count(response.deleted_deliveries)
        )
    })?;
    Ok(ExitCode::SUCCESS)
}
