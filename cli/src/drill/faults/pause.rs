//! `concurrent-duplicate` and `late-completion`: pause a request before each statement, while a
//! copy of it or the next event runs.

use std::{pin::pin, time::Duration};

use futures_util::future::{maybe_done, try_join};
use tokio::time::{sleep, timeout};

use super::injection::{
    Injection, InjectionResult, describe_points, get_event_points, inject_faults,
};
use crate::drill::{
    context::CheckContext,
    database::{
        Database,
        effects::{classify::Role, expectations::list_entries, model::AMBIGUITY_ADVICE},
    },
    error::{CheckError, CheckResult},
    file::{Expectation, has_reordered_expectations, list_reordered_expectations},
    request::Request,
    test_run::TestRun,
};

/// How long the second request may be blocked outside the database, in addition to five
/// processing times.
const BLOCKED_TIMEOUT: Duration = Duration::from_millis(400);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);
const LOST_UPDATE_ADVICE: &str = "compare and write in one statement, as in UPDATE … WHERE version \
    < $1, or hold a lock on the object from the read to the commit";

/// Returns a description of the points.
pub async fn race_copy_at_each_point(
    context: &CheckContext<'_>,
    database: &Database,
) -> Result<String, CheckError> {
    let events = get_event_points(context, database).await?.iter().enumerate();
    let points = events
        .flat_map(|(index, event)| event.before.iter().map(move |point| (index, point.clone())));
    let inject = async |injection: &Injection<'_>| {
        let has_fired =
            race_request(injection, database, &injection.request.to_duplicate()).await?;
        let problem =
            format!("overlapping copies of {} left the wrong state", injection.request.label);
        Ok(InjectionResult {
            has_fired,
            expectations: vec![injection.get_expectation().clone()],
            problem,
        })
    };
    let fired =
        inject_faults(context, database, "races with a copy", points.collect(), inject).await?;
    for injection in &fired {
        check_logs(injection, database)
            .await
            .map_err(|error| injection.test_run.attach_steps(error))?;
    }
    Ok(describe_points(&fired))
}

/// A table that is named like a log, but that a plain duplicate leaves alone, may be an effect.
async fn check_logs(injection: &Injection<'_>, database: &Database) -> Result<(), CheckError> {
    let Some(model) = database.model.get() else { return Ok(()) };
    let indexes = || model.iter_indexes(Role::DeduplicatedLog);
    let rows = database
        .read_object_rows(&model.layout, indexes(), &injection.test_run.get_object_ids())
        .await?;
    let expected_counts = &model.row_counts[injection.event_index];
    let Some(index) = indexes().find(|index| rows[*index].len() > expected_counts[*index]) else {
        return Ok(());
    };
    let name = &model.layout.tables[index].name;
    let failure = CheckError::new_failure(
        format!("overlapping copies added more rows to {name} than consecutive ones"),
        expected_counts[index],
        rows[index].len(),
    );
    Err(failure
        .with_advice(AMBIGUITY_ADVICE)
        .downgrade_to_warning("that is harmless only if it is a log"))
}

pub async fn race_event_at_each_point(
    context: &CheckContext<'_>,
    database: &Database,
) -> CheckResult {
    let (events, event_points) =
        (&context.drill.events, get_event_points(context, database).await?);
    if event_points.len() < 2 {
        return Err(CheckError::new_skip("needs two events that are applied in order"));
    }
    // Creation and update are often separate code, so both the first and the last pair race.
    let mut older_indexes = vec![0, event_points.len() - 2];
    older_indexes.dedup();
    let is_inferred = database.model.get().is_some();
    older_indexes.retain(|index| is_inferred || has_reordered_expectations(events, index + 2));
    let (mut points, mut allowed_states) = (Vec::new(), vec![Vec::new(); events.len()]);
    for index in older_indexes {
        points.extend(event_points[index].before.iter().map(|point| (index, point.clone())));
        allowed_states[index] = if is_inferred {
            let reversed = context
                .run_test(async |test_run| observe_reversed_pair(test_run, index).await)
                .await?;
            vec![events[index + 1].expect.clone(), reversed]
        } else {
            list_reordered_expectations(&events[..index + 2]).into_iter().cloned().collect()
        };
    }
    let inject = async |injection: &Injection<'_>| {
        let newer = injection.test_run.prepare_event(injection.event_index + 1).await?;
        Ok(InjectionResult {
            has_fired: race_request(injection, database, &newer).await?,
            expectations: allowed_states[injection.event_index].clone(),
            problem: format!(
                "{} overlapped a newer event, and left a state that neither order leaves",
                injection.request.label
            ),
        })
    };
    let fired = inject_faults(context, database, "races with a newer event", points, inject).await;
    let fired = fired.map_err(|error| error.with_default_advice(LOST_UPDATE_ADVICE))?;
    Ok(format!(
        "an event that a newer one overtook at each of {} left the state of one of the two orders",
        describe_points(&fired)
    ))
}

/// Returns the state after the event at `older_index` has followed the next one, with no overlap.
/// Whether that state is right is for `ordering` to say.
async fn observe_reversed_pair(
    test_run: &TestRun<'_>,
    older_index: usize,
) -> Result<Expectation, CheckError> {
    let older = test_run.advance_to_event(older_index).await?;
    let newer = test_run.prepare_event(older_index + 1).await?;
    let response = test_run.send_until(&newer, |_| true).await?;
    test_run.read_settled_state().await?;
    test_run.send_until(&older, |_| true).await?;
    if response.causes_redelivery() {
        test_run.read_settled_state().await?;
        test_run.deliver_request(&newer.to_duplicate()).await?;
    }
    Ok(Expectation::from_values(list_entries(&test_run.read_settled_state().await?)))
}

/// Sends `second` while the injection's request is paused, and then delivers both. Returns whether
/// the request reached its point.
async fn race_request(
    injection: &Injection<'_>,
    database: &Database,
    second: &Request,
) -> Result<bool, CheckError> {
    let Injection { test_run, request, .. } = injection;
    let session = test_run.session;
    let fault = injection.set_fault(database, "the first request will be paused at", "paused at:");
    let send_second = async {
        let has_fired = injection.wait_for_fault(&fault).await;
        let mut delivery = pin!(maybe_done(test_run.send_until(second, |_| true)));
        let wait_for_completion = async {
            delivery.as_mut().await;
            if session.is_receiver_asynchronous() {
                sleep(session.get_settle_delay()).await;
            }
        };
        let wait_for_lock = async {
            while !database.reader.has_lock_wait().await? {
                sleep(LOCK_POLL_INTERVAL).await;
            }
            Ok::<_, CheckError>(())
        };
        let max_wait = BLOCKED_TIMEOUT
            + session.baseline.borrow().max_response_time * 5
            + session.get_baseline_lag();
        // Blocking the second request is as correct as completing it first.
        let wait = async {
            tokio::select! {
                () = wait_for_completion => Ok(()),
                result = wait_for_lock => result,
            }
        };
        timeout(max_wait, wait).await.unwrap_or(Ok(()))?;
        drop(fault);
        delivery.as_mut().await;
        Ok((has_fired, delivery.take_output().expect("the delivery has completed")?))
    };
    let (first_response, (has_fired, second_response)) =
        try_join(test_run.send_until(request, |_| true), send_second).await?;
    for (request, response) in [(request, first_response), (second, second_response)] {
        if !response.is_acknowledged() {
            test_run.deliver_request(&request.to_duplicate()).await?;
        }
    }
    Ok(has_fired)
}
