//! `hookproof inbox list`: lists a verifier's inboxes.

use hookproof_proto::v1;
use hookproof_runtime::dial::VerifierClient;

use crate::output::{ListPrinter, OutputFlags, format::format_timestamp};

const COLUMN_NAMES: &[&str] = &["name", "created", "events", "requests", "url"];
const PAGE_SIZE: u32 = 1000;

pub async fn list_inboxes(mut verifier: VerifierClient, output: OutputFlags) -> anyhow::Result<()> {
    let mut printer = ListPrinter::new(output, "inboxes", COLUMN_NAMES);
    let mut page_token = String::new();
    loop {
        let request = v1::ListInboxesRequest { page_size: PAGE_SIZE, page_token };
        let page = verifier.list_inboxes(request).await?.into_inner();
        printer.print_page(&page.inboxes, format_row)?;
        if page.next_page_token.is_empty() {
            return Ok(printer.finish_list()?);
        }
        page_token = page.next_page_token;
    }
}

fn format_row(inbox: &v1::InboxSummary) -> Vec<String> {
    vec![
        inbox.name.clone(),
        format_timestamp(inbox.create_time),
        inbox.event_count.to_string(),
        inbox.request_count.to_string(),
        inbox.url.clone(),
    ]
}
