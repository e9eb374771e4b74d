//! `late-redelivery`: a deduplication key must last until the provider's last retry.

use std::time::Duration;

use hookproof_proto::time;
use hookproof_runtime::virtual_time::VirtualInstant;

use crate::{
    drill::{
        check::{Check, Procedure, Stage},
        context::CheckContext,
        error::{CheckError, CheckResult, InfrastructureError},
        preconditions::{require_effect_count, require_observable_event},
        profile::Redelivery,
        test_run::TestRun,
    },
    process::clock::build_unreached_error,
};

pub const CHECK: Check<'static> = Check {
    name: "late-redelivery",
    stage: Stage::Clock,
    advice: "keep each event id for longer than the provider's retry horizon, and respond to a \
        duplicate with 2xx",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// The redelivery precedes the horizon by this time, or by a twentieth of a shorter horizon. A key
/// whose lifetime equals the horizon is correct, and must not expire while the request is sent.
const MAX_HORIZON_MARGIN: Duration = Duration::from_mins(1);

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let horizon = require_retry_horizon(context)?;
    require_observable_event(context, "a second effect")?;
    let test =
        async |test_run: &TestRun<'_>, index| test_redelivery(test_run, index, horizon).await;
    context.run_tests(0..context.session.count_applied_events(), test).await?;
    require_effect_count(context).await?;
    Ok(format!("a redelivery of each event {} changed nothing", describe_horizon(horizon)))
}

fn require_retry_horizon(context: &CheckContext<'_>) -> Result<Duration, CheckError> {
    let provider = &context.drill.provider;
    let reason = match provider.retry_horizon {
        None if provider.rules.redelivery == Redelivery::Never => {
            "the provider never redelivers by itself"
        }
        _ if context.session.clock.is_none() => {
            r#"needs start and clock = "virtual" in [receiver]"#
        }
        None => "needs provider.retry_horizon, the time from a first delivery to its last retry",
        Some(horizon) => return Ok(horizon),
    };
    Err(CheckError::new_skip(reason))
}

async fn test_redelivery(
    test_run: &TestRun<'_>,
    event_index: usize,
    horizon: Duration,
) -> Result<(), CheckError> {
    let request = test_run.advance_to_event(event_index).await?;
    let redeliver_at = VirtualInstant::now() + horizon - MAX_HORIZON_MARGIN.min(horizon / 20);
    test_run.apply_request(event_index, &request).await?;
    let delay = Duration::from_secs((redeliver_at - VirtualInstant::now()).as_secs());
    test_run.advance_clock(delay).await?;

    // Time alone may change the state, as when a trial ends, so `expect` need not hold any more.
    let state_before = test_run.read_settled_state().await?;
    if let Err(error) = test_run.deliver_request(&request.to_duplicate()).await {
        require_new_event_accepted(test_run.context).await?;
        return Err(error);
    }
    let state_after = test_run.read_settled_state().await?;
    let problem = format!(
        "a redelivery of {} {} changed the state",
        request.label,
        describe_horizon(horizon)
    );
    test_run.expect_tracked_values_unchanged(&state_before, &state_after, problem)
}

/// A process that verifies signatures on real time, behind a proxy that is on the clock, rejects
/// every request after a step. That says nothing about redeliveries.
async fn require_new_event_accepted(context: &CheckContext<'_>) -> Result<(), CheckError> {
    let result = context.run_test(async |test_run| test_run.apply_events(0..1).await).await;
    let Err(CheckError::Failed(finding)) = result else { return result };
    let cause = format!("after a step it fails new events too ({})", finding.problem);
    Err(InfrastructureError::Clock(build_unreached_error("the receiver", cause).to_string()).into())
}

fn describe_horizon(horizon: Duration) -> String {
    format!("at the end of the retry horizon ({} of virtual time)", time::format(horizon))
}
