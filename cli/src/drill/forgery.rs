//! The test procedure that all checks with forged requests share.

use hookproof_proto::signing::SdkQuirk;
use serde_json::Value;

use super::{
    context::CheckContext,
    error::{CheckError, CheckResult},
    request::Request,
    response::{Response, is_client_error, is_rejection},
    test_run::TestRun,
};

const VERIFY_FIRST_ADVICE: &str =
    "verify the signature first: a rejected request must write nothing, not even its event id";
const ERROR_STATUS_ADVICE: &str = "catch the error that verification raises, as for a missing header or \
    a signature of another length, and respond with 401; a 5xx or no response asks for a redelivery";
const SUCCESS_STATUS_ADVICE: &str = "respond with 401 when verification fails; after any other \
    status, a wrong secret would discard genuine events with no error at the provider";

/// Requires a scheme that has a signature or a credential to forge.
pub fn require_authentication(context: &CheckContext<'_>) -> Result<(), CheckError> {
    let scheme = &context.drill.signer.scheme;
    if !scheme.needs_secret() {
        return Err(CheckError::new_skip(
            "the none scheme has no authentication, so anyone can send an event",
        ));
    }
    Ok(())
}

/// Requires a scheme under which a changed body is a forgery.
pub fn require_signed_body(context: &CheckContext<'_>) -> Result<(), CheckError> {
    require_authentication(context)?;
    let scheme = &context.drill.signer.scheme;
    if !scheme.signs_body() {
        let reason = format!("the {} scheme does not sign the event", scheme.name);
        return Err(CheckError::new_skip(reason));
    }
    Ok(())
}

/// Runs a check that consists of one `expect_rejection`. `description` names the forgeries.
pub async fn run_forgery_check(
    context: &CheckContext<'_>,
    description: &str,
    build_forgeries: impl FnOnce(&Request) -> Vec<Request>,
) -> CheckResult {
    require_authentication(context)?;
    let test = async |test_run: &TestRun<'_>| {
        expect_rejection(test_run, |genuine| Ok(build_forgeries(genuine))).await
    };
    context.run_test(test).await?;
    Ok(format_pass_message(context, &format!("rejected {description}")))
}

/// Sends forgeries of the primary event. Each must get a 4xx and leave the state unchanged, and
/// the genuine event must then still be applied.
pub async fn expect_rejection(
    test_run: &TestRun<'_>,
    build_forgeries: impl FnOnce(&Request) -> Result<Vec<Request>, CheckError>,
) -> Result<(), CheckError> {
    let event_index = test_run.session.get_primary_event_index();
    let genuine = test_run.advance_to_event(event_index).await?;
    let state_before = test_run.read_state_after(event_index).await?;
    for (rejected_count, forgery) in build_forgeries(&genuine)?.iter().enumerate() {
        let response = test_run.send_until(forgery, is_rejection).await?;
        if is_client_error(response.get_status()) {
            continue;
        }
        test_run.discard_previous_steps(rejected_count);
        return Err(describe_wrong_status(test_run, forgery, &response, &state_before).await);
    }

    let expect_no_side_effect = async {
        let state_after = test_run.read_settled_state().await?;
        let problem = "a forgery was rejected, but changed the state";
        test_run.expect_tracked_values_unchanged(&state_before, &state_after, problem)?;
        test_run.deliver_request(&genuine).await?;
        let problem = "after a rejected forgery, the genuine event was not applied";
        test_run.wait_for_state(&[&test_run.drill.events[event_index].expect], problem).await
    };
    expect_no_side_effect.await.map_err(|error| error.with_advice(VERIFY_FIRST_ADVICE))?;
    Ok(())
}

/// Returns the failure for a forgery that got no 4xx. If it was applied, the advice is that of the
/// check. If the probe shows that it was not, only the status needs a fix.
async fn describe_wrong_status(
    test_run: &TestRun<'_>,
    forgery: &Request,
    response: &Response,
    state_before: &Value,
) -> CheckError {
    let mut failure = response.to_failure(forgery, "4xx, and no change");
    // A probe error is ignored, because the forgery may have crashed the receiver.
    let Ok(state_after) = test_run.read_settled_state().await else { return failure };
    let Some(finding) = failure.get_finding_mut() else { return failure };
    if let Err(CheckError::Failed(change)) =
        test_run.expect_tracked_values_unchanged(state_before, &state_after, "")
    {
        finding.problem = format!("a forgery was applied: {}", finding.problem);
        finding.observed = format!("{}, and then {}", finding.observed, change.observed);
    } else if test_run.session.baseline.borrow().has_observable_event() {
        finding.problem = format!("wrong status, but no effect: {}", finding.problem);
        if !response.is_receiver_down {
            let is_error = matches!(response.get_status(), 0 | 500..);
            finding.advice =
                Some(if is_error { ERROR_STATUS_ADVICE } else { SUCCESS_STATUS_ADVICE });
        }
    }
    failure
}

/// Appends to `observation` whether the probe confirmed that the state did not change.
pub fn format_pass_message(context: &CheckContext<'_>, observation: &str) -> String {
    if context.session.baseline.borrow().has_observable_event() {
        format!("{observation}; nothing changed")
    } else {
        format!("{observation}, going by its status")
    }
}

/// Downgrades a failure to a warning if an SDK of the provider has `quirk`. A side effect of a
/// rejected request is never the SDK's behaviour, so it remains a failure.
pub fn tolerate_sdk_quirk(
    context: &CheckContext<'_>,
    quirk: SdkQuirk,
    error: CheckError,
) -> CheckError {
    let scheme = &context.drill.signer.scheme;
    let is_side_effect = matches!(&error, CheckError::Failed(finding) if finding.advice == Some(VERIFY_FIRST_ADVICE));
    if scheme.has_sdk_quirk(quirk) && !is_side_effect {
        error.downgrade_to_warning(format!("an SDK of {} does the same", scheme.name))
    } else {
        error
    }
}
