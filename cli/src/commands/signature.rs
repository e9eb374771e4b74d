//! `hookproof sign`, `verify-signature`, `generate-secret` and `public-key`, which work offline.

use std::{
    fs,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
use hookproof_proto::{
    Signer, headers,
    signing::{Mechanism, Message, Scheme, diagnose, to_unix_seconds},
    text::escape_controls,
    v1::{self, SignatureCheck},
};
use http::HeaderMap;
use serde_json::json;
use url::Url;

use crate::{
    config::{
        request::{HeaderFlags, PayloadFlags},
        signing::SigningFlags,
    },
    output::{self, ERROR_STYLE, OutputFlags, SUCCESS_STYLE, apply_style},
};

#[derive(clap::Args)]
pub struct SignArgs {
    /// The event's id, for schemes that send one [default: a new id]
    #[arg(long, value_name = "ID", alias = "id")]
    event_id: Option<String>,
    /// The signed time, in seconds since 1970 [default: now]
    #[arg(long, value_name = "SECONDS")]
    timestamp: Option<String>,
    /// The URL of the request, for twilio
    #[arg(long, value_name = "URL")]
    url: Option<String>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    payload: PayloadFlags,
    #[command(flatten)]
    signing: SigningFlags,
}

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// A file of 'Name: value' lines, such as the output of `sign` or a logged request
    #[arg(long, value_name = "FILE")]
    headers_file: Option<PathBuf>,
    /// When the request arrived, in seconds since 1970 [default: now]
    #[arg(long, value_name = "SECONDS")]
    now: Option<u32>,
    /// The URL of the request with its query, for twilio
    #[arg(long, value_name = "URL")]
    url: Option<String>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    headers: HeaderFlags,
    #[command(flatten)]
    payload: PayloadFlags,
    #[command(flatten)]
    signing: SigningFlags,
}

#[derive(clap::Args)]
pub struct GenerateSecretArgs {
    /// The signature scheme that the secret is for
    #[arg(long, value_name = "NAME", default_value = "standard-webhooks")]
    scheme: String,
}

#[derive(clap::Args)]
pub struct PublicKeyArgs {
    #[command(flatten)]
    signing: SigningFlags,
}

pub fn generate_secret(args: GenerateSecretArgs) -> anyhow::Result<ExitCode> {
    let scheme = Scheme::new(&v1::Signing { scheme: args.scheme, ..Default::default() })?;
    ensure!(scheme.needs_secret(), "the {} scheme has no secret", scheme.name);
    output::print_line(scheme.generate_secret())?;
    Ok(ExitCode::SUCCESS)
}

