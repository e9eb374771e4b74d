//! `concurrent-duplicate`: overlapping requests for one object must have one effect for each event.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::future::{join, join_all, join3};
use hookproof_proto::{retry_on::is_success, time};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    faults::race_copy_at_each_point,
    file::{has_reordered_expectations, list_reordered_expectations},
    preconditions::{require_effect_count, require_observable_event, require_observable_order},
    request::Request,
    response::is_retryable,
    sweep::{CopySweep, list_event_offsets, list_short_offsets},
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "concurrent-duplicate",
    stage: Stage::Concurrent,
    advice: "claim the event id with one atomic insert before processing; a lookup followed \
        by an insert is a race",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const COPY_COUNT: usize = 5;
/// The copies are simultaneous only at the socket, so a narrow race inside the receiver needs
/// several rounds.
const ROUND_COUNT: usize = 3;

const LOST_UPDATE_ADVICE: &str = "lock the object's row from the read to the write, or compare \
    and write in one statement";

/// Pauses need the receiver to themselves, so with `[database]` the check runs alone.
pub const DATABASE_CHECK: Check<'static> = Check {
    stage: Stage::Exclusive,
    procedure: Procedure::BuiltIn(|context| Box::pin(run_database_check(context))),
    ..CHECK
};

async fn run_database_check(context: &CheckContext<'_>) -> CheckResult {
    let database = context.session.database.expect("the file has a [database] table");
    require_observable_event(context, "a second effect")?;
    let points = race_copy_at_each_point(context, database).await?;
    // A race can also lie before the first statement.
    run_check(context).await?;
    Ok(format!(
        "a copy had no effect, at one instant or while the first was paused at each of {points}"
    ))
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let session = context.session;
    let processing_time = session.baseline.borrow().max_response_time + session.get_baseline_lag();
    let mut schedules = vec![vec![Duration::ZERO; COPY_COUNT]; ROUND_COUNT];
    // Without a probe only statuses are evaluated. An exclusive run follows the failure of another
    // check, and would test the objects one at a time.
    let is_sweeping = session.probe.is_some() && !context.is_exclusive();
    if is_sweeping {
        schedules.extend(list_short_offsets());
    }
    let mut older_indexes = Vec::new();
    // All requests of a race share one URL.
    if is_sweeping && require_observable_order(context).is_ok() && !context.drill.url.has_event_id()
    {
        // Creation and update are often separate code, so both the first and the last pair race.
        let events = &context.drill.events;
        older_indexes.extend([0, events.len() - 2]);
        older_indexes.dedup();
        older_indexes.retain(|older_index| has_reordered_expectations(events, older_index + 2));
    }

    let raced_pair_count = Cell::new(0);
    let event_races = older_indexes.iter().map(async |&older_index| {
        if race_events(context, older_index, processing_time).await? {
            raced_pair_count.update(|count| count + 1);
        }
        Ok(())
    });
    let object_count = Cell::new(schedules.len());
    let max_offset = Cell::new(schedules.iter().flatten().copied().max().unwrap_or_default());
    let fixed_races = context.run_tests(&schedules, async |test_run, offsets| {
        for event_index in 0..session.count_applied_events() {
            race_copies(test_run, event_index, offsets).await?;
        }
        Ok(())
    });
    let sweep = async {
        if is_sweeping {
            let (swept_count, swept_offset) = sweep_copies(context, processing_time).await?;
            object_count.update(|count| count + swept_count);
            max_offset.update(|offset| offset.max(swept_offset));
        }
        Ok(())
    };
    let (fixed_result, sweep_result, event_results) =
        join3(fixed_races, sweep, join_all(event_races)).await;
    let copy_errors = [fixed_result, sweep_result].into_iter().filter_map(Result::err);
    CheckError::select_most_relevant(copy_errors).map_or(Ok(()), Err)?;
    event_results.into_iter().collect::<Result<(), CheckError>>()?;
    require_effect_count(context).await?;

    Ok(format!(
        "copies from 0 to {} ms apart had one effect, on {} objects{}",
        max_offset.get().as_millis(),
        object_count.get(),
        if raced_pair_count.get() > 0 { "; so had different events that overlapped" } else { "" },
    ))
}

