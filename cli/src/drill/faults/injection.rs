//! Runs one kind of fault at each point, on a new object each time.

use std::time::Instant;

use futures_util::future::try_join_all;
use hookproof_proto::text::format_count;
use tokio::time::sleep;

use crate::{
    drill::{
        context::CheckContext,
        database::{
            Database,
            fault_points::{EventPoints, list_fault_points},
            monitor::{FaultHandle, FaultPoint},
            trace::summarize_statement,
        },
        error::CheckError,
        file::Expectation,
        request::Request,
        test_run::TestRun,
    },
    output::{self, DIM_STYLE, PROGRESS_INTERVAL, apply_style},
};

const CALL_ADVICE: &str = "write the call to an outbox in the event's transaction, send it from \
    there until it succeeds, and give it an idempotency key that derives from the event's id";

/// One fault, at a point of the event at `event_index`.
pub struct Injection<'a> {
    pub test_run: TestRun<'a>,
    pub event_index: usize,
    pub request: Request,
    pub point: FaultPoint,
}

pub struct InjectionResult {
    pub has_fired: bool,
    /// One of them must hold once the receiver has finished its work.
    pub expectations: Vec<Expectation>,
    pub problem: String,
}

/// Returns the fault points of each event that the baseline applied.
pub async fn get_event_points<'a>(
    context: &CheckContext<'_>,
    database: &'a Database,
) -> Result<&'a [EventPoints], CheckError> {
    let record_points = async |test_run: &TestRun<'_>| {
        let mut points = Vec::new();
        test_run.read_settled_state().await?;
        for event_index in 0..context.session.count_applied_events() {
            let request = test_run.prepare_event(event_index).await?;
            let watch = test_run.watch_statements(database);
            let started_at = Instant::now();
            test_run.apply_request(event_index, &request).await?;
            test_run.read_settled_state().await?;
            drop(watch);
            points.push(list_fault_points(&database.monitor.list_entries(started_at)));
        }
        Ok(points)
    };
    Ok(database.fault_points.get_or_try_init(|| context.run_test(record_points)).await?)
}

/// Calls `inject` for each of `points`, which have their event's index, and returns the injections
/// whose fault fired. `label` names the faults in progress lines.
pub async fn inject_faults<'a>(
    context: &'a CheckContext<'a>,
    database: &Database,
    label: &str,
    points: Vec<(usize, FaultPoint)>,
    inject: impl AsyncFn(&Injection<'a>) -> Result<InjectionResult, CheckError>,
) -> Result<Vec<Injection<'a>>, CheckError> {
    let injections = try_join_all(points.into_iter().map(async |(event_index, point)| {
        let test_run = context.create_test_run().await?;
        let request = test_run
            .advance_to_event(event_index)
            .await
            .map_err(|error| test_run.attach_steps(error))?;
        Ok::<_, CheckError>(Injection { test_run, event_index, request, point })
    }))
    .await?;
    let (mut results, mut printed_at) = (Vec::new(), Instant::now());
    if context.session.is_receiver_asynchronous() {
        sleep(context.session.get_settle_delay()).await;
    }
    for injection in &injections {
        let test_run = &injection.test_run;
        let watch = test_run.watch_statements(database);
        let result = async {
            let result = inject(injection).await?;
            test_run.wait_for_state(&Vec::from_iter(&result.expectations), &result.problem).await?;
            Ok(result)
        }
        .await;
        drop(watch);
        results.push(result.map_err(|error| injection.complete_error(error))?);
        if printed_at.elapsed() > PROGRESS_INTERVAL {
            printed_at = Instant::now();
            let line = format!("{label}: {} of {} points", results.len(), injections.len());
            output::print_status(apply_style(DIM_STYLE, line));
        }
    }
    // An effect can still be repeated after its state has appeared. One delay serves every object.
    sleep(context.session.get_settle_delay()).await;
    let mut fired = Vec::new();
    for (injection, result) in injections.into_iter().zip(results) {
        let expectations = Vec::from_iter(&result.expectations);
        let state = injection.test_run.wait_for_state(&expectations, &result.problem).await;
        state.map_err(|error| injection.complete_error(error))?;
        fired.extend(result.has_fired.then_some(injection));
    }
    if fired.is_empty() {
        return Err(CheckError::new_skip(
            "no statement of a first delivery recurred, so no fault was injected",
        ));
    }
    Ok(fired)
}

/// Formats a number of points, such as "9 statements and 2 outbound calls".
pub fn describe_points(injections: &[Injection<'_>]) -> String {
    let points =
        injections.iter().map(|injection| &injection.point).filter(|point| !point.is_after);
    let (calls, statements): (Vec<_>, Vec<_>) = points.partition(|point| point.statement.is_call);
    let statements = format_count(statements.len(), "statement");
    match calls.len() {
        0 => statements,
        count => format!("{statements} and {}", format_count(count, "outbound call")),
    }
}

impl Injection<'_> {
    /// `action` starts the step's text, and `marker` the fault's line among the statements.
    pub fn set_fault(
        &self,
        database: &Database,
        action: &str,
        marker: &'static str,
    ) -> FaultHandle {
        self.test_run
            .record_step(format!("{action} {}", summarize_statement(&self.point.statement)));
        database.monitor.set_fault(self.point.clone(), marker)
    }

    pub fn get_expectation(&self) -> &Expectation {
        &self.test_run.drill.events[self.event_index].expect
    }

    /// Returns whether `fault` fired before the event was applied and the receiver settled.
    pub async fn wait_for_fault(&self, fault: &FaultHandle) -> bool {
        let wait_for_completion = async {
            // A failure is reported once the fault is known not to have fired.
            let _ = self.test_run.wait_for_state(&[self.get_expectation()], "").await;
            sleep(self.test_run.session.get_settle_delay()).await;
        };
        tokio::select! {
            () = fault.wait_until_fired() => true,
            () = wait_for_completion => fault.has_fired(),
        }
    }

    fn complete_error(&self, mut error: CheckError) -> CheckError {
        // If rows differ too, they have the cause.
        if let Some(finding) = error.get_finding_mut()
            && finding.observed.contains("outbound call")
            && !finding.observed.contains(" in ")
        {
            finding.advice = Some(CALL_ADVICE);
        }
        self.test_run.attach_steps(error)
    }
}
