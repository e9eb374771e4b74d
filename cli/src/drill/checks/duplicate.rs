//! `duplicate`: a second copy of an applied event must be acknowledged and have no effect.

use hookproof_proto::text::escape_controls;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    database::effects::model::{AMBIGUITY_ADVICE, LINK_ADVICE},
    error::{CheckError, CheckResult},
    preconditions::require_effect_count,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "duplicate",
    stage: Stage::Concurrent,
    advice: "record each event id under a unique constraint, and respond to a duplicate with \
        2xx without processing it",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const TABLE_ADVICE: &str = "record each event id under a unique constraint, and respond to a \
    duplicate with 2xx without processing it. If that table is only a log, list the others in \
    database.tables";
const UNTRACKED_CHANGE_ADVICE: &str =
    "if this change is an effect, add its pointer to expect, and the check will fail on it";

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let result = context.run_tests(0..context.session.count_applied_events(), test_duplicate).await;
    if let Some(model) = context.session.get_effect_model() {
        result.map_err(|error| error.with_default_advice(TABLE_ADVICE))?;
        reject_ambiguous_tables(&model.list_ambiguous_names())?;
        reject_unlinked_tables(&model.unlinked_names)?;
    } else {
        result?;
    }
    require_effect_count(context).await?;
    Ok("a second copy of each event was acknowledged and changed nothing".into())
}

fn reject_ambiguous_tables(names: &[String]) -> Result<(), CheckError> {
    if names.is_empty() {
        return Ok(());
    }
    let problem = format!("a second copy of an event changed {}", names.join(", "));
    let failure = CheckError::new_failure(problem, "no change, except in a log", "a change");
    Err(failure
        .with_advice(AMBIGUITY_ADVICE)
        .downgrade_to_warning("the drill cannot tell a log from an effect there"))
}

fn reject_unlinked_tables(names: &[String]) -> Result<(), CheckError> {
    if names.is_empty() {
        return Ok(());
    }
    let problem = format!("the events change {}", escape_controls(&names.join(", ")));
    let failure = CheckError::new_failure(
        problem,
        "rows that refer to the object",
        "rows that objects share",
    );
    Err(failure
        .with_advice(LINK_ADVICE)
        .downgrade_to_warning("no check sees a second effect there; if it has no effect, list the others in database.tables"))
}

async fn test_duplicate(test_run: &TestRun<'_>, event_index: usize) -> Result<(), CheckError> {
    // A concurrent run omits the slow steps. If anything changes, it is rerun exclusively.
    let is_exclusive = test_run.context.is_exclusive();
    let request = test_run.advance_to_event(event_index).await?.into_backdated();
    let mut state_before = test_run.apply_request(event_index, &request).await?;
    if is_exclusive {
        state_before = test_run.read_settled_state().await?;
    }
    test_run.deliver_request(&request.to_duplicate()).await?;

    let problem = format!("a second copy of {} changed the state", request.label);
    let expected = [&test_run.drill.events[event_index].expect];
    let state_after = test_run.expect_settled_state(&expected, &problem).await?;
    if is_exclusive {
        test_run.expect_tracked_values_unchanged(&state_before, &state_after, &problem)?;
    }
    // Any other change only warns: a probe may count deliveries, which is not an effect.
    let result = test_run.expect_all_values_unchanged(&state_before, &state_after, problem).await;
    result.map_err(|error| {
        error
            .with_advice(UNTRACKED_CHANGE_ADVICE)
            .downgrade_to_warning("no expect names what changed")
    })
}
