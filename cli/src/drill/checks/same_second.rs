//! `same-second`: events of one object that have equal timestamps must all be applied.

use hookproof_proto::signing::to_unix_seconds;
use hookproof_runtime::virtual_time::get_wall_time;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    preconditions::require_observable_order,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "same-second",
    // Under the load of other checks, the shared signed timestamp could exceed a short tolerance.
    stage: Stage::Exclusive,
    advice: "a timestamp in seconds neither identifies nor orders events; on a tie, compare \
        versions or fetch the object",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// After this many seconds, the signed timestamp is renewed. Paddle's tolerance is 5 s.
const MAX_TIMESTAMP_AGE_SECONDS: u64 = 2;

/// The providers whose events are known to have no finer time than seconds.
const WHOLE_SECOND_SCHEMES: [&str; 2] = ["stripe", "github"];

/// Which timestamps of the events are equal.
#[derive(Clone, Copy, PartialEq)]
enum Tie {
    Signed,
    /// Also `{{now}}` and `{{now_iso}}`, in the requests and in `expect`.
    SignedAndContent,
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    require_observable_order(context)?;
    context.run_test(async |test_run| test_equal_timestamps(test_run, Tie::Signed).await).await?;
    if !context.drill.events.iter().any(|event| event.content.has_time()) {
        return Ok("applied consecutive events with no time between them".into());
    }
    let result = context
        .run_test(async |test_run| test_equal_timestamps(test_run, Tie::SignedAndContent).await);
    let is_observed = result.await.map_err(|error| {
        if WHOLE_SECOND_SCHEMES.contains(&context.drill.signer.scheme.name) {
            error
        } else {
            error.downgrade_to_warning("this matters if the provider's times are whole seconds")
        }
    })?;
    if !is_observed {
        return Err(CheckError::new_skip(
            "needs an expect that differs from the previous event's in more than {{now}}",
        ));
    }
    Ok("applied consecutive events that have the same time in their content".into())
}

/// Returns whether the probe showed the effect of any event after the first.
async fn test_equal_timestamps(test_run: &TestRun<'_>, tie: Tie) -> Result<bool, CheckError> {
    let mut signed_at = get_wall_time();
    let mut previous_state = None;
    let mut is_observed = false;
    for (event_index, event) in test_run.drill.events.iter().enumerate() {
        if event_index > 0 && tie == Tie::SignedAndContent {
            test_run.decrement_creation_time();
        }
        let mut request = test_run.prepare_event(event_index).await?;
        if let Some(state) = &previous_state {
            is_observed |= !test_run.is_satisfied(&event.expect, state);
            request = request.with_label_suffix(match tie {
                Tie::Signed => "in the same second",
                Tie::SignedAndContent => "with the time of event 1",
            });
        }
        if signed_at.elapsed().unwrap_or_default().as_secs() >= MAX_TIMESTAMP_AGE_SECONDS {
            signed_at = get_wall_time();
        }
        request.shot.timestamp = Some(to_unix_seconds(signed_at).to_string());
        test_run.deliver_request(&request).await?;
        let problem = format!("{} was acknowledged, but not applied as expected", request.label);
        previous_state = Some(test_run.wait_for_state(&[&event.expect], problem).await?);
    }
    Ok(is_observed)
}
