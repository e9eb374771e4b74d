//! Control experiments, which show that a check could have detected its bug.

use std::{cell::Cell, fmt::Write, time::Duration};

use hookproof_proto::retry_on::is_success;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    context::CheckContext, error::CheckError, file::generate_id, request::Request,
    test_run::TestRun,
};

/// A receiver may reject one change under a second id forever, so few attempts are made.
const MAX_ATTEMPT_COUNT: usize = 3;
/// Not 1, so that a stored version cannot be mistaken for a count that has increased.
const VERSION_INCREMENT: u64 = 7;
const VERSION_NAMES: [&str; 7] =
    ["version", "sequence", "revision", "created", "updated", "occurred", "time"];
const MAX_DELAY_SAMPLE_COUNT: usize = 5;
/// A delay this long needs only two samples, so that a slow retry does not prolong the drill.
const CONCLUSIVE_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Smaller differences between two processing times are scheduling noise.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(30);

const NO_COUNT_ADVICE: &str = "an amount or a version is not a count; add one, such as the number \
    of emails sent, to the probe and to expect. If expect has one, the effect is idempotent even \
    across event ids, and nothing needs to change";

/// Succeeds if some event violates its `expect` when it is repeated under a new event id.
pub async fn observe_second_effect(context: &CheckContext<'_>) -> Result<(), CheckError> {
    let is_visible = Cell::new(false);
    let event_indexes = 0..context.session.count_applied_events();
    let result = context.run_tests(event_indexes, async |test_run, event_index| {
        if is_visible.get() || is_second_effect_visible(test_run, event_index).await? {
            is_visible.set(true);
            return Ok(());
        }
        let failure = CheckError::new_failure(
            "no second effect was seen",
            "a value in expect changes when an event is repeated under a new event id",
            "no such value changed, for any event",
        );
        Err(failure
            .with_advice(NO_COUNT_ADVICE)
            .downgrade_to_warning("nothing showed that one would be visible"))
    });
    match result.await {
        _ if is_visible.get() => Ok(()),
        Err(CheckError::Warned(_)) if !context.session.baseline.borrow().has_effect_count => {
            Err(CheckError::new_skip(
                "no expect names a count, so a second effect would not show; add a count, such \
                 as the number of emails sent, to the probe and to expect",
            ))
        }
        // Every check shares this result, and the failure is not the bug that they test for.
        Err(CheckError::Failed(finding)) => Err(CheckError::new_skip(format!(
            "nothing showed that a second effect would be visible: {}",
            finding.problem
        ))),
        result => result,
    }
}

async fn is_second_effect_visible(
    test_run: &TestRun<'_>,
    event_index: usize,
) -> Result<bool, CheckError> {
    let event = &test_run.drill.events[event_index];
    let request = test_run.advance_to_event(event_index).await?;
    test_run.apply_request(event_index, &request).await?;
    let build_repetition = |event_id: &str| {
        test_run
            .build_request(&event.label, &event.content, event_id)
            .with_label_suffix("under a new event id")
    };
    let new_id = generate_id();
    let state = send_repetition(test_run, &build_repetition(&new_id)).await?;
    let expected = event.expect.render(&test_run.get_ids());
    if !expected.matches_state(&state) {
        // A state that only records the latest event id has changed, but counts nothing.
        test_run.set_current_event(&new_id);
        return Ok(!test_run.is_satisfied(&event.expect, &state));
    }

    // A version guard discards the repetition, whatever its id is.
    let mut repetition = build_repetition(&generate_id()).with_label_suffix("and a newer version");
    let mut payload: Value = serde_json::from_slice(&repetition.shot.payload).unwrap_or_default();
    if !raise_versions(&mut payload) {
        return Ok(false);
    }
    repetition.shot.payload = payload.to_string().into();
    let state = send_repetition(test_run, &repetition).await?;
    Ok(expected.0.iter().any(|(pointer, before)| match (before, state.pointer(pointer)) {
        (Value::Array(before), Some(Value::Array(after))) => after.len() > before.len(),
        (before, Some(after)) => before.as_u64().is_some_and(|count| *after == count + 1),
        (_, None) => false,
    }))
}

/// Returns the settled state after `request`, which the receiver need not acknowledge.
async fn send_repetition(test_run: &TestRun<'_>, request: &Request) -> Result<Value, CheckError> {
    let mut attempt_count = 0;
    let is_final = |status| {
        attempt_count += 1;
        is_success(status) || attempt_count == MAX_ATTEMPT_COUNT
    };
    test_run.send_until(request, is_final).await?;
    test_run.read_settled_state().await
}

/// Adds `VERSION_INCREMENT` to each integer that orders events, and as seconds to each such time in
/// RFC 3339. Returns whether one exists.
fn raise_versions(payload: &mut Value) -> bool {
    let mut has_version = false;
    for (name, value) in payload.as_object_mut().into_iter().flatten() {
        let is_version = VERSION_NAMES.iter().any(|part| name.to_lowercase().contains(part));
        match increment_version(value) {
            Some(version) if is_version => {
                *value = version;
                has_version = true;
            }
            _ => has_version |= raise_versions(value),
        }
    }
    has_version
}

fn increment_version(value: &Value) -> Option<Value> {
    if let Some(version) = value.as_u64() {
        return Some(version.saturating_add(VERSION_INCREMENT).into());
    }
    let time = humantime::parse_rfc3339(value.as_str()?).ok()?;
    let later_time = time + Duration::from_secs(VERSION_INCREMENT);
    // Formatting fails after the year 9999.
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_seconds(later_time)).ok()?;
    Some(text.into())
}

/// Whether `hooks.fail_next` delays the primary event, which is the only sign of a failure that the
/// receiver retries by itself. It compares minimums, because load only lengthens a sample.
pub async fn is_delayed_by_failure(context: &CheckContext<'_>) -> Result<bool, CheckError> {
    let measure_processing = async |hook| {
        let test = async |test_run: &TestRun<'_>| {
            let event_index = context.session.get_primary_event_index();
            let request = test_run.advance_to_event(event_index).await?;
            test_run.run_hook(hook).await?;
            let started_at = Instant::now();
            test_run.apply_request(event_index, &request).await?;
            Ok(started_at.elapsed())
        };
        context.run_test(test).await
    };
    let (mut normal_time, mut failing_time) = (Duration::MAX, Duration::MAX);
    for sample_index in 0..MAX_DELAY_SAMPLE_COUNT {
        let fail_next = context.drill.hooks.fail_next.as_ref();
        failing_time = failing_time.min(measure_processing(fail_next).await?);
        normal_time = normal_time.min(measure_processing(None).await?);
        if sample_index > 0 && failing_time > normal_time + CONCLUSIVE_RETRY_DELAY {
            break;
        }
    }
    Ok(failing_time > normal_time + MIN_RETRY_DELAY.max(normal_time / 4))
}
