//! `header-variants`: headers that HTTP defines as equivalent must be treated alike. Proxies and
//! HTTP/2 change the letter case of names, and providers add a charset without notice.

use std::mem;

use hookproof_proto::{headers::EVENT_ID, signing::Scheme};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::CheckResult,
    request::Request,
    variant::{BodyFormat, apply_variant, require_body_format},
};

pub const CHECK: Check<'static> = Check {
    name: "header-variants",
    stage: Stage::Concurrent,
    advice: "look up header names without regard to letter case",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const CONTENT_TYPE: &str = "content-type";
const CHARSET_ADVICE: &str = "compare only the media type, the part of content-type before any ;";

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let scheme = &context.drill.signer.scheme;
    apply_variant(context, |genuine| rename_headers(&genuine, scheme, "lower", str::to_lowercase))
        .await?;
    apply_variant(context, |genuine| rename_headers(&genuine, scheme, "upper", str::to_uppercase))
        .await?;
    let Ok(format) = require_body_format(context) else {
        return Ok("accepted header names in lower and upper case".into());
    };
    apply_variant(context, toggle_charset).await.map_err(|error| {
        let error = error.with_default_advice(CHARSET_ADVICE);
        match format {
            BodyFormat::Json => error,
            // Slack's Bolt for JavaScript compares the whole value.
            BodyFormat::Form => error.downgrade_to_warning("forms rarely have a charset"),
        }
    })?;
    Ok("accepted header names in lower and upper case, with and without a charset".into())
}

fn rename_headers(
    genuine: &Request,
    scheme: &Scheme,
    case_name: &str,
    convert_case: fn(&str) -> String,
) -> Request {
    genuine.with_mutation(format!("with header names in {case_name} case"), |shot| {
        let headers = mem::take(&mut shot.set_headers).into_iter();
        shot.set_headers = headers.map(|(name, value)| (convert_case(&name), value)).collect();
        let mut names = mem::take(&mut shot.header_names);
        names.extend([
            CONTENT_TYPE.into(),
            EVENT_ID.to_string(),
            scheme.signature_header.to_string(),
        ]);
        names.extend(
            scheme.timestamp_header.iter().chain(&scheme.id_header).map(ToString::to_string),
        );
        shot.header_names = names.iter().map(|name| convert_case(name)).collect();
    })
}

/// Adds a charset to the content type, or removes its parameters if it has some.
fn toggle_charset(mut request: Request) -> Request {
    let headers = &mut request.shot.set_headers;
    let name = headers.keys().find(|name| name.eq_ignore_ascii_case(CONTENT_TYPE)).cloned();
    let value = headers
        .entry(name.unwrap_or_else(|| CONTENT_TYPE.into()))
        .or_insert_with(|| "application/json".into());
    *value = match value.split_once(';') {
        Some((media_type, _)) => media_type.into(),
        None => format!("{value}; charset=utf-8"),
    };
    let description = format!("with the content type {value}");
    request.with_label_suffix(description)
}
