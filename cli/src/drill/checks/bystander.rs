//! `bystander`: the events of one object must not change other objects.

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    preconditions::require_observable_event,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "bystander",
    stage: Stage::Isolation,
    advice: "include the object's id in the condition of every write, and in every \
        deduplication key",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    require_observable_event(context, "whether one object's events change another")?;
    context.run_test(test_isolation).await?;
    Ok("the events of one object left three other objects unchanged".into())
}

/// A write with no condition on the object may affect the oldest row, the newest or all rows, so
/// the updated object is created between two others.
async fn test_isolation(oldest: &TestRun<'_>) -> Result<(), CheckError> {
    let primary_index = oldest.session.get_primary_event_index();
    let unused = oldest.create_sibling("").await?;
    let unused_state_before = unused.read_initial_state().await?;
    let updated = oldest.create_sibling(", for a second object").await?;
    let newest = oldest.create_sibling(", for a third object").await?;
    for object in [oldest, &updated, &newest] {
        object.apply_events(0..primary_index + 1).await?;
    }
    updated.apply_events(primary_index + 1..oldest.session.count_applied_events()).await?;

    let expected = [&oldest.drill.events[primary_index].expect];
    oldest.expect_settled_state(&expected, "the second object's events changed the first").await?;
    newest.wait_for_state(&expected, "the second object's events changed the third").await?;
    let unused_state_after = unused.read_state().await?;
    let problem = "an object that received no event has changed";
    unused.expect_tracked_values_unchanged(&unused_state_before, &unused_state_after, problem)
}
