//! `same-change`: one change that arrives under two event ids should have one effect.
//!
//! A second effect only warns, because two equal events can also be two changes.

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    file::generate_id,
    preconditions::{require_effect_count, require_observable_event},
    test_run::TestRun,
    variant::send_until_conclusive,
};

pub const CHECK: Check<'static> = Check {
    name: "same-change",
    stage: Stage::Concurrent,
    advice: "if this change can occur only once, also key its effect by the object and the event \
        type",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    require_observable_event(context, "a second effect")?;
    context.run_test(test_second_id).await?;
    require_effect_count(context).await?;
    Ok("one change under two event ids had one effect".into())
}

async fn test_second_id(test_run: &TestRun<'_>) -> Result<(), CheckError> {
    let event_index = test_run.session.get_primary_event_index();
    let event = &test_run.drill.events[event_index];
    let first = test_run.advance_to_event(event_index).await?;
    test_run.apply_request(event_index, &first).await?;
    let second = test_run.build_request(&event.label, &event.content, &generate_id());
    send_until_conclusive(test_run, &second.with_label_suffix("under a second event id")).await?;
    let problem = format!("{} was applied again under a second event id", first.label);
    let result = test_run.expect_settled_state(&[&event.expect], problem).await;
    result.map_err(|error| error.downgrade_to_warning("a provider can report one change twice"))?;
    Ok(())
}
