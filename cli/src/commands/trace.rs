//! `hookproof trace`: draws a trace as a waterfall in the terminal.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use hookproof_proto::{
    masking::{mask_attribute, mask_text},
    text::{escape_controls, format_count},
    time, v1,
};
use hookproof_runtime::Connection;
use hookproof_view::{TraceAxis, format_span_summary};

use super::connection::ConnectionFlags;
use crate::{
    client::traces::{EXPORT_LAG, fetch_complete_trace, fetch_trace},
    output::{self, BOLD_STYLE, DIM_STYLE, ERROR_STYLE, OutputFlags, apply_style},
};

const BAR_WIDTH: usize = 40;
const MAX_INDENT_LEVEL: usize = 12;
const MAX_NAME_CHARS: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// A trace id, a delivery id or an event id
    id: String,
    /// Wait until spans of these names have arrived, such as outcome
    #[arg(long = "await", value_name = "NAME", value_delimiter = ',')]
    await_spans: Vec<String>,
    /// How long to wait for the trace and its awaited spans [default: 30s with --await]
    #[arg(long, value_name = "DURATION", value_parser = time::parse)]
    timeout: Option<Duration>,
    /// Show each span's attributes
    #[arg(long)]
    attributes: bool,
    /// Keep credentials in span names, attributes and status messages
    #[arg(long)]
    unmasked: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn print_trace(args: Args) -> anyhow::Result<ExitCode> {
    let send_request = async |verifier: Connection| {
        if args.await_spans.is_empty() && args.timeout.is_none() {
            return Ok(
                fetch_complete_trace(&verifier, &args.id, Instant::now() + EXPORT_LAG).await?
            );
        }
        Ok(fetch_trace(&verifier, &args.id, args.await_spans, args.timeout).await?)
    };
    let mut trace = args.connection.call_verifier(send_request).await?;
    if !args.unmasked {
        trace.spans.iter_mut().for_each(mask_span);
    }
    args.output.print_message(&trace, |trace| format_waterfall(trace, args.attributes))?;
    Ok(ExitCode::SUCCESS)
}

fn mask_span(span: &mut v1::Span) {
    span.name = mask_text(&span.name);
    span.status_message = mask_text(&span.status_message);
    for (name, value) in &mut span.attributes {
        *value = mask_attribute(name, value);
    }
}

fn format_waterfall(trace: &v1::GetTraceResponse, include_attributes: bool) -> String {
    let axis = TraceAxis::from_spans(&trace.spans);
    let mut rows = vec![["span", "service", "start", "took"].map(String::from).into()];
    rows.extend(trace.spans.iter().map(|span| format_span_row(&axis, span)));
    // Styles are applied to whole lines after alignment, because cells cannot contain them.
    let table = output::format_table(&rows);
    let mut table_lines = table.lines();
    let title = apply_style(BOLD_STYLE, format!("trace {}", trace.trace_id));
    let span_count = format_count(trace.spans.len(), "span");
    let mut lines = vec![
        format!("{title}: {span_count} over {}\n", time::format(axis.length)),
        apply_style(DIM_STYLE, table_lines.next().unwrap_or_default()),
    ];
    for (line, span) in table_lines.zip(&trace.spans) {
        lines.push(if span.failed { apply_style(ERROR_STYLE, line) } else { line.into() });
        let mut add_annotation = |text: String| {
            lines.push(apply_style(
                DIM_STYLE,
                format!("{}    {}", format_indent(span), escape_controls(&text)),
            ));
        };
        for link in &span.links {
            add_annotation(format!("links to trace {}", link.trace_id));
        }
        let exception = ["exception.type", "exception.message"].map(|key| span.attributes.get(key));
        let exception: Vec<_> = exception.into_iter().flatten().map(String::as_str).collect();
        if !exception.is_empty() {
            add_annotation(format!("exception {}", exception.join(": ")));
        }
        if include_attributes {
            for (key, value) in &span.attributes {
                add_annotation(format!("{key} = {value}"));
            }
        }
    }
    if trace.omitted_spans > 0 {
        let omitted = format_count(trace.omitted_spans, "more span");
        lines.push(format!(
            "… and {omitted}; give a delivery's or an event's id to see only its own"
        ));
    }
    if !trace.other_trace_ids.is_empty() {
        lines.push(format!("\nOther traces of this id: {}", trace.other_trace_ids.join(", ")));
    }
    lines.join("\n")
}

fn format_span_row(axis: &TraceAxis, span: &v1::Span) -> Vec<String> {
    let (start, end) = axis.get_offsets(span);
    let name = escape_controls(&format!("{} {}", span.name, format_span_summary(span)));
    vec![
        format_indent(span) + &name.chars().take(MAX_NAME_CHARS).collect::<String>(),
        escape_controls(span.service.trim_start_matches("hookproof-")),
        time::format(start),
        time::format(end - start),
        draw_bar(axis, span),
    ]
}

fn format_indent(span: &v1::Span) -> String {
    "  ".repeat((span.depth as usize).min(MAX_INDENT_LEVEL))
}

fn draw_bar(axis: &TraceAxis, span: &v1::Span) -> String {
    let axis_seconds = axis.length.as_secs_f64().max(f64::MIN_POSITIVE);
    let to_column = |offset: Duration| {
        (offset.as_secs_f64() / axis_seconds * BAR_WIDTH as f64).round() as usize
    };
    let (start, end) = axis.get_offsets(span);
    let left_padding = to_column(start).min(BAR_WIDTH - 1);
    let width = (to_column(end) - left_padding).max(1);
    let right_padding = BAR_WIDTH - left_padding - width;
    let fill = if span.name == "wait" { "·" } else { "█" };
    format!("│{}{}{}│", " ".repeat(left_padding), fill.repeat(width), " ".repeat(right_padding))
}