pub fn print_public_keys(args: PublicKeyArgs) -> anyhow::Result<ExitCode> {
    let signer = Signer::new(&load_required_signing(&args.signing)?)?;
    let public_keys = signer.list_public_keys();
    ensure!(
        !public_keys.is_empty(),
        "this {} secret has no public key; give the receiver the secret itself",
        signer.scheme.name
    );
    for public_key in public_keys {
        output::print_line(public_key)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Parses `--url`, which a scheme that signs the URL requires.
fn parse_url_flag(signer: &Signer, url: Option<&str>) -> anyhow::Result<Option<Url>> {
    ensure!(
        url.is_some() || signer.scheme.mechanism != Mechanism::UrlSignature,
        "the {} scheme signs the URL; give it with --url",
        signer.scheme.name
    );
    Ok(url.map(|url| headers::parse_url("--url", url)).transpose()?)
}

pub fn sign_payload(args: SignArgs) -> anyhow::Result<ExitCode> {
    let signer = Signer::for_sending(&load_required_signing(&args.signing)?)?;
    let id = args.event_id.unwrap_or_else(|| format!("msg_{:016x}", fastrand::u64(..)));
    signer.scheme.validate_event_id(&id)?;
    let timestamp =
        args.timestamp.unwrap_or_else(|| to_unix_seconds(SystemTime::now()).to_string());
    let body = args.payload.read_payload()?;
    let mut header_map = HeaderMap::new();
    let url = parse_url_flag(&signer, args.url.as_deref())?;
    let message = Message { id: &id, timestamp: &timestamp, body: &body };
    let changes = signer.sign_request(message, url.as_ref(), &mut header_map)?;
    let signed_body = changes.body.as_deref().map(String::from_utf8_lossy);
    let headers =
        headers::to_proto(&header_map).into_iter().map(|header| (header.name, header.value));
    if args.output.is_json() {
        let mut document = json!({ "headers": headers.collect::<serde_json::Value>() });
        if let Some(url) = changes.url {
            document["url"] = url.as_str().into();
        }
        if let Some(body) = signed_body {
            document["body"] = body.into();
        }
        output::print_json(&document)?;
    } else if let Some(body) = signed_body {
        output::print_line(body)?;
    } else {
        if let Some(url) = changes.url {
            // Standard output stays a file of headers.
            eprintln!("send the request to {}", headers::mask_password(url.as_str()));
        }
        for (name, value) in headers {
            output::print_line(format_args!("{name}: {value}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn verify_signature(args: VerifyArgs) -> anyhow::Result<ExitCode> {
    let signing = load_required_signing(&args.signing)?;
    let headers = load_headers(&args)?;
    let body = args.payload.read_payload()?;
    let now = match args.now {
        Some(seconds) => UNIX_EPOCH + Duration::from_secs(seconds.into()),
        None => SystemTime::now(),
    };
    let signer = Signer::new(&signing)?;
    parse_url_flag(&signer, args.url.as_deref())?;
    let Err(rejection) = signer.verify_request(args.url.as_deref(), &headers, &body, now) else {
        if args.output.is_json() {
            output::print_json(&json!({ "valid": true, "check": "valid" }))?;
        } else {
            output::print_line(apply_style(SUCCESS_STYLE, "valid"))?;
        }
        return Ok(ExitCode::SUCCESS);
    };
    let likely_cause = diagnose(&signing, &headers, &body, now);
    if args.output.is_json() {
        output::print_json(&json!({
            "valid": false,
            "check": rejection.check.to_keyword(),
            "detail": rejection.detail,
            "likely_cause": likely_cause,
        }))?;
    } else {
        let detail = escape_controls(&rejection.detail);
        output::print_line(format_args!("{} {detail}", apply_style(ERROR_STYLE, "not valid:")))?;
        match likely_cause {
            Some(cause) => output::print_line(format_args!("likely cause: {cause}"))?,
            None => output::print_line(get_general_advice(rejection.check))?,
        }
    }
    Ok(ExitCode::FAILURE)
}

/// Returns the advice for a rejection whose cause could not be diagnosed.
fn get_general_advice(check: SignatureCheck) -> &'static str {
    match check {
        SignatureCheck::OutsideTolerance => {
            "the signature itself matches; for a request from the past, give --now"
        }
        SignatureCheck::Mismatch => {
            "no common error explains it; check the secret, and that these are the raw bytes"
        }
        _ => "give the request's headers with --header or --headers-file",
    }
}

fn load_required_signing(flags: &SigningFlags) -> anyhow::Result<v1::Signing> {
    flags.load_signing()?.context("give the secret with --secret, --secret-env or --secret-file")
}

/// Merges `--header` with `--headers-file`. The flag takes precedence.
fn load_headers(args: &VerifyArgs) -> anyhow::Result<HeaderMap> {
    let mut headers = args.headers.parse_headers()?;
    if let Some(path) = &args.headers_file {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        for line in text.trim_start_matches('\u{feff}').lines() {
            // This skips the request line and HTTP/2 pseudo-headers of a pasted request.
            if let Some((name, value)) = line.split_once(':')
                && let Ok(name) = name.trim().parse::<http::HeaderName>()
            {
                headers.entry(name.to_string()).or_insert_with(|| value.trim().into());
            }
        }
    }
    Ok(headers::parse("--header", &headers)?)
}
