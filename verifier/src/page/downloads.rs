//! One recorded request as exact bytes, for the page's copy and download controls.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;

use super::{
    commands::{CommandBuilder, HttpRequest},
    content::{PageError, Query},
    run_snapshot::find_event,
};
use crate::{
    inbox::{Inbox, decode_body},
    record::{LogPosition, RecordedRequest},
};

pub struct Download {
    /// Has only letters, digits and `- _ . ~`.
    pub file_name: String,
    pub content: Bytes,
}

/// `query` selects the request with `id` and `position`, and its representation with `format`.
pub fn build_download(
    commands: &CommandBuilder,
    inbox: &Inbox,
    query: &Query,
    max_payload: usize,
) -> Result<Download, PageError> {
    let position = query.parse_number("position")?.unwrap_or_default();
    let request = copy_request(inbox, query.get_value("id"), position)?;
    let body = request.get_complete_body().ok_or(PageError::RequestEvicted)?;
    let (extension, content) = match query.get_value("format") {
        "body" => ("body", body.clone()),
        "base64" => ("base64", STANDARD.encode(body).into()),
        "decompressed" => {
            let decoded = decode_body(&request.to_header_map(), body, max_payload)
                .map_err(|error| PageError::Unavailable { reason: error.to_string() })?;
            ("decompressed", decoded.into_owned().into())
        }
        "curl" => {
            let target = request.get_path();
            let url = commands.build_webhook_url(&target);
            let (method, headers) = (request.get_method(), request.list_headers());
            let request = HttpRequest { method: &method, url: &url, headers: &headers, body };
            ("sh", commands.format_exact_curl(&request, &target).into())
        }
        value => {
            let advice = "give body, base64, decompressed or curl";
            return Err(PageError::InvalidParameter {
                name: "format",
                value: value.into(),
                advice,
            });
        }
    };
    Ok(Download { file_name: format!("{}-{position}.{extension}", inbox.name), content })
}

fn copy_request(
    inbox: &Inbox,
    event_id: &str,
    position: LogPosition,
) -> Result<RecordedRequest, PageError> {
    let log = inbox.log.lock();
    let attempts = &find_event(&log, event_id)?.history.attempts;
    let index = attempts.binary_search_by_key(&position, |attempt| attempt.position);
    Ok(attempts[index.map_err(|_| PageError::RequestEvicted)?].request.clone())
}
