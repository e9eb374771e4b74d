//! `lost-response`: a redelivery after the sender disconnected must not repeat the effect.

use tokio::time::sleep;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    preconditions::require_effect_count,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "lost-response",
    stage: Stage::Concurrent,
    advice: "commit the claim and the effect together, whether or not the response can be \
        delivered",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    context.run_tests(0..context.session.count_applied_events(), test_redelivery).await?;
    require_effect_count(context).await?;
    Ok("a redelivery after a lost response had one effect".into())
}

async fn test_redelivery(test_run: &TestRun<'_>, event_index: usize) -> Result<(), CheckError> {
    let request = test_run.advance_to_event(event_index).await?.into_backdated();
    let abandoned =
        request.with_mutation("from a sender that disconnects", |shot| shot.abandon = true);
    test_run.send_until(&abandoned, |_| true).await?;
    sleep(test_run.session.get_settle_delay()).await;
    test_run.deliver_request(&request.to_duplicate()).await?;
    let problem =
        format!("after a lost response, a redelivery of {} left the wrong state", request.label);
    test_run.wait_for_stable_state(&[&test_run.drill.events[event_index].expect], problem).await
}
