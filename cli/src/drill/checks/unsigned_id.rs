//! `unsigned-id`: a replay with a new id in its unsigned headers must have no effect.
//!
//! Anyone who has captured a request can resend its signed bytes with other unsigned headers.

use hookproof_proto::{headers::EVENT_ID, retry_on::is_success};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    file::{Drill, Template, generate_id},
    forgery::require_signed_body,
    preconditions::{require_effect_count, require_observable_event},
    request::Request,
    response::is_rejection,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "unsigned-id",
    stage: Stage::Concurrent,
    advice: "deduplicate by a value that the signature covers, such as an id in the body",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// The unsigned headers by which each provider tells receivers to deduplicate.
fn list_recommended_headers(scheme_name: &str) -> &'static [&'static str] {
    match scheme_name {
        "github" => &["x-github-delivery"],
        "shopify" => &["x-shopify-webhook-id", "x-shopify-event-id"],
        "gitlab" => &["idempotency-key", "webhook-id"],
        "twilio" => &["i-twilio-idempotency-token"],
        _ => &[],
    }
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    // Without a signed body, whoever can replay a request can also send any other event.
    require_signed_body(context)?;
    if let Err(skip) = require_observable_event(context, "a second effect") {
        require_unsigned_id(context.drill)?;
        return Err(skip);
    }
    // The tests run for every scheme, because a receiver may trust the unsigned `EVENT_ID` header.
    context.run_tests(0..context.session.count_applied_events(), test_replay).await?;
    require_unsigned_id(context.drill)?;
    require_effect_count(context).await?;
    Ok("a replay with a new, unsigned id changed nothing".into())
}

async fn test_replay(test_run: &TestRun<'_>, event_index: usize) -> Result<(), CheckError> {
    let genuine = test_run.advance_to_event(event_index).await?;
    test_run.apply_request(event_index, &genuine).await?;
    let scheme_name = test_run.drill.signer.scheme.name;
    let recommended_headers = list_recommended_headers(scheme_name);
    expect_no_effect(test_run, event_index, &genuine, recommended_headers).await?;
    if recommended_headers.is_empty() {
        return Ok(());
    }
    expect_no_effect(test_run, event_index, &genuine, &[]).await.map_err(|error| {
        error.downgrade_to_warning(format!("{scheme_name} recommends deduplicating by that id"))
    })
}

/// Replays `genuine` with a new id in every unsigned header except `kept_headers`.
async fn expect_no_effect(
    test_run: &TestRun<'_>,
    event_index: usize,
    genuine: &Request,
    kept_headers: &[&str],
) -> Result<(), CheckError> {
    let replay = build_replay(test_run, event_index, genuine, kept_headers);
    // No provider sends this request, so rejecting it is as correct as ignoring it.
    test_run.send_until(&replay, |status| is_success(status) || is_rejection(status)).await?;
    let problem = format!("a replay of {} with a new id changed the state", genuine.label);
    test_run.expect_settled_state(&[&test_run.drill.events[event_index].expect], problem).await?;
    Ok(())
}

fn build_replay(
    test_run: &TestRun<'_>,
    event_index: usize,
    genuine: &Request,
    kept_headers: &[&str],
) -> Request {
    let scheme = &test_run.drill.signer.scheme;
    let signed_id_header = scheme.id_header.as_ref().filter(|_| scheme.signs_id());
    let new_id = generate_id();
    let content = &test_run.drill.events[event_index].content;
    let mut new_headers = test_run.build_request("", content, &new_id).shot.set_headers;
    new_headers.retain(|name, _| {
        let name = name.to_ascii_lowercase();
        !kept_headers.contains(&name.as_str()) && signed_id_header.is_none_or(|id| *id != *name)
    });
    let mut description = "again, with a new id in its unsigned headers".to_owned();
    if !kept_headers.is_empty() {
        description += &format!(" other than {}", kept_headers.join(" and "));
    }
    genuine.with_mutation(description, |shot| {
        shot.set_headers.extend(new_headers);
        shot.set_headers.entry(EVENT_ID.to_string()).or_insert(new_id.clone());
        if signed_id_header.is_none() && kept_headers.is_empty() {
            shot.event_id = new_id;
        }
    })
}

/// Requires an unsigned id header, from the scheme or from an event's `headers`.
fn require_unsigned_id(drill: &Drill) -> Result<(), CheckError> {
    let scheme = &drill.signer.scheme;
    let is_in_scheme = scheme.id_header.is_some() && !scheme.signs_id();
    let mut event_headers = drill.events.iter().flat_map(|event| event.content.headers.values());
    if is_in_scheme || event_headers.any(Template::has_event_id) {
        return Ok(());
    }
    Err(CheckError::new_skip(format!("the {} scheme has no unsigned id", scheme.name)))
}