/// Runs a `CopySweep` for each event. Returns the number of objects and the largest offset.
async fn sweep_copies(
    context: &CheckContext<'_>,
    processing_time: Duration,
) -> Result<(usize, Duration), CheckError> {
    let session = context.session;
    let sweeps: Vec<_> = (0..session.count_applied_events())
        .map(|_| RefCell::new(CopySweep::new(processing_time)))
        .collect();
    let mut active_indexes: Vec<_> = (0..sweeps.len()).collect();
    let mut object_count = 0;
    let max_offset = Cell::new(Duration::ZERO);
    while !active_indexes.is_empty() {
        let test = async |test_run: &TestRun<'_>, object_index| {
            let mut applied_count = 0;
            for &event_index in &active_indexes {
                test_run.apply_events(applied_count..event_index).await?;
                applied_count = event_index + 1;
                let offsets = sweeps[event_index].borrow().list_offsets(object_index);
                max_offset.update(|offset| offset.max(offsets[offsets.len() - 1]));
                let duration = race_copies(test_run, event_index, &offsets).await?;
                sweeps[event_index]
                    .borrow_mut()
                    .record_sample(duration + session.get_baseline_lag());
            }
            Ok(())
        };
        context.run_tests(CopySweep::OBJECT_INDEXES, test).await?;
        object_count += CopySweep::OBJECT_INDEXES.len();
        active_indexes.retain(|&event_index| sweeps[event_index].borrow_mut().start_next_round());
    }
    Ok((object_count, max_offset.get()))
}

/// Delivers the event at `event_index` as one copy at each of `offsets`. Returns the response time
/// of the first copy.
async fn race_copies(
    test_run: &TestRun<'_>,
    event_index: usize,
    offsets: &[Duration],
) -> Result<Duration, CheckError> {
    let request = test_run.prepare_event(event_index).await?;
    let label = &request.label;
    let (action, kind) = if offsets.iter().all(Duration::is_zero) {
        (format!("{} simultaneous copies of {label}", offsets.len()), "simultaneous")
    } else {
        (format!("copies of {label}, at {}", format_offsets(offsets)), "overlapping")
    };
    let copies: Vec<_> = offsets.iter().map(|&offset| delay_request(&request, offset)).collect();
    let responses = test_run.send_simultaneously(&action, &copies).await?;
    for response in &responses {
        if !is_retryable(response.get_status()) && !response.causes_redelivery() {
            response.expect_success(&request)?;
        }
    }
    if responses.iter().any(|response| !is_success(response.get_status())) {
        test_run.deliver_request(&request.to_duplicate()).await?;
    }
    let problem = format!("{kind} copies of {label} left the wrong state");
    let expected = [&test_run.drill.events[event_index].expect];
    test_run.wait_for_stable_state(&expected, problem).await?;
    Ok(responses[0].duration)
}

/// Races the event at `older_index` with the next one. Returns false if their state is also wrong
/// when the newer one precedes the older one with no overlap, which `ordering` reports.
async fn race_events(
    context: &CheckContext<'_>,
    older_index: usize,
    processing_time: Duration,
) -> Result<bool, CheckError> {
    let races = context
        .run_tests(list_event_offsets(processing_time), async |test_run, offsets| {
            test_event_pair(test_run, older_index, Some(offsets)).await
        });
    let control =
        context.run_test(async |test_run| test_event_pair(test_run, older_index, None).await);
    match join(races, control).await {
        (_, Err(CheckError::Failed(_))) => Ok(false),
        (Err(error), _) | (_, Err(error)) => Err(error),
        (Ok(()), Ok(())) => Ok(true),
    }
}

/// Without `offsets`, sends the newer event, and the older one when that has been processed.
async fn test_event_pair(
    test_run: &TestRun<'_>,
    older_index: usize,
    offsets: Option<[Duration; 2]>,
) -> Result<(), CheckError> {
    let older = test_run.advance_to_event(older_index).await?;
    let newer = test_run.prepare_event(older_index + 1).await?;
    let pair = format!("{} and {}", older.label, newer.label);
    let responses = if let Some(offsets) = offsets {
        let requests = [delay_request(&older, offsets[0]), delay_request(&newer, offsets[1])];
        let action = format!("{pair}, at {}", format_offsets(&offsets));
        test_run.send_simultaneously(&action, &requests).await?
    } else {
        let newer_response = test_run.send_until(&newer, |_| true).await?;
        test_run.read_settled_state().await?;
        vec![test_run.send_until(&older, |_| true).await?, newer_response]
    };
    for (request, response) in [older, newer].iter().zip(responses) {
        if is_retryable(response.get_status()) || response.causes_redelivery() {
            test_run.send_until(&request.to_duplicate(), is_success).await?;
        }
    }
    let expectations = list_reordered_expectations(&test_run.drill.events[..older_index + 2]);
    test_run
        .wait_for_stable_state(
            &expectations,
            format!("{pair} overlapped, and left the wrong state"),
        )
        .await
        .map_err(|error| error.with_advice(LOST_UPDATE_ADVICE))
}

fn delay_request(request: &Request, offset: Duration) -> Request {
    let mut request = request.clone();
    request.shot.start_delay = (!offset.is_zero()).then(|| time::to_proto(offset));
    request
}

fn format_offsets(offsets: &[Duration]) -> String {
    let format_millis = |offset: &Duration| format!("{:.1}", offset.as_secs_f64() * 1000.0);
    format!("{} ms", offsets.iter().map(format_millis).collect::<Vec<_>>().join(", "))
}
