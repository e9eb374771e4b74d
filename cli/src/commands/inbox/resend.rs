//! `hookproof inbox resend`: sends a recorded request again, to another receiver.

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail, ensure};
use hookproof_proto::{
    Signer, headers,
    limits::KIB,
    signing::{Mechanism, Message, to_unix_seconds},
    text::escape_controls,
    time, v1,
};
use hookproof_runtime::{
    dial::VerifierClient,
    relay::{self, RelayError, RequestHead},
    tls,
};
use serde_json::json;
use tokio::time::timeout;

use super::selector::AttemptSelector;
use crate::{
    config::signing::SigningFlags,
    output::{self, OutputFlags},
};

const MAX_DISPLAYED_BYTES: usize = 4 * KIB;

#[derive(clap::Args)]
#[command(after_help = "The recorded signature is sent unchanged. Give the signing flags to sign \
the request again if its timestamp is too old for the receiver.")]
pub struct Args {
    #[command(flatten)]
    selector: AttemptSelector,
    /// The receiver's URL. The request's path below its inbox, and its query, are appended
    #[arg(long, value_name = "URL")]
    to: String,
    /// Which attempt of the event [default: the latest request]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<u32>,
    /// How long to wait for the receiver's response
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = time::parse)]
    timeout: Duration,
    /// Also trust the PEM certificates in this file for an https receiver
    #[arg(long, value_name = "FILE")]
    receiver_ca_file: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    signing: SigningFlags,
}

pub async fn resend_request(verifier: VerifierClient, args: Args) -> anyhow::Result<ExitCode> {
    let url = headers::parse_url("--to", &args.to)?;
    let mut attempt = find_attempt(verifier, &args).await?;
    if let Some(signing) = args.signing.load_signing()? {
        replace_signature(&mut attempt, &Signer::for_sending(&signing)?)?;
    }
    let tls_config = tls::load_client_config(args.receiver_ca_file.as_deref())?.into();
    let head = RequestHead {
        inbox_name: &args.selector.inbox.name,
        method: &attempt.method,
        target: &attempt.path,
        headers: &attempt.headers,
        body_size: attempt.body.len(),
    };
    let exchange =
        relay::send_request(&url, tls_config, &head, &attempt.body[..], MAX_DISPLAYED_BYTES);
    let response = match timeout(args.timeout, exchange).await {
        Ok(Ok(response)) => response,
        Ok(Err(error @ RelayError::DotSegment(_))) => bail!(error),
        Ok(Err(error)) => bail!("the receiver did not respond: {error}"),
        Err(_) => bail!("the receiver did not respond within {}", time::format(args.timeout)),
    };
    let status = response.status;
    let body = String::from_utf8_lossy(&response.body);
    if args.output.is_json() {
        output::print_json(
            &json!({ "event_id": attempt.event_id, "status": status.as_u16(), "body": body, "body_complete": response.is_body_complete }),
        )?;
    } else {
        let event_id = escape_controls(&attempt.event_id);
        output::print_line(format_args!("event {event_id} was answered {status}"))?;
        for line in body.lines() {
            output::print_line(escape_controls(line))?;
        }
        if !response.is_body_complete {
            output::print_line("(the response body is truncated)")?;
        }
    }
    Ok(if status.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns the latest recorded request that matches `--event-id` and `--attempt`.
async fn find_attempt(
    verifier: VerifierClient,
    args: &Args,
) -> anyhow::Result<v1::ReceivedAttempt> {
    let is_match =
        |attempt: &v1::ReceivedAttempt| args.attempt.is_none_or(|number| number == attempt.number);
    let mut pages = args.selector.list_pages(verifier, true);
    let mut latest_match = None;
    while let Some(page) = pages.fetch_next_page().await? {
        latest_match = page.into_iter().rfind(is_match).or(latest_match);
    }
    let attempt =
        latest_match.context("there is no such request; `hookproof inbox attempts` lists them")?;
    ensure!(
        attempt.body.len() as u64 == attempt.body_size,
        "the verifier has evicted that request's body"
    );
    Ok(attempt)
}

/// Replaces the signature of `attempt`. The order and case of its headers do not change.
fn replace_signature(attempt: &mut v1::ReceivedAttempt, signer: &Signer) -> anyhow::Result<()> {
    let recorded = headers::from_proto(&attempt.headers);
    let id = signer.get_event_id(&recorded).unwrap_or(&attempt.event_id);
    let timestamp = to_unix_seconds(SystemTime::now()).to_string();
    let mut signed = recorded.clone();
    ensure!(
        signer.scheme.mechanism != Mechanism::UrlSignature,
        "resend cannot sign the URL, as the {} scheme requires; use `hookproof send`",
        signer.scheme.name
    );
    let message = Message { id, timestamp: &timestamp, body: &attempt.body };
    if let Some(body) = signer.sign_request(message, None, &mut signed)?.body {
        attempt.body = body.into();
    }
    for (name, value) in &signed {
        if signed.get_all(name) == recorded.get_all(name) {
            continue;
        }
        let headers = &mut attempt.headers;
        let index = headers.iter().position(|header| header.name == name.as_str());
        let original_name = index.map_or(name.as_str(), |index| headers[index].get_original_name());
        let replacement = v1::Header::from_original(original_name.as_bytes(), value.as_bytes());
        headers.retain(|header| header.name != name.as_str());
        headers.insert(index.unwrap_or(headers.len()), replacement);
    }
    Ok(())
}
