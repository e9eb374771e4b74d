//! `late-completion`: an older event that commits after a newer one must not overwrite it.

use std::{cell::Cell, pin::pin, time::Duration};

use futures_util::future::{maybe_done, try_join};
use tokio::time::{sleep, timeout};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    faults::race_event_at_each_point,
    file::{BEFORE_COMMIT, has_reordered_expectations, list_reordered_expectations},
    preconditions::{require_hook, require_observable_event, require_observable_order},
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "late-completion",
    stage: Stage::Exclusive,
    advice: "compare versions in the statement that writes: UPDATE … WHERE version < :new",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// How long the newer event may block on the paused one, in addition to three processing times.
const NEWER_EVENT_TIMEOUT: Duration = Duration::from_millis(700);
/// How long the probe may block on the paused handler, in addition to one processing time.
const BLOCKED_PROBE_TIMEOUT: Duration = Duration::from_millis(100);
/// At these points the older event has already committed, so it cannot overwrite anything.
const POINTS_AFTER_COMMIT: [&str; 2] = ["after-commit", "after-notify"];

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let hooks = &context.drill.hooks;
    if let Some(database) = context.session.database.filter(|_| hooks.hold.is_none()) {
        match context.session.get_effect_model() {
            Some(_) => require_observable_event(context, "a lost update")?,
            None => require_observable_order(context)?,
        }
        return race_event_at_each_point(context, database).await;
    }
    for hook in [&hooks.hold, &hooks.held, &hooks.release] {
        require_hook(
            hook.as_ref(),
            "[database], or hooks.hold, held and release, to pause a handler before it commits",
        )?;
    }
    require_observable_order(context)?;
    let mut points: Vec<_> = hooks.points.iter().map(String::as_str).collect();
    points.retain(|point| !POINTS_AFTER_COMMIT.contains(point));
    if points.is_empty() {
        return Err(CheckError::new_skip(format!("needs {BEFORE_COMMIT} in hooks.points")));
    }

    // Creation and update are often separate code, so both the first and the last pair race.
    let events = &context.drill.events;
    let mut older_indexes = vec![0, events.len() - 2];
    older_indexes.dedup();
    older_indexes.retain(|older_index| has_reordered_expectations(events, older_index + 2));
    let races =
        older_indexes.iter().flat_map(|&index| points.iter().map(move |&point| (index, point)));

    let has_completed_race = Cell::new(false);
    let result = context.run_tests(races, async |test_run, (older_index, point)| {
        test_race(test_run, older_index, point).await?;
        has_completed_race.set(true);
        Ok(())
    });
    match result.await {
        Ok(()) => {}
        // Not every event reaches every point, so one completed race is enough.
        Err(CheckError::Skipped(_)) if has_completed_race.get() => {}
        Err(error) => return Err(error),
    }
    Ok("an older event that finished late did not overwrite a newer one".into())
}

/// Pauses the event at `older_index` at `point`, and delivers the next event meanwhile.
async fn test_race(
    test_run: &TestRun<'_>,
    older_index: usize,
    point: &str,
) -> Result<(), CheckError> {
    let events = &test_run.drill.events[..older_index + 2];
    let older = test_run.advance_to_event(older_index).await?;
    let state_before = test_run.read_initial_state().await?;
    let session = test_run.session;
    let processing_time = session.baseline.borrow().max_response_time + session.get_baseline_lag();
    test_run.set_breakpoint(&older, point).await?;

    let deliver_newer = async {
        test_run.wait_for_breakpoint().await?;
        sleep(processing_time).await;
        let older_expectation = &events[older_index].expect;
        if let Ok(state) =
            timeout(BLOCKED_PROBE_TIMEOUT + processing_time, test_run.read_state()).await
            && test_run.is_satisfied(older_expectation, &state?)
            && !test_run.is_satisfied(older_expectation, &state_before)
        {
            let reason = format!("{} was applied although hooks.hold was set", older.label);
            return Err(CheckError::new_skip(reason));
        }

        let newer = test_run.prepare_event(older_index + 1).await?;
        let mut delivery = pin!(maybe_done(test_run.deliver_request(&newer)));
        let newer_timeout = NEWER_EVENT_TIMEOUT + processing_time * 3;
        let wait_for_newer = async {
            delivery.as_mut().await;
            test_run.wait_for_change(&state_before, newer_timeout).await
        };
        // A timeout is no failure: blocking the newer event is as correct as applying it first.
        let _ = timeout(newer_timeout, wait_for_newer).await;
        test_run.release_breakpoint().await?;
        delivery.as_mut().await;
        delivery.take_output().expect("the delivery has completed")
    };
    try_join(test_run.deliver_request(&older), deliver_newer).await?;
    let problem = format!("{} finished after a newer event, and left the wrong state", older.label);
    test_run.wait_for_stable_state(&list_reordered_expectations(events), problem).await
}
