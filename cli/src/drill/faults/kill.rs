//! `crash-recovery`: kills the receiver before each statement.

use futures_util::future::try_join;

use super::injection::{
    Injection, InjectionResult, describe_points, get_event_points, inject_faults,
};
use crate::drill::{
    context::CheckContext,
    database::Database,
    error::{CheckError, InfrastructureError},
};

const EARLY_ACKNOWLEDGEMENT_ADVICE: &str = "respond with 2xx only after a commit that has the \
    event's effect, or the event itself for a worker that resumes it after a crash";

/// Returns a description of the points.
pub async fn kill_at_each_point(
    context: &CheckContext<'_>,
    database: &Database,
) -> Result<String, CheckError> {
    let events = get_event_points(context, database).await?.iter().enumerate();
    let points = events
        .flat_map(|(index, event)| event.kills.iter().map(move |point| (index, point.clone())));
    let inject = async |injection: &Injection<'_>| kill_receiver(injection, database).await;
    Ok(describe_points(&inject_faults(context, database, "kills", points.collect(), inject).await?))
}

async fn kill_receiver(
    injection: &Injection<'_>,
    database: &Database,
) -> Result<InjectionResult, CheckError> {
    let Injection { test_run, request, .. } = injection;
    let process = test_run.session.receiver_process.expect("[database] requires receiver.start");
    let mut fault = injection.set_fault(database, "the receiver will be killed at", "SIGKILL at:");
    let crash = async {
        if !injection.wait_for_fault(&fault).await {
            return Ok(false);
        }
        process.kill_program().await.map_err(InfrastructureError::from)?;
        // The open transaction must end first, since a start may need its locks.
        fault.cut_connection();
        test_run.restart_receiver().await?;
        Ok(true)
    };
    let (response, has_fired) = try_join(test_run.send_until(request, |_| true), crash).await?;
    if response.is_acknowledged() {
        let problem = format!("a crash after the response lost or repeated {}", request.label);
        let state = test_run.wait_for_state(&[injection.get_expectation()], problem).await;
        state.map_err(|error| error.with_advice(EARLY_ACKNOWLEDGEMENT_ADVICE))?;
    }
    test_run.deliver_request(&request.to_duplicate()).await?;
    let problem = format!("after a crash, a redelivery of {} left the wrong state", request.label);
    Ok(InjectionResult {
        has_fired,
        expectations: vec![injection.get_expectation().clone()],
        problem,
    })
}
