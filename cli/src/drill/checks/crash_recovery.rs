//! `crash-recovery`: a crash must neither lose an acknowledged event nor repeat an effect.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    time::Duration,
};

use futures_util::future::try_join;
use hookproof_proto::{
    retry_on::is_success,
    text::{escape_controls, format_count},
};
use tokio::time::sleep;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    faults::kill_at_each_point,
    preconditions::{require_effect_count, require_hook, require_observable_event},
    request::Request,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "crash-recovery",
    stage: Stage::Restart,
    advice: "store the event before responding with 2xx; commit its effect and its completion \
        together; give external calls an idempotency key",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// How long after an event's state has appeared its handler may still reach a breakpoint.
const BREAKPOINT_GRACE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum CrashPoint<'a> {
    AfterResponse,
    /// One of `hooks.points`.
    Breakpoint(&'a str),
}

impl CrashPoint<'_> {
    fn format_location(self) -> String {
        match self {
            Self::AfterResponse => "after the response".into(),
            Self::Breakpoint(point) => format!("at {}", escape_controls(point)),
        }
    }
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let hooks = &context.drill.hooks;
    if !context.drill.has_managed_receiver() {
        require_hook(
            hooks.restart.as_ref(),
            "hooks.restart or receiver.start, to kill the receiver and start it again",
        )?;
    }
    require_observable_event(context, "whether a crash loses or repeats an event")?;
    let statement_points = match context.session.database {
        Some(database) => Some(kill_at_each_point(context, database).await?),
        None => None,
    };
    let points = if hooks.hold.is_some() && hooks.held.is_some() { &hooks.points[..] } else { &[] };
    let breakpoints = points.iter().map(|point| CrashPoint::Breakpoint(point));
    let mut crashes = Vec::new();
    for event_index in 0..context.session.count_applied_events() {
        crashes.push((event_index, CrashPoint::AfterResponse));
        crashes.extend(breakpoints.clone().map(|crash_point| (event_index, crash_point)));
    }

    let completed_crashes = RefCell::new(Vec::new());
    let result = context.run_tests(crashes, async |test_run, (event_index, crash_point)| {
        let request = test_run.advance_to_event(event_index).await?.into_backdated();
        let is_acknowledged = match crash_point {
            CrashPoint::AfterResponse => {
                test_run.deliver_request(&request).await?;
                test_run.restart_receiver().await?;
                true
            }
            CrashPoint::Breakpoint(point) => {
                crash_at_breakpoint(test_run, event_index, &request, point).await?
            }
        };
        completed_crashes.borrow_mut().push(crash_point);
        expect_recovery(test_run, event_index, &request, is_acknowledged, crash_point).await
    });
    match result.await {
        Ok(()) => {}
        // Not every event reaches every point, so one crash at each point is enough.
        Err(CheckError::Skipped(reason)) => {
            for crash_point in breakpoints {
                if !completed_crashes.borrow().contains(&crash_point) {
                    let location = crash_point.format_location();
                    return Err(CheckError::new_skip(format!(
                        "no crash took place {location}: {reason}"
                    )));
                }
            }
        }
        Err(error) => return Err(error),
    }

    let restarts = format_count(completed_crashes.borrow().len(), "restart");
    let unobserved_count = context.session.unobserved_restart_count.get();
    if unobserved_count > 0 {
        return Err(CheckError::new_skip(format!(
            "hooks.restart had no visible effect in {unobserved_count} of {restarts}: the \
             receiver kept responding, and an open connection to it stayed open"
        )));
    }
    require_effect_count(context).await?;
    if let Some(points) = statement_points {
        return Ok(format!(
            "nothing lost or repeated by a kill at each of {points}, or after the response"
        ));
    }
    let other_points = match points {
        [] => "; [database], or hooks.hold and held, would add crashes inside the handler".into(),
        _ => format!(" and at {}", escape_controls(&points.join(", "))),
    };
    Ok(format!("nothing lost or repeated in {restarts}, after the response{other_points}"))
}

/// Kills the receiver while the handler of `request` is paused at `point`. Returns whether the
/// request had been acknowledged.
async fn crash_at_breakpoint(
    test_run: &TestRun<'_>,
    event_index: usize,
    request: &Request,
    point: &str,
) -> Result<bool, CheckError> {
    let has_crash_started = Cell::new(false);
    let has_request_ended = Cell::new(false);
    test_run.set_breakpoint(request, point).await?;
    let send = async {
        let is_final = |status| has_crash_started.get() || is_success(status);
        let response = test_run.send_until(request, is_final).await;
        has_request_ended.set(true);
        response
    };
    let crash = async {
        tokio::select! {
            result = test_run.wait_for_breakpoint() => result?,
            () = wait_until_breakpoint_bypassed(test_run, event_index) => {
                return Err(CheckError::new_skip("no handler paused there"));
            }
        }
        has_crash_started.set(true);
        test_run.restart_receiver().await?;
        let has_outlived_restart = !has_request_ended.get();
        // A breakpoint in a file survives the crash and must be released. One in memory is gone,
        // so the hook may fail.
        let _ = test_run.release_breakpoint().await;
        Ok(has_outlived_restart)
    };
    let (response, has_outlived_restart) = try_join(send, crash).await?;
    let is_acknowledged = is_success(response.get_status());
    if has_outlived_restart && is_acknowledged {
        return Err(CheckError::new_skip("the paused handler outlived hooks.restart"));
    }
    Ok(is_acknowledged)
}

/// Returns if the event is applied and the grace period passes. For the primary event it never
/// returns, so that `hooks.held` gets its full timeout at least once for each point.
async fn wait_until_breakpoint_bypassed(test_run: &TestRun<'_>, event_index: usize) {
    let expected = [&test_run.drill.events[event_index].expect];
    if event_index == test_run.session.get_primary_event_index()
        || test_run.wait_for_state(&expected, "").await.is_err()
    {
        pending::<()>().await;
    }
    sleep(BREAKPOINT_GRACE_PERIOD).await;
}

/// An acknowledged event must be applied without a redelivery, and a redelivery must not repeat it.
async fn expect_recovery(
    test_run: &TestRun<'_>,
    event_index: usize,
    request: &Request,
    is_acknowledged: bool,
    crash_point: CrashPoint<'_>,
) -> Result<(), CheckError> {
    let expected = [&test_run.drill.events[event_index].expect];
    let label = &request.label;
    let location = crash_point.format_location();
    if is_acknowledged {
        test_run
            .wait_for_state(&expected, format!("a crash {location} lost or repeated {label}"))
            .await?;
    }
    test_run.deliver_request(&request.to_duplicate()).await?;
    let problem = format!("after a crash {location}, a redelivery of {label} left the wrong state");
    test_run.wait_for_stable_state(&expected, problem).await
}
