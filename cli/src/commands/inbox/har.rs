//! `hookproof inbox export`: prints recorded requests as HTTP Archive 1.2.

use std::io::{self, BufWriter, Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use hookproof_proto::{describe::format_answer, masking, time, v1};
use hookproof_runtime::dial::VerifierClient;
use http::StatusCode;
use serde_json::{Value, json};

use super::selector::AttemptSelector;
use crate::output::format::format_timestamp;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: AttemptSelector,
    /// Keep the value of every header and query parameter, including credentials
    #[arg(long)]
    unmasked: bool,
}

pub async fn export_attempts(verifier: VerifierClient, args: Args) -> anyhow::Result<()> {
    let mut pages = args.selector.list_pages(verifier, true);
    // The first page is fetched before any output, so that an error prints no partial document.
    let mut page = pages.fetch_next_page().await?;
    let mut writer = BufWriter::new(io::stdout());
    let creator = json!({ "name": "hookproof", "version": env!("CARGO_PKG_VERSION") });
    write!(writer, r#"{{"log":{{"version":"1.2","creator":{creator},"entries":["#)?;
    let mut separator = "\n";
    while let Some(attempts) = page {
        for attempt in &attempts {
            write!(writer, "{separator}{}", build_entry(attempt, args.unmasked))?;
            separator = ",\n";
        }
        page = pages.fetch_next_page().await?;
    }
    writeln!(writer, "\n]}}}}")?;
    Ok(writer.flush()?)
}

fn build_entry(attempt: &v1::ReceivedAttempt, unmasked: bool) -> Value {
    let answer = attempt.answer.clone().unwrap_or_default();
    let milliseconds = time::from_proto_or_zero(answer.duration).as_secs_f64() * 1000.0;
    json!({
        "startedDateTime": format_timestamp(attempt.receive_time),
        "time": milliseconds,
        "request": build_request(attempt, unmasked),
        "response": build_response(&answer, &attempt.http_version),
        "cache": {},
        "timings": { "send": 0, "wait": milliseconds, "receive": 0 },
        "comment": attempt.detail,
        "_eventId": attempt.event_id,
        "_attempt": attempt.number,
    })
}

fn build_name_value(name: &str, value: &str) -> Value {
    json!({ "name": name, "value": value })
}

fn build_request(attempt: &v1::ReceivedAttempt, unmasked: bool) -> Value {
    let format_header = |name: &str, value: &str| {
        if unmasked { value } else { masking::mask_header(name, value) }.to_owned()
    };
    let headers = attempt.headers.iter().map(|header| {
        let (name, value) =
            (header.get_original_name(), format_header(&header.name, &header.value));
        if header.original_value.is_empty() || value != header.value {
            return build_name_value(name, &value);
        }
        // JSON cannot hold bytes that are not UTF-8. ISO 8859-1 maps each byte to one character.
        let value: String = header.original_value.iter().copied().map(char::from).collect();
        json!({ "name": name, "value": value, "_encoding": "iso-8859-1" })
    });
    let find_header = |name| {
        let header = attempt.headers.iter().find(|header| header.name == name)?;
        Some(format_header(name, &header.value))
    };
    let (path, query) = attempt.path.split_once('?').unwrap_or((&attempt.path, ""));
    let query = if unmasked { query.into() } else { masking::mask_query(query) };
    let parameters = url::form_urlencoded::parse(query.as_bytes())
        .map(|(name, value)| build_name_value(&name, &value));
    let target = if unmasked { &attempt.path } else { path };
    let host = if attempt.authority.is_empty() { "localhost" } else { &attempt.authority };
    let host = format_header("host", host);
    let mut body = match str::from_utf8(&attempt.body) {
        Ok(text) => json!({ "text": text }),
        Err(_) => json!({ "text": STANDARD.encode(&attempt.body), "encoding": "base64" }),
    };
    body["mimeType"] = find_header("content-type").unwrap_or_default().into();
    if attempt.body.len() as u64 != attempt.body_size {
        body["comment"] = "the verifier has evicted this body".into();
    }
    json!({
        "method": attempt.method,
        "url": format!("{}://{host}{target}", attempt.scheme),
        "httpVersion": attempt.http_version,
        "cookies": [],
        "headers": headers.collect::<Vec<_>>(),
        "queryString": parameters.collect::<Vec<_>>(),
        "postData": body,
        "headersSize": -1,
        "bodySize": attempt.body_size,
    })
}

fn build_response(answer: &v1::Answer, http_version: &str) -> Value {
    let status = StatusCode::from_u16(answer.status as u16).ok();
    let retry_after = (!answer.retry_after.is_empty())
        .then(|| build_name_value("retry-after", &answer.retry_after));
    json!({
        "status": answer.status,
        "statusText": status.and_then(|status| status.canonical_reason()).unwrap_or_default(),
        "httpVersion": http_version,
        "cookies": [],
        "headers": Vec::from_iter(retry_after),
        "content": { "size": 0, "mimeType": "" },
        "redirectURL": "",
        "headersSize": -1,
        "bodySize": -1,
        "comment": format_answer(answer),
    })
}
