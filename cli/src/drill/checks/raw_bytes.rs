//! `raw-bytes`: a genuine body must be accepted even if parsing and serialising would change it,
//! and however its bytes are divided among reads.

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::CheckResult,
    mutations::{FORM_SAMPLE, UNICODE_SAMPLE, insert_unusual_whitespace, select_split_offsets},
    request::Request,
    variant::{BodyFormat, ExtraField, apply_variant, require_body_format},
};

pub const CHECK: Check<'static> = Check {
    name: "raw-bytes",
    stage: Stage::Concurrent,
    advice: "verify the bytes as they arrived, before any middleware parses, decodes or trims \
        them",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const SPLIT_ADVICE: &str =
    "read the body to its end as bytes, and decode it once; a character can span two reads";

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let format = require_body_format(context)?;
    if format == BodyFormat::Json {
        apply_variant(context, add_whitespace).await?;
    }
    let Some(field) = ExtraField::detect_support(context).await? else {
        let result = apply_variant(context, split_body).await;
        result.map_err(|error| error.with_default_advice(SPLIT_ADVICE))?;
        return Ok("accepted the raw body, also in several writes; it takes no extra field, so \
            put Unicode in an event"
            .into());
    };
    let (description, text, observation) = match format {
        BodyFormat::Json => {
            ("with Unicode in an extra field", UNICODE_SAMPLE, "unusual whitespace and Unicode")
        }
        BodyFormat::Form => {
            ("with mixed percent-encoding in an extra field", FORM_SAMPLE, "mixed percent-encoding")
        }
    };
    field.send_text(description, text).await?;
    let result = field.send_mutated(description, text, split_body).await;
    result.map_err(|error| error.with_default_advice(SPLIT_ADVICE))?;
    Ok(format!("accepted {observation}, also in several writes"))
}

fn add_whitespace(request: Request) -> Request {
    request.with_mutation("with unusual whitespace", |shot| {
        shot.payload = insert_unusual_whitespace(&shot.payload).into();
    })
}

fn split_body(request: Request) -> Request {
    request.with_mutation("in several writes", |shot| {
        shot.split_offsets = select_split_offsets(&shot.payload);
    })
}
