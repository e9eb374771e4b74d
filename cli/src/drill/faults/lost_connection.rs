//! `retry-after-failure`: cuts the connection before each statement, and after each commit.

use std::{cell::Cell, time::Duration};

use tokio::time::sleep;

use super::injection::{
    Injection, InjectionResult, describe_points, get_event_points, inject_faults,
};
use crate::drill::{
    context::CheckContext,
    database::Database,
    error::{CheckError, CheckResult},
};

/// A receiver that a lost connection crashes has exited within this time of its response.
const EXIT_DELAY: Duration = Duration::from_millis(50);
const SWALLOWED_ERROR_ADVICE: &str = "respond with 2xx only after the commit has succeeded; let a \
    database error reach the response as a 5xx, or leave the event pending for a worker";
const TRANSACTION_ADVICE: &str = "commit the claim of the event id and its effect in one \
    transaction, so that a failure leaves both or neither";
const RECONNECT_ADVICE: &str = "discard a broken connection and open another, in workers too";

#[derive(Default)]
struct Recovery {
    exit_count: Cell<usize>,
    /// The receiver keeps running after a lost connection, but does no more work.
    needs_restart: Cell<bool>,
}

pub async fn cut_at_each_point(context: &CheckContext<'_>, database: &Database) -> CheckResult {
    let events = get_event_points(context, database).await?.iter().enumerate();
    let points = events.flat_map(|(index, event)| {
        event.before.iter().chain(&event.after).map(move |point| (index, point.clone()))
    });
    let recovery = Recovery::default();
    let inject =
        async |injection: &Injection<'_>| cut_connection(injection, database, &recovery).await;
    let fired =
        inject_faults(context, database, "lost connections", points.collect(), inject).await?;
    if recovery.needs_restart.get() {
        let failure = CheckError::new_failure(
            "the receiver did no work after a lost connection",
            "a new connection",
            "none until it was restarted",
        );
        return Err(failure.with_advice(RECONNECT_ADVICE).downgrade_to_warning("nothing was lost"));
    }
    let exits = match recovery.exit_count.get() {
        0 => String::new(),
        count => format!("; the receiver exited {count} times, and was restarted"),
    };
    Ok(format!(
        "nothing lost or repeated when the connection was cut at each of {}{exits}",
        describe_points(&fired)
    ))
}

async fn cut_connection(
    injection: &Injection<'_>,
    database: &Database,
    recovery: &Recovery,
) -> Result<InjectionResult, CheckError> {
    let Injection { test_run, request, point, .. } = injection;
    let mut fault = match point.is_after {
        true => injection.set_fault(database, "the connection will be cut after", "response lost:"),
        false => {
            injection.set_fault(database, "the connection will be cut at", "connection cut at:")
        }
    };
    fault.cut_connection();
    let problem =
        format!("after a lost connection, {} was not applied exactly once", request.label);
    let response = test_run.send_first_attempt(request).await?;
    let advice =
        if response.is_acknowledged() { SWALLOWED_ERROR_ADVICE } else { TRANSACTION_ADVICE };
    let has_fired = injection.wait_for_fault(&fault).await;

    let recover = async || {
        if !test_run.is_acknowledged(request) {
            test_run.deliver_request(&request.to_duplicate()).await?;
        }
        test_run.wait_for_state(&[injection.get_expectation()], &problem).await?;
        // A claim that was never recorded shows only in a later duplicate.
        test_run.deliver_request(&request.to_duplicate()).await
    };
    if recovery.needs_restart.get() {
        test_run.restart_receiver().await?;
    }
    let mut result = recover().await;
    if result.is_err() {
        sleep(EXIT_DELAY).await;
    }
    let has_exited = test_run.session.describe_receiver_exit().is_some();
    let may_be_stuck =
        !test_run.is_acknowledged(request) || test_run.session.is_receiver_asynchronous();
    if has_exited || (result.is_err() && may_be_stuck && !recovery.needs_restart.get()) {
        test_run.restart_receiver().await?;
        result = recover().await;
        recovery.exit_count.update(|count| count + usize::from(has_exited));
        recovery.needs_restart.update(|needs_restart| needs_restart || !has_exited);
    }
    result.map_err(|error| error.with_advice(advice))?;
    Ok(InjectionResult {
        has_fired,
        expectations: vec![injection.get_expectation().clone()],
        problem,
    })
}
