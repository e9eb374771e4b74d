//! `hookproof event`: lists and shows a tenant's published events.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::SystemTime,
};

use anyhow::Context;
use hookproof_proto::{
    text::{escape_controls, format_count},
    v1,
};
use hookproof_runtime::{Connection, dial::EndpointClient};

use super::connection::ConnectionFlags;
use crate::{
    config::filter::parse_time,
    output::{self, ListPrinter, OutputFlags, format::format_timestamp},
};

const MAX_PAGE_SIZE: u64 = 1000;
const COLUMN_NAMES: &[&str] = &["event", "type", "published", "bytes", "endpoints"];
/// A row of the list names at most this many endpoints.
const MAX_LISTED_ENDPOINTS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List a tenant's events, oldest first, including those that matched no endpoint
    List(ListArgs),
    /// Show an event and the endpoints that it matched
    Get(GetArgs),
}

#[derive(clap::Args)]
struct ListArgs {
    #[arg(long)]
    tenant: String,
    /// An exact type, or a prefix such as "invoice.*" [default: every type]
    #[arg(long = "event-type", value_name = "TYPE", value_delimiter = ',')]
    event_types: Vec<String>,
    /// Published after this time (2030-01-31T12:00:00Z), or this long ago (2h)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Published before this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    before: Option<SystemTime>,
    /// Print at most this many events
    #[arg(long, value_name = "COUNT", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
    /// Print every match
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    #[command(flatten)]
    output: OutputFlags,
}

#[derive(clap::Args)]
struct GetArgs {
    /// The id that `publish` or `event list` printed
    event_id: String,
    #[arg(long)]
    tenant: String,
    /// Print only the payload, byte for byte; with JSON, add it in base64
    #[arg(long)]
    payload: bool,
    #[command(flatten)]
    output: OutputFlags,
}

pub async fn read_events(args: Args) -> anyhow::Result<ExitCode> {
    let operation = async |connection: Connection| match args.action {
        Action::List(args) => list_events(connection.endpoints(), args).await,
        Action::Get(args) => get_event(connection.endpoints(), args).await,
    };
    args.connection.call_sender(operation).await?;
    Ok(ExitCode::SUCCESS)
}

async fn list_events(mut client: EndpointClient, args: ListArgs) -> anyhow::Result<()> {
    let mut request = v1::ListEventsRequest {
        tenant: args.tenant,
        event_types: args.event_types,
        published_after: args.since.map(Into::into),
        published_before: args.before.map(Into::into),
        ..Default::default()
    };
    let mut remaining_count = if args.all { u64::MAX } else { args.limit };
    let mut printer = ListPrinter::new(args.output, "events", COLUMN_NAMES);
    loop {
        request.page_size = remaining_count.min(MAX_PAGE_SIZE) as u32;
        let page = client.list_events(request.clone()).await?.into_inner();
        printer.print_page(&page.events, format_row)?;
        remaining_count = remaining_count.saturating_sub(page.events.len() as u64);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() || remaining_count == 0 {
            break;
        }
    }
    printer.finish_list()?;
    if !request.page_token.is_empty() {
        output::print_status("There are more; raise --limit, or give --all.");
    }
    Ok(())
}

async fn get_event(mut client: EndpointClient, args: GetArgs) -> anyhow::Result<()> {
    let GetArgs { event_id, tenant, payload: include_payload, output } = args;
    let request = v1::GetEventRequest { tenant, event_id, include_payload };
    let response = client.get_event(request).await?.into_inner();
    let event = response.event.context("the sender's GetEvent response has no event")?;
    if include_payload && !output.is_json() {
        io::stdout().write_all(&event.payload)?;
        return Ok(io::stdout().flush()?);
    }
    Ok(output.print_message(&event, format_event)?)
}

fn format_row(event: &v1::PublishedEvent) -> Vec<String> {
    let endpoint_ids: Vec<_> =
        event.recipients.iter().map(|recipient| recipient.endpoint_id.as_str()).collect();
    let endpoints = match endpoint_ids.len() {
        0 => "-".into(),
        1..=MAX_LISTED_ENDPOINTS => escape_controls(&endpoint_ids.join(",")),
        count => format_count(count, "endpoint"),
    };
    vec![
        escape_controls(&event.event_id),
        escape_controls(&event.event_type),
        format_timestamp(event.publish_time),
        event.payload_size.to_string(),
        endpoints,
    ]
}

fn format_event(event: &v1::PublishedEvent) -> String {
    let mut rows = Vec::new();
    let mut add_row = |name: &str, value: &str| {
        if !value.is_empty() {
            rows.push(vec![name.into(), escape_controls(value)]);
        }
    };
    add_row("event", &event.event_id);
    add_row("tenant", &event.tenant);
    add_row("type", &event.event_type);
    add_row("published", &format_timestamp(event.publish_time));
    add_row("payload", &format_count(event.payload_size, "byte"));
    add_row("ordering key", &event.ordering_key);
    let labels: Vec<_> = event.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    add_row("labels", &labels.join(", "));
    format!("{}\n\n{}", output::format_table(&rows), format_recipients(&event.recipients))
}

fn format_recipients(recipients: &[v1::EventRecipient]) -> String {
    if recipients.is_empty() {
        return "It matched no endpoint.".into();
    }
    let mut rows = vec![["endpoint", "delivery", "created by"].map(String::from).into()];
    rows.extend(recipients.iter().map(|recipient| {
        let origin = if recipient.backfilled { "backfill" } else { "publish" };
        vec![escape_controls(&recipient.endpoint_id), recipient.delivery_id.clone(), origin.into()]
    }));
    output::format_table(&rows)
}
