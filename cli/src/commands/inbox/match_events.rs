//! `hookproof inbox match`: asserts on the content and the number of an inbox's events.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::ensure;
use hookproof_proto::{time, v1};
use hookproof_runtime::dial::VerifierClient;

use super::selector::InboxSelector;
use crate::{config::file::read_text, exit_status::to_exit_code, output::OutputFlags};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    inbox: InboxSelector,
    /// Exactly this many events must match; 0 asserts that none does [default: at least 1]
    #[arg(long, value_name = "COUNT")]
    count: Option<u32>,
    /// Only this event can match
    #[arg(long, value_name = "ID")]
    event_id: Option<String>,
    /// The request's method
    #[arg(long)]
    method: Option<String>,
    /// The path below the inbox's URL
    #[arg(long)]
    path: Option<String>,
    /// A header as 'Name: value', or 'Name' for any value
    #[arg(short = 'H', long = "header", value_name = "HEADER")]
    headers: Vec<String>,
    /// A header that the request must not have
    #[arg(long = "no-header", value_name = "NAME")]
    absent_headers: Vec<String>,
    /// JSON that the body must equal
    #[arg(long, value_name = "JSON", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    json: Option<String>,
    /// Like --json, but an object in the body may have further keys
    #[arg(long, value_name = "JSON", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    json_subset: Option<String>,
    /// A file with a JSON Schema that the body must satisfy
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// How long to wait for the expected events
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = time::parse)]
    timeout: Duration,
    /// With --count, how long to wait for a surplus event [default: 500ms]
    #[arg(long, value_name = "DURATION", requires = "count", value_parser = time::parse)]
    quiet_period: Option<Duration>,
    #[command(flatten)]
    output: OutputFlags,
}

pub async fn match_events(mut verifier: VerifierClient, args: Args) -> anyhow::Result<ExitCode> {
    let mut matcher = v1::RequestMatcher {
        method: args.method.unwrap_or_default(),
        path: args.path.unwrap_or_default(),
        absent_headers: args.absent_headers,
        json: args.json.unwrap_or_default(),
        json_subset: args.json_subset.unwrap_or_default(),
        ..Default::default()
    };
    if let Some(path) = &args.json_schema {
        matcher.json_schema = read_text(path)?;
        ensure!(!matcher.json_schema.is_empty(), "--json-schema: {} is empty", path.display());
    }
    for header in args.headers {
        match header.split_once(':') {
            Some((name, value)) => {
                let previous = matcher.headers.insert(name.trim().into(), value.trim().into());
                ensure!(previous.is_none(), "--header names one header twice; give one value");
            }
            None => matcher.present_headers.push(header),
        }
    }
    let request = v1::MatchEventsRequest {
        inbox: args.inbox.name,
        event_id: args.event_id.unwrap_or_default(),
        matcher: Some(matcher),
        count: args.count,
        timeout: Some(time::to_proto(args.timeout)),
        quiet_period: args.quiet_period.map(time::to_proto),
        after_cursor: String::new(),
    };
    let verdict = verifier.match_events(request).await?.into_inner();
    args.output.print_message(&verdict, |verdict| verdict.report.trim_end().into())?;
    Ok(to_exit_code(verdict.passed, verdict.inconclusive))
}
