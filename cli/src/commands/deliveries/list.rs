//! `hookproof list`: prints the deliveries that match a filter.

use std::process::ExitCode;

use hookproof_proto::{
    describe::{format_final_state, format_state},
    text::escape_controls,
    v1,
};
use hookproof_runtime::Connection;

use crate::{
    commands::connection::ConnectionFlags,
    config::filter::FilterFlags,
    output::{
        self, ListPrinter, OutputFlags,
        format::{format_reply, format_timestamp},
    },
};

const MAX_PAGE_SIZE: u64 = 1000;
const COLUMN_NAMES: &[&str] =
    &["delivery", "event", "state", "attempts", "last", "accepted", "url"];

#[derive(clap::Args)]
pub struct Args {
    /// Print at most this many deliveries
    #[arg(long, value_name = "COUNT", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
    /// Print every match
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn list_deliveries(args: Args) -> anyhow::Result<ExitCode> {
    let filter = Some(args.filter.build_filter()?);
    let mut request = v1::ListDeliveriesRequest { filter, ..Default::default() };
    let mut remaining_count = if args.all { u64::MAX } else { args.limit };
    let mut printer = ListPrinter::new(args.output, "deliveries", COLUMN_NAMES);
    let print_pages = async |connection: Connection| {
        loop {
            request.page_size = remaining_count.min(MAX_PAGE_SIZE) as u32;
            let page = connection.sender().list_deliveries(request.clone()).await?.into_inner();
            printer.print_page(&page.deliveries, format_row)?;
            remaining_count = remaining_count.saturating_sub(page.deliveries.len() as u64);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() || remaining_count == 0 {
                return Ok(());
            }
        }
    };
    args.connection.call_sender(print_pages).await?;
    printer.finish_list()?;
    if !request.page_token.is_empty() {
        output::print_status("There may be more; raise --limit, or give --all.");
    }
    Ok(ExitCode::SUCCESS)
}

fn format_row(delivery: &v1::Delivery) -> Vec<String> {
    let last_attempt = delivery.attempts.last();
    let state = match &delivery.outcome {
        Some(outcome) => format_final_state(outcome),
        None => format_state(delivery.state()),
    };
    vec![
        delivery.id.clone(),
        escape_controls(&delivery.event_id),
        state,
        last_attempt.map_or(0, |attempt| attempt.number).to_string(),
        format_reply(last_attempt.and_then(|attempt| attempt.reply.as_ref())),
        format_timestamp(delivery.accept_time),
        escape_controls(&delivery.url),
    ]
}
