//! `accepts-valid`: delivers each genuine event once, in order, and records the `Baseline`.

use hookproof_proto::{text::format_count, v1::Failure};

use crate::drill::{
    baseline::Baseline,
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult, InfrastructureError},
    preconditions::require_observable_event,
    probe::Probe,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "accepts-valid",
    stage: Stage::Baseline,
    advice: "",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const SIGNATURE_ADVICE: &str = "check the scheme and the first secret, and that no other \
    authentication guards the route; `hookproof sign` shows the headers sent";
const IN_ORDER_ADVICE: &str = "compare versions as numbers, because as text \"10\" is less than \
    \"9\". If they are numbers, compare expect with the probe result";
const UNSTABLE_STATE_ADVICE: &str = "apply the effect of each event once, in one worker";

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let baseline =
        context.run_test(record_baseline).await.map_err(|error| add_advice(context, error))?;
    context.session.baseline.replace(baseline);
    let events = format_count(context.drill.events.len(), "genuine event");
    if context.session.probe.is_none() {
        return Ok(format!("{events} acknowledged; a [probe] would show what was applied"));
    }
    require_observable_event(context, "that an acknowledged event is applied")?;
    let first_unapplied_event = context.drill.events.get(context.session.count_applied_events());
    let summary =
        context.session.get_effect_model().map(|model| format!("\n{}", model.format_summary()));
    let message = match first_unapplied_event {
        None => format!("{events} acknowledged and applied"),
        Some(event) => {
            format!("{events} acknowledged; for {}, see the ordering check", event.label)
        }
    };
    Ok(message + &summary.unwrap_or_default())
}

/// Adds the advice that fits the last response, unless `error` has more specific advice.
fn add_advice(context: &CheckContext<'_>, mut error: CheckError) -> CheckError {
    let exchange_log = context.exchange_log.borrow();
    let Some(reply) = exchange_log.get_last_reply() else { return error };
    if let CheckError::Infrastructure(InfrastructureError::Unreachable { detail, .. }) = &mut error
        && reply.failure() == Failure::Connect
    {
        detail.push_str("\nstart the receiver, and compare its host and port with url");
    }
    let body = String::from_utf8_lossy(&reply.body).to_lowercase();
    let advice = match reply.status {
        0 if reply.failure() == Failure::Timeout => "respond before doing slow work",
        0 => "look in the receiver's log for an uncaught error, and check http or https in url",
        300..400 => {
            "providers follow no redirect; put the final address in url, and exempt the route \
             from login"
        }
        403 if body.contains("csrf") => "exempt the route from CSRF protection",
        401 | 403 => SIGNATURE_ADVICE,
        400..500 if body.contains("signature") => SIGNATURE_ADVICE,
        404 => "compare the path in url with the receiver's route, including any final /",
        405 => "let the route accept POST, or correct the path in url",
        413 => "raise the receiver's limit on the body's size",
        415 => "set the content-type that the receiver expects in the event's headers",
        429 => "raise the rate limit of the test instance",
        400 | 422 if !body.trim().is_empty() && body.trim() != "bad request" => {
            "correct what the response names, in the event's body or headers"
        }
        500.. => {
            "look in the receiver's log for the error; the event may lack a field that it reads, \
             or need hooks.setup"
        }
        _ => return error,
    };
    error.with_default_advice(advice)
}

async fn record_baseline(test_run: &TestRun<'_>) -> Result<Baseline, CheckError> {
    let mut baseline = Baseline::default();
    for (event_index, event) in test_run.drill.events.iter().enumerate() {
        let request = test_run.prepare_event(event_index).await?;
        let state_before = test_run.read_state().await?;
        if event_index == 0 {
            baseline.is_initial_state_null = state_before.is_null();
        }
        let is_observable = !test_run.is_satisfied(&event.expect, &state_before);
        let response = test_run.deliver_request(&request).await?;
        baseline.max_response_time = baseline.max_response_time.max(response.duration);
        if baseline.in_order_failure.is_some() {
            continue;
        }

        match test_run.wait_until_applied(event_index, &request).await {
            Ok(_) => {}
            // The receiver has applied an earlier event, so losing this one is an ordering bug.
            Err(failure @ CheckError::Failed(_)) if baseline.has_observable_event() => {
                let failure = failure.with_advice(IN_ORDER_ADVICE);
                baseline.in_order_failure = Some(test_run.attach_steps(failure));
                continue;
            }
            Err(error) => {
                // A probe that has never succeeded is a more likely cause than the receiver.
                let probe_error =
                    test_run.session.probe.as_ref().and_then(Probe::get_persistent_error);
                return Err(probe_error.map_or(error, CheckError::from));
            }
        }
        baseline.has_effect_count |= event.expect.render(&test_run.get_ids()).has_count();
        if is_observable && !baseline.has_observable_event() {
            let problem = format!("{} was applied, but its state then changed", request.label);
            test_run
                .expect_settled_state(&[&event.expect], problem)
                .await
                .map_err(|error| error.with_advice(UNSTABLE_STATE_ADVICE))?;
        }
        baseline.observable_events.push(is_observable);
    }
    Ok(baseline)
}
