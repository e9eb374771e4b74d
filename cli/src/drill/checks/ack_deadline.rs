//! `ack-deadline`: an idle receiver must acknowledge each event within `ack_deadline`.

use std::time::Duration;

use hookproof_proto::time;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "ack-deadline",
    stage: Stage::Exclusive,
    advice: "store the event, respond, and do the slow work in the background",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// A busy machine can delay one response, so the check fails only if this many test runs do.
const MAX_TEST_RUNS: usize = 3;

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let Some(ack_deadline) = context.drill.ack_deadline else {
        let reason = "needs ack_deadline: how long the provider waits for a response";
        return Err(CheckError::new_skip(reason));
    };
    let test = async |test_run: &TestRun<'_>| measure_responses(test_run, ack_deadline).await;
    for _ in 1..MAX_TEST_RUNS {
        let result = context.run_test(&test).await;
        if !matches!(result, Err(CheckError::Failed(_))) {
            return result;
        }
    }
    context.run_test(&test).await
}

async fn measure_responses(test_run: &TestRun<'_>, ack_deadline: Duration) -> CheckResult {
    let limit = time::format(ack_deadline);
    let mut max_duration = Duration::ZERO;
    for event_index in 0..test_run.session.count_applied_events() {
        let request = test_run.prepare_event(event_index).await?;
        let response = test_run.deliver_request(&request).await?;
        let duration = response.duration;
        if duration > ack_deadline {
            let elapsed = time::format(duration);
            return Err(CheckError::new_failure(
                format!("{} was acknowledged after {elapsed}", request.label),
                format!("a response within {limit}"),
                format!("{elapsed}, and too slow on each of {MAX_TEST_RUNS} objects"),
            )
            .with_exchange(response.exchange_index));
        }
        max_duration = max_duration.max(duration);
        test_run.wait_until_applied(event_index, &request).await?;
    }
    Ok(format!("the slowest response took {}, of {limit} allowed", time::format(max_duration)))
}
