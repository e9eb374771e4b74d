//! `ordering`: the events must lead to an expected state in every order of delivery.

use hookproof_proto::{retry_on::is_success, text::format_count};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    file::{has_reordered_expectations, list_reordered_expectations},
    permutations::{
        generate_orders_with_duplicates, generate_permutations, is_exhaustive, remove_duplicates,
    },
    preconditions::require_observable_order,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "ordering",
    stage: Stage::Concurrent,
    advice: "write only where the stored version is lower, and keep or defer an event that is \
        early",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// The longest prefix of the events that is tried for a shorter reproduction of a failure.
const MAX_SHRUNK_EVENT_COUNT: usize = 3;

const UNACKNOWLEDGED_ADVICE: &str =
    "respond with 2xx to a stale or duplicate event, or the provider keeps retrying it";
const LOST_EVENT_ADVICE: &str = "the provider does not redeliver after this response, so store an \
    early event and respond with 2xx. If yours does redeliver, set provider.redeliver = \"any\"";

/// What happened while the events were delivered in one order.
#[derive(Default)]
struct DeliverySummary {
    /// Whether an event was redelivered after the others, which changes the effective order.
    has_deferral: bool,
    /// The failure for the first request that was never acknowledged.
    unacknowledged: Option<CheckError>,
    /// Whether an event failed, and the provider would not redeliver it.
    has_lost_event: bool,
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    if let Some(failure) = &context.session.baseline.borrow().in_order_failure {
        return Err(failure.clone());
    }
    require_observable_order(context)?;
    let event_count = context.drill.events.len();
    let permutations = generate_permutations(event_count);
    let orders_with_duplicates = generate_orders_with_duplicates(event_count);
    let result = test_orders(context, &[&permutations[..], &orders_with_duplicates].concat()).await;
    if let Err(CheckError::Failed(_)) = result
        && let Some(shorter_failure) = find_shorter_failure(context).await
    {
        return Err(shorter_failure);
    }
    result?;
    Ok(format!(
        "{} {}, and {} with duplicates, ended in the expected state",
        if is_exhaustive(event_count) { "all" } else { "a sample of" },
        format_count(permutations.len(), "order"),
        orders_with_duplicates.len(),
    ))
}

/// Tests prefixes of the events, which may reproduce a failure in fewer steps.
async fn find_shorter_failure(context: &CheckContext<'_>) -> Option<CheckError> {
    let events = &context.drill.events;
    for prefix_length in 2..=MAX_SHRUNK_EVENT_COUNT.min(events.len() - 1) {
        if has_reordered_expectations(events, prefix_length)
            && let Err(failure @ CheckError::Failed(_)) =
                test_orders(context, &generate_permutations(prefix_length)).await
        {
            return Some(failure);
        }
    }
    None
}

async fn test_orders(context: &CheckContext<'_>, orders: &[Vec<usize>]) -> Result<(), CheckError> {
    context.run_tests(orders.iter().map(Vec::as_slice), test_order).await
}

async fn test_order(test_run: &TestRun<'_>, order: &[usize]) -> Result<(), CheckError> {
    let summary = deliver_in_order(test_run, order).await?;
    let arrival_order = remove_duplicates(order);
    let events = &test_run.drill.events[..arrival_order.len()];
    let last_index = events.len() - 1;
    // The probe and the expectation must receive the id of the newest event.
    test_run.prepare_event(last_index).await?;

    let is_forward = !summary.has_deferral && arrival_order.is_sorted();
    let is_reversed = !summary.has_deferral && arrival_order.iter().rev().is_sorted();
    let expectations = match &events[last_index].expect_reordered {
        Some(expect_reordered) if is_reversed => vec![expect_reordered],
        _ if is_forward => vec![&events[last_index].expect],
        _ => list_reordered_expectations(events),
    };
    let event_numbers: Vec<_> = order.iter().map(|index| (index + 1).to_string()).collect();
    let problem = format!("events in the order {} left the wrong state", event_numbers.join(", "));
    test_run.wait_for_stable_state(&expectations, problem).await.map_err(|error| {
        if summary.has_lost_event { error.with_advice(LOST_EVENT_ADVICE) } else { error }
    })?;
    match summary.unacknowledged {
        Some(failure) => Err(failure
            .with_advice(UNACKNOWLEDGED_ADVICE)
            .downgrade_to_warning("the state is correct")),
        None => Ok(()),
    }
}

/// Sends the events in `order`, and then redelivers the deferred ones, oldest first.
async fn deliver_in_order(
    test_run: &TestRun<'_>,
    order: &[usize],
) -> Result<DeliverySummary, CheckError> {
    let mut summary = DeliverySummary::default();
    let mut deferred_indexes = Vec::new();
    let mut state = test_run.read_initial_state().await?;
    for (position, &event_index) in order.iter().enumerate() {
        let is_duplicate = order[..position].contains(&event_index);
        let mut request = test_run.prepare_event(event_index).await?;
        if is_duplicate {
            request = request.to_duplicate();
        }
        let mut response = test_run.send_until(&request, |_| true).await?;
        // A second attempt gets past a transient error. An event that fails again may depend on an
        // earlier event, and is deferred.
        if response.causes_redelivery() {
            response = test_run.send_until(&request.to_redelivery("redelivered"), |_| true).await?;
        }
        if response.causes_redelivery() {
            deferred_indexes.push(event_index);
        } else if let Err(failure) = response.expect_success(&request) {
            summary.has_lost_event |= !is_duplicate;
            summary.unacknowledged.get_or_insert(failure);
        } else if !is_duplicate && position + 1 < order.len() {
            // Waiting for the effect makes background workers process the events in this order too.
            state = test_run.wait_for_change(&state, test_run.session.get_settle_delay()).await?;
        }
    }

    summary.has_deferral = !deferred_indexes.is_empty();
    deferred_indexes.sort_unstable();
    for event_index in deferred_indexes {
        let request = test_run.prepare_event(event_index).await?.to_redelivery("redelivered");
        let response = test_run.send_until(&request, is_success).await?;
        if let Err(failure) = response.expect_success(&request) {
            summary.unacknowledged.get_or_insert(failure);
        }
    }
    Ok(summary)
}
