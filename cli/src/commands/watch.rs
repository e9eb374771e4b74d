//! `hookproof watch`: streams the events of a sender's deliveries, or of a verifier's inbox.

use std::process::ExitCode;

use anyhow::{bail, ensure};
use hookproof_proto::{
    describe::{append_detail, format_response},
    text::escape_controls,
    v1::{
        self, watch_deliveries_response::Event as DeliveryEvent,
        watch_response::Event as InboxEvent,
    },
};
use hookproof_runtime::Connection;

use super::{
    connection::ConnectionFlags,
    inbox::{content::ContentFlags, selector::parse_inbox_name},
};
use crate::{
    config::filter::FilterFlags,
    output::{
        self, DIM_STYLE, ERROR_STYLE, OutputFlags, SUCCESS_STYLE, apply_style,
        format::{
            format_attempt, format_detailed_outcome, format_duration, format_replay,
            format_timestamp,
        },
    },
};

/// The length of a formatted timestamp. Events without one are padded to it.
const TIMESTAMP_WIDTH: usize = 24;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("request_content").args(["headers", "body"]).multiple(true).requires("inbox"))]
pub struct Args {
    /// Watch this inbox of the verifier, instead of the sender's deliveries
    #[arg(long, value_name = "NAME", value_parser = parse_inbox_name)]
    inbox: Option<String>,
    /// Skip the deliveries' history
    #[arg(long, conflicts_with_all = ["inbox", "after"])]
    live: bool,
    /// Resume after this cursor, which each line of JSON carries
    #[arg(long, value_name = "CURSOR")]
    after: Option<String>,
    /// Exit after the first outcome
    #[arg(long)]
    until_outcome: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    content: ContentFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn watch_events(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(name) = &args.inbox {
        let operation = async |connection| watch_inbox(connection, name, &args).await;
        args.connection.call_verifier(operation).await?;
    } else {
        let operation = async |connection| watch_deliveries(connection, &args).await;
        args.connection.call_sender(operation).await?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn watch_deliveries(connection: Connection, args: &Args) -> anyhow::Result<()> {
    let request = v1::WatchDeliveriesRequest {
        filter: Some(args.filter.build_filter()?),
        after_cursor: args.after.clone().unwrap_or_default(),
        live_only: args.live,
        report_caught_up: false,
    };
    let mut stream = connection.sender().watch_deliveries(request).await?.into_inner();
    output::print_status("watching deliveries; Ctrl-C stops");
    while let Some(message) = stream.message().await? {
        let description = match &message.event {
            Some(DeliveryEvent::Accepted(_)) => {
                format!("accepted for {}", escape_controls(&message.url))
            }
            Some(DeliveryEvent::Attempt(attempt)) => format_attempt(attempt),
            Some(DeliveryEvent::Outcome(outcome)) => format_styled_outcome(outcome),
            Some(DeliveryEvent::Replayed(replay)) => format_replay(replay),
            Some(DeliveryEvent::Checkpoint(_)) | None => continue,
        };
        args.output.print_message(&message, |message| {
            let time = apply_style(DIM_STYLE, format_timestamp(message.time));
            let event_id = escape_controls(&message.event_id);
            format!("{time}  {}  {event_id}  {description}", message.delivery_id)
        })?;
        if args.until_outcome && matches!(message.event, Some(DeliveryEvent::Outcome(_))) {
            return Ok(());
        }
    }
    bail!("the sender stopped")
}

async fn watch_inbox(connection: Connection, name: &str, args: &Args) -> anyhow::Result<()> {
    let mut filter = args.filter.build_filter()?;
    let event_id = std::mem::take(&mut filter.event_id);
    ensure!(filter == Default::default(), "--event-id is the only filter for an inbox");
    // The verifier ends the stream of a single event at that event's outcome.
    let ends_at_outcome = args.until_outcome || !event_id.is_empty();
    let after_cursor = args.after.clone().unwrap_or_default();
    let request = v1::WatchRequest {
        inbox: name.into(),
        event_id,
        after_cursor,
        whole_bodies: args.content.body,
    };
    let mut stream = connection.verifier().watch(request).await?.into_inner();
    output::print_status(format_args!("watching inbox {}; Ctrl-C stops", escape_controls(name)));
    while let Some(message) = stream.message().await? {
        let (time, description) = match &message.event {
            Some(InboxEvent::Attempt(attempt)) => (
                attempt.receive_time,
                format_arrival(attempt) + &args.content.format_content(attempt),
            ),
            Some(InboxEvent::Answered(answer)) => (None, format_timed_response(answer)),
            Some(InboxEvent::Outcome(outcome)) => (None, format_styled_outcome(outcome)),
            None => continue,
        };
        args.output.print_message(&message, |message| {
            let time = if time.is_some() { format_timestamp(time) } else { String::new() };
            let time = apply_style(DIM_STYLE, format!("{time:TIMESTAMP_WIDTH$}"));
            format!("{time}  {}  {description}", escape_controls(&message.event_id))
        })?;
        if ends_at_outcome && matches!(message.event, Some(InboxEvent::Outcome(_))) {
            return Ok(());
        }
    }
    bail!("the inbox was deleted, or the verifier stopped")
}

fn format_styled_outcome(outcome: &v1::Outcome) -> String {
    let style = if outcome.state() == v1::State::Delivered { SUCCESS_STYLE } else { ERROR_STYLE };
    apply_style(style, format_detailed_outcome(outcome))
}

/// Formats a response with its duration, such as "answered 503 in 2ms" or "no answer after 15s".
fn format_timed_response(answer: &v1::Answer) -> String {
    let response = format_response(answer.status, answer.fault());
    let elapsed = format_duration(answer.duration);
    let mut text = match answer.status {
        0 => format!("{response} after {elapsed}"),
        _ => format!("answered {response} in {elapsed}"),
    };
    if answer.abandoned && answer.fault() == v1::Fault::Unspecified {
        text += " (the sender closed the connection)";
    }
    text
}

fn format_arrival(attempt: &v1::ReceivedAttempt) -> String {
    let mut text = match attempt.number {
        0 => "turned away".into(),
        number => format!("attempt {number}"),
    };
    if attempt.gap.is_some() {
        text += &format!(" after {}", format_duration(attempt.gap));
    }
    // The query is omitted, because it often contains a token.
    let path = escape_controls(attempt.path.split('?').next().unwrap_or_default());
    let method = escape_controls(&attempt.method);
    text += &format!(": {method} {path}, {} bytes", attempt.body_size);
    if attempt.signature() != v1::SignatureCheck::Unspecified {
        text += &format!(", signature {}", attempt.signature().to_keyword().replace('_', " "));
    }
    append_detail(text, &attempt.detail)
}
