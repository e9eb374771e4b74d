//! `hookproof inbox attempts`: lists an inbox's recorded requests.

use hookproof_proto::{
    describe::{append_detail, format_answer},
    text::escape_controls,
    v1,
};
use hookproof_runtime::dial::VerifierClient;

use super::{
    content::{ContentFlags, format_id_source},
    selector::AttemptSelector,
};
use crate::output::{
    ListPrinter, OutputFlags,
    format::{format_duration, format_timestamp},
};

const COLUMN_NAMES: &[&str] =
    &["received", "event", "id from", "attempt", "after", "bytes", "answer"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: AttemptSelector,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    content: ContentFlags,
}

pub async fn list_attempts(verifier: VerifierClient, args: Args) -> anyhow::Result<()> {
    let mut printer = ListPrinter::new(args.output, "attempts", COLUMN_NAMES);
    let mut pages = args.selector.list_pages(verifier, args.content.body);
    while let Some(page) = pages.fetch_next_page().await? {
        let format_content = |attempt: &_| args.content.format_content(attempt);
        printer.print_annotated_page(&page, format_row, format_content)?;
    }
    Ok(printer.finish_list()?)
}

fn format_row(attempt: &v1::ReceivedAttempt) -> Vec<String> {
    let response = attempt.answer.as_ref().map_or("-".into(), format_answer);
    vec![
        format_timestamp(attempt.receive_time),
        escape_controls(&attempt.event_id),
        format_id_source(attempt),
        attempt.number.to_string(),
        format_duration(attempt.gap),
        attempt.body_size.to_string(),
        append_detail(response, &attempt.detail),
    ]
}
