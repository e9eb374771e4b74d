//! `large-body`: an event as large as the provider sends must be accepted.

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    request::Request,
    variant::{BodyFormat, ExtraField, apply_variant, require_body_format},
};

pub const CHECK: Check<'static> = Check {
    name: "large-body",
    stage: Stage::Concurrent,
    advice: "raise the limit on the body's size in the framework, in any proxy, and in the \
        column that stores it",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// For a provider that is not known to send more: the most that Standard Webhooks recommends.
const DEFAULT_KILOBYTES: usize = 20;

/// Returns a size that the provider of `scheme_name` is known to reach.
fn get_known_kilobytes(scheme_name: &str) -> Option<usize> {
    match scheme_name {
        // A push of many files. The cap is 25 MB, which few installations ever receive.
        "github" => Some(500),
        // An order or a product with many items exceeds the common limit of 100 kB.
        "shopify" => Some(200),
        // A batch is sent when it reaches 768 kB.
        "sendgrid" => Some(750),
        _ => None,
    }
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let scheme_name = context.drill.signer.scheme.name;
    let known_kilobytes = get_known_kilobytes(scheme_name);
    let kilobytes = known_kilobytes.unwrap_or(DEFAULT_KILOBYTES);
    let event = &context.drill.events[context.session.get_primary_event_index()];
    let padding_bytes = (kilobytes * 1000).saturating_sub(event.content.body.render_sample().len());
    let description = format!("padded to {kilobytes} kB");

    let result = match ExtraField::detect_support(context).await? {
        Some(field) => field.send_text(&description, &"x".repeat(padding_bytes)).await,
        None if require_body_format(context)? == BodyFormat::Json => {
            let append_spaces = |genuine: Request| {
                genuine.with_mutation(&description, |shot| {
                    shot.payload = [&shot.payload[..], &vec![b' '; padding_bytes]].concat().into();
                })
            };
            apply_variant(context, append_spaces).await
        }
        None => return Err(CheckError::new_skip("the receiver takes no extra field as padding")),
    };
    result.map_err(|error| match known_kilobytes {
        Some(_) => error,
        None => error.downgrade_to_warning(format!("no size is known for {scheme_name}")),
    })?;
    Ok(format!("accepted a body of {kilobytes} kB"))
}
