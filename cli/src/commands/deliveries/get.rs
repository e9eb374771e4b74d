//! `hookproof get`: prints a delivery and its attempts.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use hookproof_proto::{Policy, describe::format_state, text::escape_controls, v1};
use hookproof_runtime::{Connection, dial::SenderClient};

use crate::{
    commands::connection::ConnectionFlags,
    output::{
        self, OutputFlags,
        format::{
            format_detailed_outcome, format_detailed_reply, format_duration, format_replay,
            format_timestamp,
        },
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The id that `send` or `list` printed
    delivery_id: String,
    /// Print only the payload, byte for byte; with JSON, add it in base64
    #[arg(long)]
    payload: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn get_delivery(args: Args) -> anyhow::Result<ExitCode> {
    let send_request = async |connection: Connection| {
        fetch_delivery(&mut connection.sender(), &args.delivery_id, args.payload).await
    };
    let delivery = args.connection.call_sender(send_request).await?;
    if args.payload && !args.output.is_json() {
        io::stdout().write_all(&delivery.payload)?;
        io::stdout().flush()?;
    } else {
        args.output.print_message(&delivery, format_delivery)?;
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn fetch_delivery(
    sender: &mut SenderClient,
    delivery_id: &str,
    include_payload: bool,
) -> anyhow::Result<v1::Delivery> {
    let request = v1::GetDeliveryRequest { delivery_id: delivery_id.into(), include_payload };
    let response = sender.get_delivery(request).await?.into_inner();
    response.delivery.context("the sender's GetDelivery response has no delivery")
}

pub(super) fn format_delivery(delivery: &v1::Delivery) -> String {
    let summary = format_summary(delivery);
    if delivery.attempts.is_empty() {
        return summary;
    }
    format!("{summary}\n\n{}", format_attempts(&delivery.attempts))
}

fn format_summary(delivery: &v1::Delivery) -> String {
    let mut rows = Vec::new();
    let mut add_row = |name: &str, value: &str| {
        if !value.is_empty() {
            rows.push(vec![name.into(), escape_controls(value)]);
        }
    };
    add_row("delivery", &delivery.id);
    add_row("event", &delivery.event_id);
    add_row("url", &delivery.url);
    match &delivery.outcome {
        Some(outcome) => add_row("state", &format_detailed_outcome(outcome)),
        None => add_row("state", &format_state(delivery.state())),
    }
    if delivery.next_attempt_time.is_some() {
        add_row("next attempt", &format_timestamp(delivery.next_attempt_time));
    }
    add_row("accepted", &format_timestamp(delivery.accept_time));
    if let Some(Ok(policy)) = delivery.policy.as_ref().map(Policy::new) {
        add_row("policy", &policy.to_string());
    }
    let labels: Vec<_> =
        delivery.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    add_row("labels", &labels.join(", "));
    add_row("trace", &delivery.trace_id);
    for replay in &delivery.replays {
        add_row("replay", &format!("{} {}", format_timestamp(replay.time), format_replay(replay)));
    }
    output::format_table(&rows)
}

fn format_attempts(attempts: &[v1::Attempt]) -> String {
    let column_names = ["attempt", "run", "started", "took", "wait after", "reply"];
    let mut rows = vec![column_names.map(String::from).into()];
    rows.extend(attempts.iter().map(|attempt| {
        vec![
            attempt.number.to_string(),
            attempt.run.to_string(),
            format_timestamp(attempt.start_time),
            format_duration(attempt.duration),
            format_duration(attempt.planned_delay),
            format_detailed_reply(attempt.reply.as_ref()),
        ]
    }));
    output::format_table(&rows)
}
