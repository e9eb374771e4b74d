//! `retry-after-failure`: an event whose processing fails once must be applied exactly once.

use hookproof_proto::retry_on::is_success;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    evidence::is_delayed_by_failure,
    faults::cut_at_each_point,
    preconditions::{require_effect_count, require_hook, require_observable_event},
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "retry-after-failure",
    stage: Stage::Exclusive,
    advice: "on a failure, roll back, release the claim and respond with 5xx; or store the \
        event and retry it",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    if let Some(database) =
        context.session.database.filter(|_| context.drill.hooks.fail_next.is_none())
    {
        require_observable_event(context, "whether a failed event is eventually applied")?;
        let observation = cut_at_each_point(context, database).await?;
        return require_effect_count(context).await.map(|()| observation);
    }
    require_hook(
        context.drill.hooks.fail_next.as_ref(),
        "[database] or hooks.fail_next, to make processing fail",
    )?;
    require_observable_event(context, "whether a failed event is eventually applied")?;
    let has_failed = context.run_test(test_failed_processing).await?;
    if !has_failed && !is_delayed_by_failure(context).await? {
        return Err(CheckError::new_skip(
            "hooks.fail_next had no visible effect: the event was acknowledged at once, and \
             applied as quickly as without the hook",
        ));
    }
    require_effect_count(context).await?;
    Ok("an event whose processing failed was eventually applied, once".into())
}

/// Returns whether any response reported the failure.
async fn test_failed_processing(test_run: &TestRun<'_>) -> Result<bool, CheckError> {
    let mut has_failed = false;
    let session = test_run.session;
    let first_index = session.get_primary_event_index();
    // A worker's own retry may be slow, and is the same code for every event, so one is enough.
    let last_index = if session.is_receiver_asynchronous() {
        first_index
    } else {
        session.count_applied_events() - 1
    };
    test_run.apply_events(0..first_index).await?;
    for event_index in first_index..=last_index {
        let request = test_run.prepare_event(event_index).await?.into_backdated();
        let expected = [&test_run.drill.events[event_index].expect];
        test_run.record_step("hooks.fail_next");
        test_run.run_hook(test_run.drill.hooks.fail_next.as_ref()).await?;
        let is_final = |status| {
            has_failed |= !is_success(status);
            is_success(status)
        };
        test_run.send_until(&request, is_final).await?.expect_success(&request)?;
        let problem =
            format!("{} failed once, and was then not applied exactly once", request.label);
        test_run.wait_for_state(&expected, problem).await?;

        test_run.deliver_request(&request.to_duplicate()).await?;
        let problem = format!("{} failed, was retried, and was then applied again", request.label);
        if event_index == last_index {
            test_run.expect_settled_state(&expected, problem).await?;
        } else {
            test_run.wait_for_state(&expected, problem).await?;
        }
    }
    Ok(has_failed)
}
