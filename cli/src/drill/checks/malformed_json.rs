//! `malformed-json`: a correctly signed body that is not JSON, or not an object, must have no
//! effect.
//!
//! Both a 4xx and a 2xx that quarantines the body are correct. A 5xx causes endless redeliveries.

use hookproof_proto::retry_on::is_success;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    file::generate_id,
    forgery::format_pass_message,
    mutations::truncate_json,
    preconditions::require_json_body,
    response::is_client_error,
    test_run::TestRun,
    variant::send_until_conclusive,
};

pub const CHECK: Check<'static> = Check {
    name: "malformed-json",
    stage: Stage::Concurrent,
    advice: "catch the parse error and respond with 400, or quarantine the body and respond \
        with 2xx",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const NON_OBJECT_ADVICE: &str =
    "check that the parsed body is an object before reading its fields, and respond with 400";

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    require_json_body(context)?;
    let truncated_result = context.run_test(test_truncated_body).await;
    // A warning about the truncated body must not hide a failure with another body.
    if let Ok(_) | Err(CheckError::Warned(_)) = truncated_result {
        context.run_tests(["[]", "null", "1"], test_non_object).await?;
    }
    let status = truncated_result?;
    let observation =
        format!("responded with {status} to signed, invalid JSON, and handled [], null and 1");
    Ok(format_pass_message(context, &observation))
}

async fn test_non_object(test_run: &TestRun<'_>, body: &'static str) -> Result<(), CheckError> {
    let genuine = test_run.prepare_event(0).await?;
    let request =
        genuine.with_mutation(format!("with the body {body}"), |shot| shot.payload = body.into());
    let response = send_until_conclusive(test_run, &request).await?;
    let status = response.get_status();
    if is_success(status) || is_client_error(status) {
        return Ok(());
    }
    let failure =
        response.to_failure(&request, "4xx or 2xx").with_default_advice(NON_OBJECT_ADVICE);
    Err(tolerate_sdk_error(test_run, Some(body), status, failure))
}

/// Downgrades `failure` to a warning if a receiver that follows the provider's SDK also raises an
/// exception for `json_body`, which is `None` for a body that does not parse.
fn tolerate_sdk_error(
    test_run: &TestRun<'_>,
    json_body: Option<&str>,
    status: u32,
    failure: CheckError,
) -> CheckError {
    let scheme_name = test_run.drill.signer.scheme.name;
    let is_unchecked = match scheme_name {
        // The verifying function returns any JSON value as the event.
        "stripe" | "svix" | "standard-webhooks" => json_body.is_some(),
        // Octokit evaluates `"action" in payload`, which throws for a scalar.
        "github" => json_body.is_some_and(|body| body != "[]"),
        // Bolt for Python parses the body and reads its fields with no error handler.
        "slack" => true,
        // The middleware of discord-interactions does not catch the error of `JSON.parse`.
        "discord" => json_body.is_none(),
        _ => false,
    };
    if status < 500 || !is_unchecked {
        return failure;
    }
    failure.downgrade_to_warning(format!("an SDK of {scheme_name} does not check for that either"))
}

/// Returns the status of the response to the truncated body.
async fn test_truncated_body(test_run: &TestRun<'_>) -> Result<u32, CheckError> {
    let event_index = test_run.session.get_primary_event_index();
    let event = &test_run.drill.events[event_index];
    let genuine = test_run.advance_to_event(event_index).await?;
    let state_before = test_run.read_state_after(event_index).await?;

    // It has its own event id, because a receiver that quarantines it may record that id.
    let truncated = test_run
        .build_request(&event.label, &event.content, &generate_id())
        .with_mutation("truncated before signing", |shot| {
            shot.payload = truncate_json(&shot.payload).into();
        });
    let response = send_until_conclusive(test_run, &truncated).await?;
    let status = response.get_status();
    let mut result = Ok(status);
    if !is_success(status) && !is_client_error(status) {
        let failure = response.to_failure(&truncated, "4xx or 2xx, and no change");
        match tolerate_sdk_error(test_run, None, status, failure) {
            warning @ CheckError::Warned(_) => result = Err(test_run.attach_steps(warning)),
            failure => return Err(failure),
        }
    }
    let state_after = test_run.read_settled_state().await?;
    let problem = "a body that is not JSON changed the state";
    test_run.expect_tracked_values_unchanged(&state_before, &state_after, problem)?;

    test_run.deliver_request(&genuine).await?;
    let problem = "after a body that is not JSON, the next event was not applied";
    test_run.wait_for_state(&[&event.expect], problem).await?;
    result
}
